"""dm_control, Gymnasium, and the worker processes."""

import contextlib
import ctypes.util
import dataclasses
import os
import subprocess
import time

import numpy as np
import pytest
import torch

import common
import dreamerv3
from env_helpers import get_inner_env, open_envs, roll_out
from helpers import make_toy_flags, read_metrics, run_main, run_python
from three_dreamers.config import read_config
from three_dreamers.console import UserError
from three_dreamers.envs import worker
from three_dreamers.envs.base import rescale_action
from three_dreamers.sweep import cli as sweep


@pytest.mark.slow
def test_every_dm_control_task_steps_and_renders():
    tasks = sweep.list_dmc_tasks()
    assert len(tasks) > 45
    for task in tasks:
        with open_envs(common.parse(dreamerv3.Args, ["--env-id", task]).env_id) as envs:
            obs, env = roll_out(envs, 2, 0.5), get_inner_env(envs)
            expected = env.physics.render(64, 64, env.camera, render_flag_overrides=env.render_flags)
            assert np.array_equal(envs.receive().image[0], expected), task
        assert obs.image.shape == (2, 1, 64, 64, 3), task
        assert obs.image.float().std() > 1, task


@pytest.mark.parametrize("env_id, repeat, steps", [("cartpole_balance", 50, 20), ("lqr_lqr_2_1", 300, 4)])
def test_time_limit_is_last_and_not_terminal(env_id, repeat, steps):
    with open_envs(env_id, action_repeat=repeat) as envs:
        obs = roll_out(envs, steps + 2, 1.0)
    assert obs.is_last.flatten().nonzero().tolist() == [[steps]]
    assert not obs.is_terminal.any()
    assert obs.is_first.flatten().nonzero().tolist() == [[0], [steps + 1]]
    assert not obs.prev_action[-1].any()
    assert obs.reward[-1] == 0


@pytest.mark.slow
def test_rewards_sum_over_action_repeat_with_or_without_workers():
    with (
        open_envs("cartpole_balance", 3) as single,
        open_envs("cartpole_balance", 3, action_repeat=2, workers=2) as two,
    ):
        one, both = roll_out(single, 9, 0.3), roll_out(two, 5, 0.3)
    assert torch.allclose(one.reward[1:].view(4, 2, 3).sum(1), both.reward[1:])
    assert torch.equal(one.image[::2], both.image)


def test_actions_are_clipped_then_rescaled():
    with open_envs("quadruped_walk") as envs:
        roll_out(envs, 1, 7.0)
        env = get_inner_env(envs)
        assert np.allclose(env.physics.data.ctrl, env.action_spec.maximum)
        assert env.camera == 2
    assert rescale_action(np.array([0.5]), np.array([-1e10]), np.array([1e10])) == 0.5
    with open_envs("gym/toy_envs:Bounded-v0") as envs:
        assert roll_out(envs, 2, 0.5).reward[1] == 7.5 + 0.5


@pytest.mark.slow
def test_environments_have_distinct_seeds():
    starts = []
    for seed, stream in [(1, (0, 0)), (2, (0, 0)), (1, (1, 0)), (1, (0, 1)), (1, (0, 0))]:
        with open_envs("cartpole_balance", 3, stream, seed=seed) as envs:
            starts += [float(get_inner_env(envs, index).physics.data.qpos[0]) for index in range(3)]
    assert len(set(starts)) == 12
    assert starts[:3] == starts[-3:]


@pytest.mark.parametrize("backend", [None, "osmesa"])
@pytest.mark.slow
def test_gl_backend_is_selected_unless_set(backend, tmp_path):
    if backend and not ctypes.util.find_library("OSMesa"):
        pytest.skip("needs OSMesa")
    flags = ["--preset", "debug", "--total-timesteps", 40, "--action-repeat", 10, "--run-dir", tmp_path]
    result = run_python("dreamerv3.py", *flags, **({"MUJOCO_GL": backend} if backend else {}))
    assert result.returncode == 0, result.stderr
    assert f"renderer    {backend or 'egl'}, " in result.stdout, result.stderr
    assert "Traceback" not in result.stderr
    assert "WARNING" not in result.stderr


