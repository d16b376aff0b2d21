"""Gymnasium environments, including Atari."""

import contextlib
import copy
import functools
import importlib
import operator
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np

from three_dreamers.args import RunArgs
from three_dreamers.console import UserError, fail, get_first_line
from three_dreamers.data import Actions
from three_dreamers.envs import camera
from three_dreamers.envs.base import Env, rescale_action
from three_dreamers.envs.dmc import patch_gymnasium_viewer, report_gl_errors
from three_dreamers.rng import RngState, RngStream, derive_seed

try:
    import gymnasium as gym
except ImportError:
    fail("--env-id gym/<id> needs Gymnasium: pip install gymnasium")

DARK_THRESHOLD = 0.04  # fraction of white; a camera with no brighter pixel in DARK_CHECK_STEPS steps is rejected
DARK_CHECK_STEPS = 100
ATARI_MAX_NOOPS = 30
ATARI_KWARGS: dict[str, dict[str, object]] = {  # by --atari-protocol
    "100k": dict(repeat_action_probability=0.0, full_action_space=False),
    "200m": dict(repeat_action_probability=0.25, full_action_space=True),
    "registered": {},
}


class GymnasiumEnv(Env):
    """A Gymnasium environment. Its camera is the image in its observation, or render() if there is none."""

    def __init__(self, args: RunArgs, seed: np.random.SeedSequence) -> None:
        sys.path.append(os.getcwd())  # for gym/my_module:MyEnv-v0
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        self.repeats_itself = is_atari(args)
        with report_env_errors(args.env_id):
            if module := args.env_module:
                with RngState(derive_seed(args.seed, RngStream.SETUP)):  # the same samples in every process
                    importlib.import_module(module)
            self.gymnasium_env = make_gymnasium_env(args)
            if args.uses_pixels:
                self.select_camera(args)
            self.actions = describe_actions(self.gymnasium_env.action_space)
            self.seed_and_reset(seed)
            if args.uses_pixels:
                self.preprocessor = self.make_preprocessor(args)
                self.renderer = self.preprocessor.name
        if args.uses_pixels:
            self.check_camera(args)

    def select_camera(self, args: RunArgs) -> None:
        """Set key_path. If the camera is render(), create the environment again with a render mode."""
        self.key_path = camera.select_key_path(self.gymnasium_env.observation_space, args.obs_key)
        if self.key_path is None and self.gymnasium_env.render_mode != "rgb_array":
            if "rgb_array" not in self.gymnasium_env.metadata.get("render_modes", ()):
                fail(f"--env-id {args.env_id} has no pixels: no image observation and no rgb_array render mode")
            self.gymnasium_env.close()
            self.gymnasium_env = make_gymnasium_env(args, render_mode="rgb_array")

    def seed_and_reset(self, seed: np.random.SeedSequence) -> None:
        env_seed, action_seed, observation_seed = seed.generate_state(3).tolist()
        unwrapped = self.gymnasium_env.unwrapped
        for env in (unwrapped, self.gymnasium_env):
            seed_space(env, "action_space", action_seed)
            seed_space(env, "observation_space", observation_seed)
        with contextlib.suppress(AttributeError):  # a read-only property
            if isinstance(unwrapped.np_random, np.random.Generator):  # Meta-World's reset ignores its seed
                unwrapped.np_random = np.random.default_rng(env_seed)
        self.observation, _ = self.gymnasium_env.reset(seed=env_seed)

    def make_preprocessor(self, args: RunArgs) -> camera.ImagePreprocessor:
        if self.key_path is None:
            is_mujoco = hasattr(self.gymnasium_env.unwrapped, "mujoco_renderer")
            with report_gl_errors() if is_mujoco else contextlib.nullcontext():
                pixels = self.get_pixels()
            white = 1 if pixels.dtype.kind == "f" and not pixels.max() > 2 else 255
            return camera.ImagePreprocessor("the environment's render()", pixels.shape, 0, white, args.image_size)
        space = camera.flatten_space(self.gymnasium_env.observation_space)[self.key_path]
        key = camera.format_key_path(self.key_path)
        name = f"the observation {key}" if self.key_path else "the environment's observation"
        if not isinstance(space, gym.spaces.Box):
            fail(f"--env-id: {name} is {space}, and a camera must be a Box; --obs-key chooses another")
        is_format_1 = args.obs_key == camera.FIRST_KEY and space.dtype == np.uint8
        low, high = (0, 255) if is_format_1 else (float(space.low.min()), float(space.high.max()))
        return camera.ImagePreprocessor(name, space.shape, low, high, args.image_size)

    def check_camera(self, args: RunArgs) -> None:
        """Raise UserError if the agent would get a wrong image."""
        preprocessor = self.preprocessor
        unwrapped = self.gymnasium_env.unwrapped
        inner_spaces = camera.flatten_space(unwrapped.observation_space).values()
        if self.key_path is None and args.obs_key is None and any(map(camera.is_image_space, inner_spaces)):
            fail(f"--env-id {args.env_id}: a wrapper hides its image; remove the wrapper, or pass --obs-key render")
        env = self.gymnasium_env
        while self.key_path is not None and isinstance(env, gym.Wrapper):  # 3 grayscale frames have RGB's shape
            if isinstance(env, gym.wrappers.FrameStackObservation):
                preprocessor.reject("is a stack of frames, from FrameStackObservation")
            env = env.env
        shape = [size for size in preprocessor.shape if size > 1]
        if not (len(shape) == 2 or (len(shape) == 3 and 3 in (shape[0], shape[-1]))):
            preprocessor.reject(f"has shape {preprocessor.shape}, which is not one grayscale or RGB image")
        if not 0 < preprocessor.high - preprocessor.low <= camera.MAX_VALUE_RANGE:
            preprocessor.reject(f"has bounds {preprocessor.low:g} and {preprocessor.high:g}, not black and white")
        if hasattr(unwrapped, "agent_view_size") and shape[0] <= max(unwrapped.width, unwrapped.agent_view_size):
            fail(f"--env-id {args.env_id} shows symbols; register it inside minigrid.wrappers.RGBImgPartialObsWrapper")
        self.frame()  # checks the shape and the range of the values
        is_resumed = args.run_dir and (args.run_dir / "checkpoint.pt").exists()  # its --obs-key can't change
        if args.obs_key is not None or is_resumed:
            return

        max_brightness = 0.0
        for _ in range(DARK_CHECK_STEPS):
            max_brightness = max(max_brightness, float(preprocessor.normalize(self.get_pixels()).max()))
            if max_brightness > DARK_THRESHOLD:
                return
            _, is_last, _ = self.step_gymnasium_env(self.gymnasium_env.action_space.sample())
            if is_last:
                self.reset()
        problem = f"is black or almost black in {DARK_CHECK_STEPS} random steps, if {preprocessor.high:g} is white"
        if self.key_path is None and os.getenv("SDL_VIDEODRIVER") == "dummy":
            problem += "; SDL_VIDEODRIVER=dummy disables some renderers, so try SDL_VIDEODRIVER=offscreen"
        key = camera.format_key_path(self.key_path)
        fail(f"--env-id: {preprocessor.name} {problem}. If those images are right, pass --obs-key {key}")

    def reset(self) -> None:
        self.observation, _ = self.gymnasium_env.reset()

    def step(self, action: np.ndarray) -> tuple[float, bool, bool]:
        space = self.gymnasium_env.action_space
        if self.actions.discrete:
            return self.step_gymnasium_env(int(space.start + action.argmax()))
        rescaled = rescale_action(action.reshape(space.shape), space.low, space.high)
        return self.step_gymnasium_env(rescaled.astype(space.dtype))

    def step_gymnasium_env(self, action: object) -> tuple[float, bool, bool]:
        self.observation, reward, terminated, truncated, _ = self.gymnasium_env.step(action)
        return float(np.asarray(reward).item()), bool(terminated or truncated), bool(terminated)

    def get_pixels(self) -> np.ndarray:
        if self.key_path is not None:
            return np.asarray(functools.reduce(operator.getitem, self.key_path, self.observation))
        pixels = np.asarray(self.gymnasium_env.render())
        if pixels.ndim < 2:
            fail(f"--env-id: with render_mode='rgb_array', render() must return an image, not {pixels}")
        return pixels[..., :3] if pixels.ndim == 3 and pixels.shape[-1] == 4 else pixels  # without the alpha channel

    def frame(self) -> np.ndarray:
        return self.preprocessor(self.get_pixels())

    def close(self) -> None:
        self.gymnasium_env.close()


