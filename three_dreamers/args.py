"""The flags that define a run's task, length, evaluation and execution, and the presets."""

import ast
import contextlib
import dataclasses
import importlib.util
import json
import math
import re
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from three_dreamers.console import fail, format_flag
from three_dreamers.data import IMAGE_STAGES

VALIDATION_SUFFIX = ":val"  # after davis or a DAVIS directory, this selects its validation videos
NAMED_BACKGROUNDS = ("davis", "davis" + VALIDATION_SUFFIX, "synthetic", "none")
IMAGE_SIZES = range(32, 129, 2**IMAGE_STAGES)
DMC_EPISODE_LENGTH = 1000  # environment steps


class Level(NamedTuple):
    scale: float  # of the camera's movement and of the color changes
    videos: int | None  # the number of videos, from the first by name; None is all


LEVELS = {"easy": Level(0.1, 4), "medium": Level(0.2, 8), "hard": Level(0.3, None)}  # of the Distracting Control Suite

PRESETS: dict[str, dict[str, object]] = {
    "paper": {},
    "laptop": dict(
        size="1m", num_envs=8, action_repeat=4, batch_length=8, train_ratio=16, learning_rate=6e-4, horizon=10,
        discount=0.99, render_quality="low", total_timesteps=240_000, eval_every=20_000, eval_episodes=4,
        save_every=20_000,
    ),
    "debug": dict(
        size="1m", num_envs=2, action_repeat=8, batch_size=4, batch_length=8, train_ratio=1, render_quality="low",
        total_timesteps=2_000, eval_every=2_000, eval_episodes=1, log_every=200, compile=False,
    ),
}  # fmt: skip
# The laptop preset's overrides on cartpole. The repeat is PlaNet's, and the ratio keeps the updates per env step.
LAPTOP_CARTPOLE: dict[str, object] = dict(action_repeat=8, train_ratio=32, total_timesteps=320_000)

# These settings do not affect what is learned, so they may change on a resume.
OPERATIONAL_SETTINGS = {"run_dir", "eval_only", "device", "replay_on_host", "workers", "compile", "amp", "capture"}
OPERATIONAL_SETTINGS |= {"log_every", "save_every", "track", "wandb_project_name", "wandb_entity"}

MAX_VALUES = dict(  # far above what is used in practice; a run beyond them would exhaust memory or never progress
    num_envs=1024, workers=1024, eval_episodes=100_000, action_repeat=10_000, horizon=1000, train_ratio=100_000,
    batch_length=4096, buffer_size=10**12,
)  # fmt: skip
MAX_BATCH_STEPS = 2**17  # --batch-size times --batch-length


def operational_flag(default: Any) -> Any:
    """Declare a field of Args that does not affect learning. It may change on a resume and under --eval-only."""
    return dataclasses.field(default=default, metadata={"operational": True})