@pytest.mark.slow
def test_missing_opengl_gives_install_command(tmp_path):
    result = run_python("dreamerv3.py", "--run-dir", tmp_path / "run", PYOPENGL_PLATFORM="none")  # no backend can load
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "apt-get install" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name, message",
    [("Raises", "ZeroDivisionError"), ("Dies", "exit code 3"), ("Hangs", "timed out"), ("Nan", "non-finite reward")],
)
@pytest.mark.slow
def test_failing_worker_raises_and_is_killed(name, message, monkeypatch):
    with open_envs(f"gym/toy_envs:{name}-v0", workers=1) as envs:
        monkeypatch.setattr(worker, "REPLY_TIMEOUT", 2)
        start, process = time.monotonic(), envs.workers[0].process
        with pytest.raises(UserError, match=message):
            roll_out(envs, 100)
    assert not process.is_alive()
    assert time.monotonic() - start < 50


@pytest.mark.slow
def test_program_exits_without_closing_workers():
    args = "common.Args(env_id='gym/toy_envs:Counter-v0', workers=1)"
    assert run_python("-c", f"import common; envs = common.Envs({args}); raise SystemExit(7)").returncode == 7


@pytest.mark.slow
def test_compiler_imports_after_rendering_in_same_process():
    """Triton, which comes with torch's CUDA builds, and Mesa each bring their own LLVM."""
    code = "import common; common.Envs(common.Args(workers=0)).close(); import torch._dynamo"
    assert run_python("-c", code).returncode == 0


@pytest.mark.parametrize("name", ["Gray", "OneChannel", "ChannelsFirst", "Float", "Nested"])
def test_gym_image_layouts(name):
    with open_envs(f"gym/toy_envs:{name}-v0") as envs:
        assert torch.equal(roll_out(envs, 1).image, torch.full((1, 1, 64, 64, 3), 255, dtype=torch.uint8))


@pytest.mark.parametrize(
    "name, message",
    [
        ("toy_envs:StateOnly-v0", "no pixels"),
        ("toy_envs:Stacked-v0", "not one grayscale or RGB image"),
        ("toy_envs:Multi-v0", "ActionWrapper"),
        ("minigrid:MiniGrid-MemoryS7-v0", "RGBImgPartialObsWrapper"),
        ("CartPol-v1", "CartPole"),
        ("no_such_module:Env-v0", "no_such_module"),
    ],
)
def test_unsupported_gym_environments_are_rejected(name, message):
    with pytest.raises(UserError, match=message):
        open_envs(f"gym/{name}")


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "tools.memory_env:Memory-v0"])
@pytest.mark.slow
def test_real_gym_environments_train(name, tmp_path):
    run_main(
        dreamerv3, *make_toy_flags(tmp_path, "--env-id", f"gym/{name}", "--total-timesteps", 60, "--eval-episodes", 1)
    )
    assert {"eval/return", "losses/image"} <= read_metrics(tmp_path)[-1].keys()
    assert read_config(tmp_path)["action_repeat"] == 1


@pytest.mark.slow
def test_workers_create_their_environments_concurrently(tmp_path, monkeypatch):
    monkeypatch.setenv("BARRIER", str(tmp_path))
    with open_envs("gym/toy_envs:Barrier-v0", 2, workers=2) as envs:
        assert envs.receive().is_first.tolist() == [True, True]


def test_selecting_egl_starts_no_process(monkeypatch):
    with open_envs("cartpole_balance") as envs:
        if not envs.renderer.startswith("egl"):
            pytest.skip("needs EGL")
    monkeypatch.delenv("MUJOCO_GL")
    monkeypatch.delattr(subprocess, "Popen")
    with open_envs("cartpole_balance") as envs:
        assert os.environ["MUJOCO_GL"] == "egl"


def test_env_kwargs_reach_gym_make_with_their_types():
    pairs = "name=reach-v3", "a=64", "b=1e-3", "c=true", "d=False", "e=[1, 2]", "f=None", "g='7'", "h=x=y", "i="
    with open_envs("gym/toy_envs:Configurable-v0", env_kwargs=(*pairs, "max_episode_steps=2")) as envs:
        kwargs = get_inner_env(envs).gymnasium_env.unwrapped.kwargs
        assert roll_out(envs, 3).is_last.flatten().tolist() == [False, False, True]
    assert kwargs == dict(name="reach-v3", a=64, b=0.001, c=True, d=False, e=[1, 2], f=None, g="7", h="x=y", i="")


def test_env_kwargs_are_recorded_and_fixed_on_resume(tmp_path):
    flags = ["--env-id", "gym/toy_envs:Configurable-v0", "--env-kwargs", "name=a", "size=2", "--total-timesteps", 10]
    run_main(dreamerv3, *make_toy_flags(tmp_path, *flags))
    assert read_config(tmp_path)["env_kwargs"] == ["name=a", "size=2"]
    resume_flags = ["--run-dir", str(tmp_path)]
    assert common.parse(dreamerv3.Args, resume_flags).parse_env_kwargs() == {"name": "a", "size": 2}
    with pytest.raises(UserError, match="--env-kwargs is"):
        common.parse(dreamerv3.Args, [*resume_flags, "--env-kwargs", "name=b"])