def make_gymnasium_env(args: RunArgs, **overrides: object) -> Any:
    """Call gym.make with --env-kwargs and `overrides`, and add Atari's preprocessing."""
    name = args.env_id.removeprefix("gym/")
    kwargs: dict[str, Any] = args.parse_env_kwargs() | overrides
    if is_atari(args):
        fixed: dict[str, Any] = ATARI_KWARGS[args.atari_protocol] | {"frameskip": 1, "obs_type": "rgb"}
        for key, value in fixed.items():
            if kwargs.get(key, value) != value:
                flag = "--atari-protocol registered" if key in ATARI_KWARGS["200m"] else "--no-atari-preprocessing"
                fail(f"--env-kwargs {key} needs {flag}; otherwise it is {value}")
        game: Any = gym.make(name, **kwargs | fixed)
        noop_max = ATARI_MAX_NOOPS if game.unwrapped.get_action_meanings()[0] == "NOOP" else 0
        return gym.wrappers.AtariPreprocessing(game, noop_max, args.action_repeat, args.image_size, grayscale_obs=False)
    if args.atari_protocol != "registered":
        fail(f"--atari-protocol {args.atari_protocol} needs an ale-py game with preprocessing, not {args.env_id}")
    env = gym.make(name, **kwargs)
    patch_gymnasium_viewer()
    if args.atari_preprocessing and args.action_repeat > 1 and getattr(env.unwrapped, "_frameskip", 1) != 1:
        fail(f"--env-id {args.env_id} skips frames itself; register it with frameskip=1, or pass --action-repeat 1")
    return env


