"""Gymnasium cameras: the agent gets the right image, or the run does not start."""

import contextlib
import gc
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from PIL import Image

import common
import dreamerv3
import toy_envs
from env_helpers import get_inner_env, open_envs, roll_out
from helpers import make_toy_flags, read_metrics, run_main, run_python
from three_dreamers.config import read_config
from three_dreamers.console import UserError

GREEN, RED, GRAY = [0, 200, 0], [200, 0, 0], [51, 51, 51]
RGB = Box(0, 255, (32, 32, 3), np.uint8)


def make_image(color, dtype=np.uint8):
    return np.full((32, 32, len(color)), color, dtype)


@pytest.fixture
def register(monkeypatch):
    def register(space, observation, wrap=lambda env: env):
        def make(**options):
            return wrap(toy_envs.Camera(space, observation, **options))

        spec = gym.envs.registration.EnvSpec("Camera-v0", make, disable_env_checker=True)
        monkeypatch.setitem(gym.registry, "Camera-v0", spec)
        return "gym/Camera-v0"

    return register


def get_frame_colors(env_id, **settings):
    with open_envs(env_id, **settings) as envs:
        return roll_out(envs, 2).image.flatten(0, -2).unique(dim=0).tolist()


@pytest.mark.parametrize(
    "space, observation, color",
    [
        (Box(0, 255, (32, 32, 3), np.float32), make_image(GREEN, np.float32), GREEN),
        (Box(0, 255, (32, 32, 3), np.int64), make_image(GREEN, np.int64), GREEN),
        (RGB, make_image([0, 200, 1], np.int64), [0, 200, 1]),
        (RGB, make_image(GREEN).tolist(), GREEN),
        (Box(0, 1, (32, 32, 3)), make_image([-0.01, 1.01, 0.2], np.float32), [0, 255, 51]),
        (Box(-1, 1, (3, 32, 32)), make_image([-1, 1, -0.6], np.float32).transpose(2, 0, 1), [0, 255, 51]),
        (Box(0, 1, (32, 32)), np.full((32, 32), 0.2), GRAY),
        (Box(0, 65535, (32, 32, 1), np.uint16), make_image([51 * 257], np.uint16), GRAY),
        (Box(0, 1, (32, 32), np.uint8), np.ones((32, 32), np.uint8), [255] * 3),
        (Box(0, 255, (1, 32, 32, 3), np.uint8), make_image(GREEN)[None], GREEN),
        (Dict(a=Dict(eye=RGB), b=Box(0, 1, (9,))), {"a": {"eye": make_image(GREEN)}, "b": np.zeros(9)}, GREEN),
        (Tuple([Discrete(2), RGB]), (0, make_image(GREEN)), GREEN),
        (Box(0, 1, (7, 7)), np.full((7, 7), 0.2), GRAY),
        (Box(-1, 1, (5, 5)), np.zeros((5, 5)), RED),  # no observation is an image
        (Discrete(3), 0, RED),
    ],
)
def test_unambiguous_image_keeps_its_colors(space, observation, color, register):
    assert get_frame_colors(register(space, observation)) == [color]


@pytest.mark.parametrize(
    "space, observation, message",
    [
        (Dict(image=RGB, goal=RGB), {}, r"--obs-key: (goal|image) \(32, 32, 3\), (goal|image) .*, render"),
        (Dict(eye=Box(0, 255, (32, 32, 4), np.uint8), goal=RGB), {}, "--obs-key: eye"),
        (Box(0, 255, (32, 32, 4), np.uint8), make_image([0, 200, 0, 9]), "not one grayscale or RGB image"),
        (Box(0, 255, (4, 32, 32, 3), np.uint8), np.stack([make_image(GREEN)] * 4), "not one grayscale or RGB image"),
        (Box(-np.inf, np.inf, (32, 32, 3)), make_image(GREEN, np.float32), "not black and white"),
        (Box(0, 1, (32, 32, 3)), make_image(GREEN, np.float32), r"must lie in \[0, 1\], and has 0 to 200"),
        (Box(0, 1, (32, 32, 3)), make_image([0, np.nan, 0], np.float32), "nan"),
        (RGB, make_image([0, 300, 0], np.int64), "must lie in"),
        (RGB, make_image([0, 0.8, 0], np.float32), "almost black .*if 255 is white"),
        (RGB, make_image([0, 0, 0]), "is black .*--obs-key observation"),
        (Box(-1, 1, (32, 32, 3)), make_image([-1, -1, -1], np.float32), "is black"),
        (RGB, make_image([0, 1, 0]), "almost black .*--obs-key observation"),
        (Box(0, 65535, (32, 32, 3), np.uint16), make_image(GREEN, np.uint16), "almost black"),
        (Box(0, 255, (3072,), np.uint8), make_image(GREEN).ravel(), "not one grayscale or RGB image"),
        (RGB, make_image(GREEN).transpose(2, 0, 1), "must have shape"),
    ],
)
def test_invalid_image_is_rejected_without_falling_back_to_render(space, observation, message, register):
    with pytest.raises(UserError, match=message):
        get_frame_colors(register(space, observation))