@pytest.mark.parametrize(
    "flags, message",
    [
        ("gym/toy_envs:Configurable-v0", "TypeError: .*'name'.*--env-kwargs KEY=VALUE"),
        ("gym/toy_envs:Configurable-v0 --env-kwargs name=unknown", r"ValueError: no such task \(toy_envs.py:\d+\)"),
        ("gym/toy_envs:Counter-v0 --env-kwargs name=a", "TypeError"),
        ("gym/toy_envs:Counter-v0 --env-kwargs name", "KEY=VALUE pairs .* not 'name'"),
        ("gym/toy_envs:Counter-v0 --env-kwargs a=1 a=2", "distinct keys, not 'a=2'"),
        ("cheetah_run --env-kwargs a=1", "gym/ environments only"),
        ("cheetah_run --atari-protocol 200m", "gym/ environments only"),
        ("gym/toy_envs:Counter-v0 --atari-protocol 200m", "needs an ale-py game"),
        ("gym/ALE/Pong-v5 --env-kwargs full_action_space=true", "full_action_space needs --atari-protocol registered"),
        ("gym/ALE/Pong-v5 --env-kwargs frameskip=2", "frameskip needs --no-atari-preprocessing"),
    ],
)
def test_invalid_gym_arguments_give_one_line(flags, message):
    with pytest.raises(UserError, match=message) as error:
        common.Envs(common.parse(dreamerv3.Args, ["--workers", "0", "--env-id", *flags.split()]))
    assert "\n" not in str(error.value)


def test_environment_that_ignores_the_reset_seed_is_seeded():
    images = []
    for seed in (1, 1, 2):
        with open_envs("gym/toy_envs:IgnoresSeed-v0", seed=seed) as envs:
            images.append(roll_out(envs, 60).image)
    assert torch.equal(images[0], images[1])
    assert not torch.equal(images[0], images[2])


class StateWrapper(common.Wrapper):
    def frame(self):
        raise AssertionError("frame must not be called")

    def extras(self):
        arrays = self.observation.values() if isinstance(self.observation, dict) else [self.observation]
        return {"state": np.concatenate([np.ravel(array) for array in arrays])}


@dataclasses.dataclass
class StateArgs(common.Args):
    uses_pixels = False

    def make_env(self, seed):
        return StateWrapper(super().make_env(seed))


@pytest.mark.parametrize(
    "env_id, state_size",
    [("walker_walk", 24), ("quadruped_escape", 101), ("gym/Reacher-v5", 10), ("gym/toy_envs:StateOnly-v0", 4)],
)
def test_without_pixels_images_are_empty_and_wrappers_read_the_state(env_id, state_size):
    with contextlib.closing(common.Envs(StateArgs(env_id=env_id, workers=0), 2)) as envs:
        obs = roll_out(envs, 3, 0.5)
        assert envs.renderer == "none"
    assert obs.image.shape == (3, 2, 0, 0, 3)
    assert obs.image.dtype == torch.uint8
    assert obs.extras["state"].shape == (3, 2, state_size)


@pytest.mark.slow
def test_without_pixels_opengl_is_not_loaded_and_still_works_afterward():
    code = """
import os, sys, common
class Args(common.Args):
    uses_pixels = False
os.environ["PYOPENGL_PLATFORM"] = "none"  # no backend can load
for env_id in ("quadruped_escape", "gym/Reacher-v5"):
    common.Envs(Args(env_id=env_id, workers=0)).receive()
assert "OpenGL" not in sys.modules
assert "libEGL" not in open("/proc/self/maps").read()
del os.environ["PYOPENGL_PLATFORM"]
assert common.Envs(common.Args(workers=0, render_quality="low")).receive().image.float().std() > 1
"""
    result = run_python("-c", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"backgrounds": "synthetic"},
        {"eval_backgrounds": "synthetic"},
        {"distraction": "easy", "distractors": ("camera",)},
        {"env_id": "gym/CartPole-v1", "obs_key": "render"},
        {"env_id": "dmlab/rooms_watermaze"},
    ],
)
def test_without_pixels_image_settings_are_rejected(settings):
    with pytest.raises(UserError, match="uses_pixels = False"):
        common.Envs(StateArgs(workers=0, **settings))
