"""DeepMind Lab has no package. Each test runs against a fake, and against the engine too where that is installed."""

import importlib.util
import sys
import types

import numpy as np
import pytest
import torch

import common
import ne_dreamer
from env_helpers import get_inner_env, open_envs, roll_out
from helpers import make_toy_flags, read_metrics, run_main
from three_dreamers.console import UserError
from three_dreamers.sweep import grids

INSTALLED = importlib.util.find_spec("deepmind_lab") is not None
EPISODE_FRAMES = {  # in an episode that runs out of time
    "rooms_collect_good_objects_train": 3600,
    "rooms_collect_good_objects_test": 3600,
    "rooms_exploit_deferred_effects_train": 3600,
    "rooms_select_nonmatching_object": 720,
    "rooms_watermaze": 7200,
}
TURN_LEFT, FIRE = torch.eye(9)[[4, 8]]


class FakeLab:
    """Has the engine's rules and errors, its episode lengths, and its directions."""

    def __init__(self, level, observations, config):
        name = level.removeprefix("contributed/dmlab30/")
        assert type(observations) is list
        assert all(type(x) is str for pair in config.items() for x in pair)
        if name == level or name not in EPISODE_FRAMES:
            raise RuntimeError('Failed to init environment - "Level not found')
        if name.endswith("_test") and config.get("allowHoldOutLevels") != "true":
            raise RuntimeError('Failed to init environment - "This level must only be used during evaluation')
        self.shape, self.limit, self.frame = (
            (int(config["height"]), int(config["width"]), 3),
            EPISODE_FRAMES[name],
            None,
        )

    def reset(self, *, seed):
        if type(seed) is not int:
            raise ValueError("'seed' must be int or None")
        self.rng, self.frame, self.yaw, self.velocity = np.random.default_rng(seed), 0, 0.0, np.zeros(3)
        self.image = self.rng.integers(256, size=self.shape, dtype=np.uint8)

    def is_running(self):
        return self.frame is not None and self.frame < self.limit

    def num_steps(self):
        return self.frame

    def step(self, action, num_steps):
        if action.dtype != np.intc or action.shape != (7,):
            raise ValueError("action must have dtype np.intc")
        self.observations()
        self.frame += num_steps
        self.yaw -= 0.1 * num_steps * action[0]
        self.velocity = 320.0 * np.array([action[3], -action[2], 0])
        self.image = np.roll(self.image, 1, 1)
        return float(action[3] == 1 and self.rng.random() < 0.1)

    def observations(self):
        if not self.is_running():
            raise RuntimeError("Environment in wrong status for call to observations()")
        return {"RGB_INTERLEAVED": self.image.copy(), "VEL.TRANS": self.velocity, "DEBUG.POS.ROT": [0, self.yaw, 0]}

    def close(self):
        self.frame = None


class RecordingLab:
    """Wraps an engine, and records its config, seeds and rewards."""

    def __init__(self, lab, config):
        self.lab, self.config, self.seeds, self.rewards = lab, config, [], []

    def __getattr__(self, name):
        return getattr(self.lab, name)

    def reset(self, *, seed):
        self.seeds.append(seed)
        self.lab.reset(seed=seed)

    def step(self, action, num_steps):
        self.rewards.append(self.lab.step(action, num_steps=num_steps))
        return self.rewards[-1]


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.skipif(not INSTALLED, reason="no engine"))])
def engine(request, monkeypatch):
    if request.param == "fake":
        monkeypatch.setitem(sys.modules, "deepmind_lab", types.SimpleNamespace(Lab=FakeLab))
    module = importlib.import_module("deepmind_lab")  # the engine finds its files through this entry of sys.modules
    lab = module.Lab

    def make(level, observations, config):
        assert observations == ["RGB_INTERLEAVED"]
        return RecordingLab(lab(level, [*observations, "VEL.TRANS", "DEBUG.POS.ROT"], config), config)

    monkeypatch.setattr(module, "Lab", make)
    return request.param


def roll_out_moves(envs, steps):
    moves = np.random.default_rng(0).choice([0, 0, 6, 7], steps)
    return common.Obs.stack([roll_out(envs, 1, torch.eye(9)[move]).map(lambda x: x[0]) for move in moves])


def test_finished_level_repeats_its_last_frame_as_terminal(engine):
    with open_envs("dmlab/rooms_select_nonmatching_object", action_repeat=4) as envs:
        obs = roll_out(envs, 183, TURN_LEFT)
        assert len(set(get_inner_env(envs).lab.seeds)) == 2
    assert obs.is_terminal.flatten().nonzero().tolist() == [[180]]
    assert obs.is_first[181]
    assert [torch.equal(obs.image[step], obs.image[179]) for step in (178, 180, 181)] == [False, True, False]


