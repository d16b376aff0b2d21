"""The memory task requires memory, and nothing else."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import common
from three_dreamers.probes import memory
from tools import memory_env

TASKS = ["Match-v0", "TexturedMatch-v0"]
PROTOCOL_HORIZON = 5  # of the runs in docs/results.md


def run_episode(seed, choice, textured=False, object_frames=1):
    env = memory_env.make_match(textured, object_frames)
    frames, rewards, terminated = [env.reset(seed=seed)[0]], [], False
    while not terminated:
        frame, reward, terminated, truncated, _ = env.step(choice)
        frames.append(frame)
        rewards.append(reward)
        assert not truncated
    return np.stack(frames), rewards, env.unwrapped


def test_only_the_last_action_counts_and_the_match_is_rewarded():
    sides = []
    for seed in range(12):
        (left, left_rewards, world), (right, right_rewards, _) = run_episode(seed, 0), run_episode(seed, 1)
        assert (left[:-1] == right[:-1]).all()
        assert not any(left_rewards[:-1] + right_rewards[:-1])
        cue, above, below = (world.grid.get(*position).type for position in [(1, 6), (13, 5), (13, 9)])
        assert [left_rewards[-1], right_rewards[-1]] == [cue == above, cue == below]
        assert above != below
        sides.append(left_rewards[-1])
    assert 0 < sum(sides) < 12


def test_no_frame_after_the_cue_reveals_the_side():
    """For each sequence of later frames, both sides are rewarded in some episode."""
    rewards_by_frames = {}
    for seed in range(80):
        frames, rewards, _ = run_episode(seed, 0)
        rewards_by_frames.setdefault(frames[memory_env.CUE_FRAMES : -1].tobytes(), set()).add(rewards[-1])
    assert len(rewards_by_frames) == 6
    assert all(rewards == {0, 1} for rewards in rewards_by_frames.values())


def test_the_delay_looks_the_same_in_every_episode_and_the_objects_show_at_the_choice():
    episodes = [run_episode(seed, 0)[0] for seed in range(40)]
    assert len({frames[memory_env.CUE_FRAMES : -2].tobytes() for frames in episodes}) == 1
    assert len({frames[-2].tobytes() for frames in episodes}) == 6


@pytest.mark.parametrize("choice", [0, 1])
def test_object_frames_repeats_the_frame_of_the_choice_and_changes_nothing_else(choice):
    for seed in range(4):
        frames, rewards, _ = run_episode(seed, choice)
        longer_frames, longer_rewards, _ = run_episode(seed, choice, object_frames=4)
        assert np.array_equal(longer_frames, [*frames[:-2], *4 * [frames[-2]], frames[-1]])
        assert longer_rewards == [0, 0, 0, *rewards]


def test_textures_change_at_every_frame_and_only_on_the_walls():
    (plain, rewards, _), (textured, same_rewards, _) = run_episode(3, 0), run_episode(3, 0, textured=True)
    wall = (plain == memory_env.WALL_GRAY).all(-1)
    assert rewards == same_rewards
    assert (plain[~wall] == textured[~wall]).all()
    assert 0.2 < wall.mean() < 0.6
    assert all((one != two).any() for one, two in zip(textured, textured[1:], strict=False))
    assert (run_episode(3, 0, textured=True)[0] == textured).all()


@pytest.mark.parametrize("task", TASKS)
def test_the_cue_shows_for_four_frames_and_the_delay_exceeds_the_imagination_horizon(task):
    args = common.Args(f"gym/tools.memory_env:{task}", action_repeat=1, workers=0, horizon=PROTOCOL_HORIZON)
    _, cue, age = memory.collect_random_steps(args, 12, 26)
    assert age[:, 0].tolist() == 2 * [0, 0, 0, *range(10)]
    assert cue.unique().tolist() == [0, 1, 2]
    choice = age.max() - 1
    assert choice > args.horizon


def test_the_choice_probe_finds_only_what_the_states_hold():
    args = common.Args("gym/tools.memory_env:Match-v0", action_repeat=1, image_size=32, workers=0)
    steps = common.Obs.stack(memory.collect_random_steps(args, 16, 52)[0])
    extras = steps.extras
    is_left_match = extras["cue"] == extras["left object"]
    assert torch.equal(extras["rewarded side"] == 0, is_left_match)
    assert torch.equal(extras["cue"] == extras["right object"], ~is_left_match)
    assert (extras["at junction"] & ~steps.is_last).sum() == 16 * 4
    accuracies = memory.probe_choice(F.one_hot(extras["cue"]).float(), steps)
    assert accuracies.pop("cue") == 1
    assert max(accuracies.values()) < 0.8


def test_the_outcome_probe_finds_the_chosen_object_in_the_last_frame_but_not_the_reward():
    args = common.Args("gym/tools.memory_env:Match-v0", action_repeat=1, image_size=32, workers=0)
    steps = common.Obs.stack(memory.collect_random_steps(args, 32, 52)[0])
    accuracies = memory.probe_outcome(steps.image.flatten(2) / 255, steps)
    assert accuracies["chosen object"] == 1
    assert accuracies["reward"] < 0.8
    assert memory.probe_outcome(steps.reward[..., None], steps)["reward"] == 1