@contextlib.contextmanager
def report_env_errors(env_id: str) -> Iterator[None]:
    """Turn an exception into a one-line UserError that names where it was raised."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        origin = traceback.extract_tb((error.__cause__ or error).__traceback__ or error.__traceback__)[-1]
        message = f"--env-id {env_id} raised {type(error).__name__}: {get_first_line(error)}"
        hint = "; --env-kwargs KEY=VALUE passes arguments to gym.make" if isinstance(error, TypeError) else ""
        fail(f"{message} ({os.path.basename(origin.filename)}:{origin.lineno}){hint}")


def is_atari(args: RunArgs) -> bool:
    """Return whether --env-id is a game as ale-py registers it, and needs AtariPreprocessing."""
    if args.env_module not in (None, "ale_py"):
        return False
    name = args.env_id.removeprefix("gym/").removeprefix("ale_py:")
    if name not in gym.registry:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")  # registers the games
    specs = [spec for key, spec in gym.registry.items() if name in (key, key.rpartition("-v")[0])]
    return args.atari_preprocessing and any(str(spec.entry_point).startswith("ale_py") for spec in specs)


def seed_space(env: gym.Env, attribute: str, seed: int) -> None:
    """Seed a copy of the space, because a class attribute is shared by every environment in the process."""
    with contextlib.suppress(AttributeError):  # a read-only property
        setattr(env, attribute, copy.deepcopy(getattr(env, attribute)))
    getattr(env, attribute).seed(seed)


def describe_actions(space: gym.Space) -> Actions:
    if isinstance(space, gym.spaces.Discrete):
        return Actions(int(space.n), discrete=True)
    if isinstance(space, gym.spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
        return Actions(space.low.size, discrete=False)
    fail(f"--env-id: the action space is {space}; convert it to a float Box or Discrete in a gymnasium.ActionWrapper")