def test_long_level_is_truncated_at_900_steps(engine):
    with open_envs("dmlab/rooms_watermaze", action_repeat=4) as envs:
        obs = roll_out(envs, 900, TURN_LEFT)
        assert get_inner_env(envs).lab.num_steps() == 3600
        assert get_inner_env(envs).lab.is_running()
        end = roll_out(envs, 2)
    assert end.is_last[0]
    assert end.is_first[1]
    assert not obs.is_last.any()
    assert not end.is_terminal.any()


def test_nine_actions_move_in_their_directions(engine):
    def measure_motion(action):
        """The signs of the speed forward, the speed to the left and the turn to the left."""
        envs.restart()
        roll_out(envs, 3, FIRE)
        before = get_inner_env(envs).lab.observations()["DEBUG.POS.ROT"][1]
        roll_out(envs, 2, action)
        after = get_inner_env(envs).lab.observations()
        turn = (after["DEBUG.POS.ROT"][1] - before + 180) % 360 - 180
        return np.sign(np.round([*np.divide(after["VEL.TRANS"][:2], 200), turn / 5])).tolist()

    with open_envs("dmlab/rooms_collect_good_objects_test", action_repeat=4) as envs:
        motions = [measure_motion(action) for action in torch.eye(9)]
    assert motions[:4] == [[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]]
    assert motions[4:] == [[0, 0, 1], [0, 0, -1], [1, 0, 1], [1, 0, -1], [0, 0, 0]]


def test_rewards_match_engine_and_seed_determines_frames(engine):
    runs = []
    for seed in (1, 1, 2):
        with open_envs("dmlab/rooms_select_nonmatching_object", action_repeat=4, seed=seed, image_size=48) as envs:
            runs.append(roll_out_moves(envs, 260))
            rewards = runs[-1].reward[~runs[-1].is_first].tolist()
            assert rewards == get_inner_env(envs).lab.rewards[:-1]
    assert runs[0].image.shape[2:] == (48, 48, 3)
    assert any(run.reward.any() for run in runs)
    assert torch.equal(runs[0].image, runs[1].image)
    assert not torch.equal(runs[0].image, runs[2].image)


@pytest.mark.parametrize("split, expected", [("train", [None, None]), ("test", ["true", "1611489005"])])
def test_held_out_levels_use_the_authors_mixer_seed(split, expected, engine):
    with open_envs(f"dmlab/rooms_collect_good_objects_{split}") as envs:
        config = get_inner_env(envs).lab.config
    assert [config.get("allowHoldOutLevels"), config.get("mixerSeed")] == expected


def test_level_timeout_at_900_steps_is_terminal_as_in_the_authors_code(engine):
    with open_envs("dmlab/rooms_exploit_deferred_effects_train", action_repeat=400) as envs:
        obs = roll_out(envs, 10, TURN_LEFT)
    assert obs.is_terminal.flatten().nonzero().tolist() == [[9]]


def test_unknown_level_is_rejected(engine):
    with pytest.raises(UserError, match="rooms_watermase is not a DMLab-30 level.*Level not found"):
        open_envs("dmlab/rooms_watermase")


@pytest.mark.parametrize("env_id", grids.ROOMS)
@pytest.mark.slow
def test_each_rooms_level_trains_and_resumes(env_id, engine, tmp_path):
    workers = 2 if engine == "real" else 0  # a worker would not find the fake
    flags = ["--env-id", env_id, "--workers", workers, "--action-repeat", 40, "--eval-episodes", 1]
    flags += ["--batch-length", 2, "--save-every", 4000, "--log-every", 1000, "--train-ratio", 2, "--eval-every", 4000]
    for total_timesteps in (1000, 2000):
        run_main(ne_dreamer, *make_toy_flags(tmp_path, *flags, "--total-timesteps", total_timesteps))
    assert [row["step"] for row in read_metrics(tmp_path) if {"eval/return", "losses/ne"} <= row.keys()] == [1000, 2000]


def test_protocol_is_the_default():
    args = common.parse(ne_dreamer.Args, ["--env-id", "dmlab/rooms_watermaze"])
    assert (args.total_timesteps, args.action_repeat, args.train_ratio) == (50_000_000, 4, 32)


def test_missing_engine_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepmind_lab", None)
    with pytest.raises(UserError, match="needs deepmind_lab"):
        open_envs("dmlab/rooms_watermaze")