def test_three_stacked_grayscale_frames_are_rejected(register):
    gray = Box(0, 255, (32, 32), np.uint8)
    env_id = register(gray, np.zeros((32, 32), np.uint8), lambda env: gym.wrappers.FrameStackObservation(env, 3))
    with pytest.raises(UserError, match="stack of frames"):
        get_frame_colors(env_id)


def test_render_does_not_replace_image_hidden_by_wrapper(register):
    env_id = register(Box(0, 1, (8, 8, 3)), np.ones((8, 8, 3)), gym.wrappers.FlattenObservation)
    with pytest.raises(UserError, match="a wrapper hides its image"):
        get_frame_colors(env_id)
    assert get_frame_colors(env_id, obs_key="render") == [RED]


def test_image_that_fades_in_is_accepted(register):
    counter = iter(range(1000))
    space = Box(0, 255, (32, 32, 3), np.float32)
    env_id = register(
        space,
        None,
        lambda env: gym.wrappers.TransformObservation(
            env, lambda _: make_image([0.8 * next(counter)] * 3, np.float32), space
        ),
    )
    assert get_frame_colors(env_id) == [[11] * 3, [12] * 3]


def test_minigrid_symbols_are_rejected_at_any_scale(monkeypatch):
    from minigrid.wrappers import SymbolicObsWrapper

    spec = gym.envs.registration.EnvSpec("Mine-v0", lambda: SymbolicObsWrapper(gym.make("MiniGrid-Empty-8x8-v0")))
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    with pytest.raises(UserError, match="shows symbols"):
        open_envs("gym/Mine-v0")


def test_obs_key_selects_camera_that_is_printed_and_saved(register, tmp_path, capsys):
    space = Dict(goal=RGB, sensors=Dict(front=RGB))
    env_id = register(space, {"goal": make_image(GRAY), "sensors": {"front": make_image(GREEN)}})
    keys = {"goal": GRAY, "sensors/front": GREEN, "sensors.front": GREEN, "render": RED, "first": GRAY}
    assert {key: get_frame_colors(env_id, obs_key=key)[0] for key in keys} == keys
    with pytest.raises(UserError, match="--obs-key front is not among the observations; .*sensors/front"):
        get_frame_colors(env_id, obs_key="front")
    with common.Run(
        common.parse(dreamerv3.Args, make_toy_flags(tmp_path, "--env-id", env_id, "--obs-key", "sensors/front")),
        dreamerv3.Agent,
    ):
        assert "renderer    the observation sensors/front" in capsys.readouterr().out
    assert np.array_equal(Image.open(tmp_path / "first_frame.png"), np.full((64, 64, 3), GREEN))


@pytest.mark.parametrize("env_id", ["gym/ALE/Asteroids-v5", "gym/ale_py:ALE/Asteroids-v5", "gym/Asteroids-v4"])
def test_atari_skips_four_frames_once_and_max_pools(env_id):
    args = common.parse(dreamerv3.Args, ["--env-id", env_id])
    with open_envs(env_id, action_repeat=args.action_repeat) as envs:
        emulator = get_inner_env(envs).gymnasium_env.unwrapped.ale
        start = emulator.getEpisodeFrameNumber()
        frames = roll_out(envs, 100).image[1:, 0]
        assert args.action_repeat == 4
        assert emulator.getEpisodeFrameNumber() - start == 400
    lit_pixel_counts = frames[:, 8:].any(-1).sum((1, 2))  # below the score; the ship alone lights under 20 pixels
    assert len(lit_pixel_counts) == 99
    assert lit_pixel_counts.min() > 50


@pytest.mark.parametrize("env_id, steps", [("gym/ALE/Pong-v5", 200), ("gym/Reacher-v5", 30)])
@pytest.mark.slow
def test_atari_and_mujoco_train_headless_in_worker_process(env_id, steps, tmp_path):
    flags = ["--env-id", env_id, "--preset", "debug", "--num-envs", 1, "--batch-size", 1, "--workers", 1]
    flags += ["--total-timesteps", steps, "--run-dir", tmp_path / "run"]
    script = tmp_path / "short_episodes.py"  # a file, so that worker processes import it too
    script.write_text("import common, dreamerv3\ncommon.Env.limit = 20\nif __name__ == '__main__': dreamerv3.main()")
    result = run_python(script, *flags)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    assert read_config(tmp_path / "run")["workers"] == 1
    assert {"eval/return", "losses/total"} <= read_metrics(tmp_path / "run")[-1].keys()
    assert np.asarray(Image.open(tmp_path / "run/first_frame.png")).std() > 5