@dataclasses.dataclass
class RunArgs:
    env_id: str = "cheetah_run"
    """a dm_control task, gym/<id>, dmlab/<level>, or own/<name> for a script that overrides make_env"""
    backgrounds: str = "none"
    """a random background image in each dm_control frame: none, davis (an 833 MB download), synthetic, or a directory
    of images; davis:val and DIRECTORY:val are DAVIS's validation videos"""
    distraction: Literal["none", "easy", "medium", "hard"] = "none"
    """a level of the Distracting Control Suite; its videos are those of --backgrounds, by default davis"""
    distractors: tuple[Literal["videos", "camera", "colours"], ...] = ("videos", "camera", "colours")
    """which of that level's distractors to use"""
    dynamic: bool = True
    """the distractors change at every step; without it, only between episodes"""
    seed: int = 1
    """seeds the parameters, the environments and all sampling"""
    total_timesteps: int = 500_000
    """environment steps to train for (agent steps times the action repeat)"""
    preset: Literal["paper", "laptop", "debug"] = "paper"
    """other defaults: laptop learns simple tasks on a CPU, debug ends within a minute; explicit flags override them"""
    num_envs: int = 16
    """number of training environments"""
    action_repeat: int = 2
    """environment steps per agent step (gym/ and own/: 1; Atari and dmlab/: 4)"""
    image_size: int = 64
    """image height and width in pixels: a multiple of 16, from 32 to 128"""
    env_kwargs: tuple[str, ...] = ()
    """for gym/: arguments of gym.make, as in: env_name=reach-v3 width=64; a value is JSON, a Python literal or text"""
    obs_key: str | None = None
    """for gym/: the key of the image observation, as in sensors/front; or render, for the environment's render()"""
    atari_protocol: Literal["100k", "200m", "registered"] = "registered"
    """for Atari, where the default is 100k: no sticky actions, the minimal action set and 400,000 frames; 200m: sticky
    actions, all 18 actions and 200M frames; registered: the sticky actions and the action set of the id"""
    atari_preprocessing: bool = True
    """for Atari: skip frames once, and max-pool the last two; without it, the game runs as it is registered"""
    init_from: Path | None = None
    """a run directory of any script, whose checkpoint initializes the parameters"""
    init_parts: tuple[str, ...] = ()
    """the submodules to load from that checkpoint, as in: encoder rssm; by default all"""
    render_quality: Literal["paper", "low"] = "paper"
    """low disables dm_control's shadows, reflections and multisampling, which are slow without a GPU"""
    eval_every: int = 10_000
    """environment steps between evaluations"""
    eval_episodes: int = 10
    """episodes per evaluation"""
    eval_deterministic: bool = False
    """evaluate with the mode of the actor's distribution instead of a sample"""
    eval_backgrounds: str | None = None
    """held-out backgrounds on which to evaluate as well, such as davis:val"""
    log_every: int = 1_000
    """environment steps between logged losses"""
    save_every: int = 25_000
    """environment steps between checkpoints"""
    run_dir: Path | None = None
    """the output directory, by default a new one in runs/; an existing run is resumed"""
    eval_only: bool = False
    """evaluate the checkpoint in --run-dir and save its score and videos, without training"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "three-dreamers"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team or user"""
    device: str = "auto"
    """cpu, cuda or cuda:<index>; auto is CUDA on a machine with an NVIDIA GPU"""
    replay_on_host: bool = False
    """keep replay in main memory even if it fits on the GPU"""
    workers: int | None = None
    """processes that step the environments, by default one per core; 0 steps them in this process"""
    compile: bool = True
    """use torch.compile"""
    amp: bool = True
    """compute in bfloat16 where the hardware makes that faster"""
    capture: bool = True
    """on CUDA, run each update and each acting step as one CUDA graph"""

    uses_pixels: ClassVar[bool] = True  # a script that sets this to False gets no renderer, and empty images

    @property
    def suite(self) -> str:
        prefix, slash, _ = self.env_id.partition("/")
        return prefix if slash and prefix in ("gym", "dmlab", "own") else "dm_control"

    @property
    def env_name(self) -> str:
        """env_id, sanitized for a directory name."""
        return re.sub(r"[^\w.-]", "-", self.env_id)

    @property
    def env_module(self) -> str | None:
        """The module in --env-id gym/module:Id, or None."""
        module, colon, _ = self.env_id.removeprefix("gym/").partition(":")
        return module if self.suite == "gym" and colon else None

    @property
    def max_rows(self) -> int:
        """The most replay rows that total_timesteps can fill. A reset takes a row, and may follow every step."""
        step_rows = math.ceil(self.total_timesteps / self.action_repeat / self.num_envs)
        if self.suite != "dm_control":
            return 2 * step_rows
        return step_rows + math.ceil(step_rows * self.action_repeat / DMC_EPISODE_LENGTH) + 1

    @classmethod
    def get_operational_flags(cls) -> set[str]:
        """Return the names of the fields that a script declared with operational_flag."""
        return {field.name for field in dataclasses.fields(cls) if field.metadata.get("operational")}

    def parse_env_kwargs(self) -> dict[str, object]:
        kwargs: dict[str, object] = {}
        for argument in self.env_kwargs:
            key, equals, text = argument.partition("=")
            if not equals or not key.isidentifier() or key in kwargs:
                fail(f"--env-kwargs takes KEY=VALUE pairs with distinct keys, not {argument!r}")
            kwargs[key] = text
            for parse_value in (ast.literal_eval, json.loads):
                with contextlib.suppress(ValueError, SyntaxError, TypeError):
                    kwargs[key] = parse_value(text)
        return kwargs

    def uses_distractor(self, name: str) -> bool:
        return self.distraction != "none" and name in self.distractors

    def with_eval_backgrounds(self) -> Self:
        assert self.eval_backgrounds
        return dataclasses.replace(self, backgrounds=self.eval_backgrounds)

    def preset_defaults(self) -> dict[str, object]:
        """Return the defaults that --preset sets for this task. A script extends this for its own flags."""
        values = dict(PRESETS[self.preset])
        if self.suite != "dm_control":  # the other suites keep their own action repeat
            values.pop("action_repeat", None)
        if self.preset == "laptop" and self.env_id.startswith("cartpole_"):
            values |= LAPTOP_CARTPOLE
        return values

    def implied_defaults(self) -> dict[str, object]:
        """Return the defaults that depend on other flags' values. A script extends this for its own flags."""
        return {"backgrounds": "davis"} if self.uses_distractor("videos") else {}

    def require(
        self, *names: str, above: float = -math.inf, at_least: float = -math.inf, at_most: float = math.inf
    ) -> None:
        """Validate the named settings: raise UserError for one that lies outside the bounds."""
        for name in names:
            value = getattr(self, name)
            if value <= above:
                fail(f"{format_flag(name)} must be above {above}, not {value}")
            if value < at_least:
                fail(f"{format_flag(name)} must be at least {at_least}, not {value}")
            if value > at_most:
                fail(f"{format_flag(name)} must be at most {at_most}, not {value}")

    def check(self) -> None:
        """Validate all settings. A script extends this for its own flags."""
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not abs(value) < 2**63 and value != getattr(type(self), name, None):
                fail(f"{format_flag(name)} must be a finite number below 2^63, not {value}")
            if name in MAX_VALUES and value is not None:
                self.require(name, at_most=MAX_VALUES[name])
        self.require("total_timesteps", "num_envs", "action_repeat", above=0)
        self.require("eval_every", "eval_episodes", "log_every", "save_every", above=0)
        self.require("seed", at_least=0)
        if self.workers is not None:
            self.require("workers", at_least=0)
        if self.image_size not in IMAGE_SIZES:
            fail(f"--image-size must be one of {', '.join(map(str, IMAGE_SIZES))}, not {self.image_size}")
        if self.init_parts and not self.init_from:
            fail("--init-parts needs --init-from")
        if self.obs_key is not None and self.suite != "gym":
            fail(f"--obs-key works on gym/ environments only, not on {self.env_id}")
        if self.track and not self.eval_only and not importlib.util.find_spec("wandb"):
            fail("--track needs wandb: pip install wandb")
        if (self.parse_env_kwargs() or self.atari_protocol != "registered") and self.suite != "gym":
            fail(f"--env-kwargs and --atari-protocol work on gym/ environments only, not on {self.env_id}")
        self.check_pixels()
        self.check_distraction()

    def check_pixels(self) -> None:
        for name in ("distraction", "backgrounds", "eval_backgrounds", "obs_key"):
            if not self.uses_pixels and (value := getattr(self, name)) not in ("none", None):
                fail(f"{format_flag(name)} {value} has no effect, because this script sets uses_pixels = False")

    def check_distraction(self) -> None:
        for name in ("distraction", "backgrounds", "eval_backgrounds"):
            if getattr(self, name) not in ("none", None) and self.suite != "dm_control":
                fail(f"{format_flag(name)} works on dm_control tasks only, not on {self.env_id}")
        for name in ("backgrounds", "eval_backgrounds"):
            flag = format_flag(name)
            source = getattr(self, name)
            if source not in (*NAMED_BACKGROUNDS, None) and not Path(source.removesuffix(VALIDATION_SUFFIX)).exists():
                fail(f"{flag} {source} does not exist; pass a directory, or {', '.join(NAMED_BACKGROUNDS)}")
            if source == "synthetic" and self.uses_distractor("videos"):
                fail(f"--distraction plays videos, and {flag} synthetic has none; pass davis or a directory")
        if self.backgrounds == "none" and self.uses_distractor("videos"):
            fail("--distraction plays videos, and --backgrounds is none; to omit them: --distractors camera colours")
        if not self.distractors:
            fail("--distractors needs at least one of videos, camera and colours")
        customized = self.distractors != RunArgs.distractors or not self.dynamic
        if customized and self.distraction == "none":
            fail("--distractors and --no-dynamic need a --distraction level")
