"""Replay: sampling, state write-back, and checkpoint files."""

import contextlib

import pytest
import torch

import common
import dreamerv3
from helpers import get_stored_rows, make_empty_replay, make_learner, make_random_states, make_tiny_args
from three_dreamers.training.checkpointer import Checkpointer
from three_dreamers.training.memory_limits import get_replay_bytes


def make_numbered_replay(row_count, **settings):
    """Return a replay of `row_count` rows in which each step's reward is 10 * row + environment index."""
    replay = make_empty_replay(make_tiny_args(dreamerv3, **settings))
    add_rows(replay, row_count)
    return replay


def add_rows(replay, row_count, is_first=False):
    for _ in range(row_count):
        all_false, count = torch.zeros(replay.envs, dtype=torch.bool), replay.envs
        image, reward = (
            torch.randint(256, (count, 64, 64, 3), dtype=torch.uint8),
            10 * replay.row_count + torch.arange(count),
        )
        replay.add(
            common.Obs(image, reward, torch.randn(count, 3), all_false | is_first, all_false, all_false),
            make_random_states(replay.core.size, count),
        )


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_sampled_sequences_match_the_steps_of_each_environment(workers):
    args = make_tiny_args(dreamerv3, env_id="gym/toy_envs:Counter-v0", action_repeat=1, num_envs=3, buffer_size=90)
    args.workers, args.batch_size = workers, 8
    torch.manual_seed(0)
    with contextlib.closing(common.Envs(args, 3)) as envs:
        replay, tags = make_empty_replay(args, envs.actions), set()
        for row in range(150):  # wraps four times
            obs, state = envs.receive(), torch.zeros(3, replay.core.size.state)
            envs.send(torch.eye(4)[torch.randint(4, (3,))])
            state[:, :4] = obs.image[:, ::16, 0, 0]
            replay.add(obs, state)
            if row < 6:
                continue
            batch, _ = replay.sample()
            count, action, tag, length = batch.image[:, :, ::16, 0, 0].float().unbind(-1)
            before = torch.cat([batch.start[:, :1], count[:, :-1]], 1)
            assert torch.equal(count, torch.where(batch.is_first, 0, before + 1))
            assert torch.equal(action, batch.prev_action @ torch.arange(2.0, 6.0))
            assert torch.allclose(batch.reward, count + action / 10)
            assert torch.equal(batch.is_last, count == length)
            assert torch.equal(batch.is_first[:, 1:], batch.is_last[:, :-1])
            assert torch.equal(batch.is_terminal, batch.is_last & (length % 2 == 1))
            assert (tag == batch.start[:, 2:3]).all()
            tags |= set(tag.flatten().tolist())
    assert len(tags) == 3


def test_new_sequences_are_sampled_once_then_all_sequences_uniformly():
    torch.manual_seed(0)
    replay = make_numbered_replay(15, batch_size=3)  # 2 environments, sequences of 7 rows

    def sample_start_ids():
        return (replay.sample()[0].reward[:, 0] - 10).int().tolist()

    assert sample_start_ids() == [0, 1, 70]
    assert sample_start_ids()[0] == 71
    counts = torch.tensor([sample_start_ids() for _ in range(1200)]).flatten().unique(return_counts=True)
    assert counts[0].tolist() == [10 * row + env for row in range(9) for env in range(2)]
    assert counts[1].min() > 150
    assert counts[1].max() < 250
    add_rows(replay, 6)
    assert sample_start_ids()[:2] == [140, 141]


def test_overwritten_sequences_leave_the_online_queue():
    replay = make_numbered_replay(50, buffer_size=40)
    assert replay.sample()[0].reward[:, 0].tolist() == [360, 361]


def test_written_back_states_are_sampled_and_the_last_write_takes_precedence():
    torch.manual_seed(0)
    replay = make_numbered_replay(9, batch_size=8)
    batch, slots = replay.sample()
    states = make_random_states(replay.core.size, 48).view(8, 6, -1)
    replay.write_back(slots, states)
    written = dict(zip(batch.reward.flatten().tolist(), states.flatten(0, 1), strict=True))
    batch = replay.sample()[0]
    state_pairs = [
        (written.get(float(r) - 10), start) for r, start in zip(batch.reward[:, 0], batch.start, strict=True)
    ]
    assert [torch.equal(state, start) for state, start in state_pairs if state is not None].count(True) >= 3
    assert all(torch.equal(state, start) for state, start in state_pairs if state is not None)


def test_an_update_refreshes_the_states_it_replayed():
    learner = make_learner(dreamerv3)
    before = learner.replay.data["h"][:40].clone()
    learner.update()
    assert (learner.replay.data["h"][:40] != before).any(-1).nonzero()[:, 0].unique().tolist() == [1, 2, 3, 4, 5, 6]


def test_a_step_before_a_reset_counts_as_last():
    replay = make_numbered_replay(3)
    add_rows(replay, 1, is_first=True)
    assert get_stored_rows(replay)["is_last"][:, 0].tolist() == [False, False, True, False]


@pytest.mark.parametrize("seed", range(3))
def test_saves_write_each_frame_once_and_load_into_any_capacity(seed, tmp_path):
    torch.manual_seed(seed)
    replay, frame_files = make_numbered_replay(0, buffer_size=60), set()
    checkpointer = Checkpointer(tmp_path, replay)
    for row_count in torch.randint(0, 25, (8,)).tolist():
        add_rows(replay, row_count)
        index = checkpointer.save_replay()
        frame_files |= {file for file in index["files"] if file[0].startswith("frames")}
        assert sum(stop - start for _, start, stop in frame_files) == replay.row_count
        for size in (40, 60, 200):
            loaded = make_numbered_replay(0, buffer_size=size)
            Checkpointer(tmp_path, loaded).load_replay(index)
            kept_row_count = min(size // 2, replay.row_count - replay.oldest_row)
            assert (loaded.oldest_row, loaded.row_count) == (replay.row_count - kept_row_count, replay.row_count)
            assert all(
                torch.equal(x, get_stored_rows(replay)[name][-kept_row_count:])
                for name, x in get_stored_rows(loaded).items()
            )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_replay_at_the_paper_settings_holds_the_whole_run_within_its_memory_limit(dtype):
    replay = make_empty_replay(dreamerv3.Args(), common.Actions(6, False), dtype, "meta")
    steps = replay.capacity * replay.envs
    assert 250_000 + 512 <= steps < 251_000
    assert get_replay_bytes(replay) / steps < 17_000
    assert get_replay_bytes(replay) < 4.2e9