def test_format_1_run_keeps_its_camera_and_frame_skip(tmp_path):
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 20))
    old = {
        key: x for key, x in read_config(tmp_path).items() if key not in ("history", "obs_key", "atari_preprocessing")
    }
    old |= {"format": 1, "env_id": "gym/ale_py:ALE/Pong-v5", "renderer": "the environment's render()"}
    (tmp_path / "config.json").write_text(json.dumps(old))
    args = common.parse(dreamerv3.Args, ["--run-dir", str(tmp_path)])
    assert (args.obs_key, args.atari_preprocessing, args.action_repeat) == ("render", False, 1)
    with contextlib.closing(common.Envs(args)) as envs:
        roll_out(envs, 1)
        assert get_inner_env(envs).gymnasium_env.unwrapped.ale.getEpisodeFrameNumber() == 4


@pytest.mark.parametrize(
    "env_id, message",
    [
        ("gym/CrafterReward-v1", "NameNotFound: .*CrafterReward"),
        ("gym/memory_maze:MemoryMaze-9x9-v0", "No module named 'memory_maze'"),
        ("dmlab/language_select_located_object", "only pixels"),
        ("own/maze", "make_env"),
    ],
)
def test_unavailable_environments_are_rejected_with_the_cause(env_id, message):
    with pytest.raises(UserError, match=message):
        open_envs(env_id)


def test_black_render_is_rejected_unless_obs_key_names_it(register, monkeypatch):
    monkeypatch.setattr(toy_envs.Camera, "render", lambda env: make_image([0, 0, 0]))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env_id = register(Discrete(3), 0)
    with pytest.raises(UserError, match=r"render\(\) is black .*SDL_VIDEODRIVER=dummy.*--obs-key render"):
        get_frame_colors(env_id)
    assert get_frame_colors(env_id, obs_key="render") == [[0, 0, 0]]


def make_mujoco_env(name, observes_image=False, render_mode=None):
    env = gym.make(name, render_mode="rgb_array", width=64, height=64)
    return gym.wrappers.AddRenderObservation(env) if observes_image else env


@pytest.mark.slow
@pytest.mark.parametrize("first", ["render", "observation", "dm_control"])
def test_mujoco_frames_do_not_depend_on_other_models_in_the_process(first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs a warning about HalfCheetah to a file in the working directory
    spec = gym.envs.registration.EnvSpec("Model-v0", make_mujoco_env, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, "Model-v0", spec)

    def open_first():
        if first == "dm_control":
            return open_envs("cheetah_run")
        return open_envs("gym/Model-v0", env_kwargs=("name=Walker2d-v5", f"observes_image={first == 'observation'}"))

    with open_first() as envs:
        expected = roll_out(envs, 6, 0.5).image
    with open_first() as envs:
        with open_envs("gym/Model-v0", env_kwargs=("name=HalfCheetah-v5",)) as other_envs:
            other_env = get_inner_env(other_envs)
            images = [roll_out(envs, 2, 0.5).image]
        images.append(roll_out(envs, 2, 0.5).image)
        del other_env  # its destructors run while the first environment's OpenGL context is current
        gc.collect()
        images.append(roll_out(envs, 2, 0.5).image)
    assert torch.equal(torch.cat(images), expected)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("gym/ALE/Pong-v5", (0, 6, 400_000, 256, 1)),
        ("gym/Pong-v0", (0, 6, 400_000, 256, 1)),
        ("gym/ALE/Pong-v5 --atari-protocol 200m", (0.25, 18, 200_000_000, 32, 16)),
        ("gym/PongNoFrameskip-v4 --atari-protocol 200m --train-ratio 8", (0.25, 18, 200_000_000, 8, 16)),
        ("gym/ALE/Pong-v5 --atari-protocol registered", (0.25, 6, 400_000, 256, 1)),
    ],
)
def test_atari_protocols(flags, expected):
    args = common.parse(dreamerv3.Args, ["--workers", "0", "--env-id", *flags.split()])
    with contextlib.closing(common.Envs(args)) as envs:
        sticky = get_inner_env(envs).gymnasium_env.unwrapped.ale.getFloat("repeat_action_probability")
    assert (sticky, envs.actions.width, args.total_timesteps, args.train_ratio, args.num_envs) == expected


def test_format_2_atari_run_resumes_with_the_registered_protocol(tmp_path):
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 10))
    config = read_config(tmp_path) | {"format": 2, "env_id": "gym/ALE/Pong-v5"}
    del config["atari_protocol"], config["env_kwargs"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(tmp_path)["atari_protocol"] == "registered"
    with contextlib.closing(common.Envs(common.parse(dreamerv3.Args, ["--run-dir", str(tmp_path)]))) as envs:
        assert get_inner_env(envs).gymnasium_env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25
    with pytest.raises(UserError, match="--atari-protocol is registered"):
        common.parse(dreamerv3.Args, ["--run-dir", str(tmp_path), "--atari-protocol", "100k"])


@pytest.mark.parametrize("game", ["Backgammon", "VideoCheckers"])
def test_atari_games_without_a_noop_run_without_noop_starts(game):
    with open_envs(f"gym/ALE/{game}-v5", action_repeat=4, atari_protocol="100k") as envs:
        assert get_inner_env(envs).gymnasium_env.noop_max == 0
        assert roll_out(envs, 3).image.float().std() > 5
