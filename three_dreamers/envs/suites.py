"""Maps --env-id to an environment and its default settings. A suite's module is imported only when it is used."""

import importlib.util
import pkgutil

import numpy as np

from three_dreamers.args import RunArgs
from three_dreamers.console import fail
from three_dreamers.envs.base import Env

ENTRY_POINTS = {
    "dm_control": "three_dreamers.envs.dmc:DMControlEnv",
    "gym": "three_dreamers.envs.gymnasium_env:GymnasiumEnv",
    "dmlab": "three_dreamers.envs.dmlab:DMLabEnv",
}
SUITE_DEFAULTS: dict[str, dict[str, object]] = {
    "dm_control": {},
    "gym": dict(action_repeat=1),
    "own": dict(action_repeat=1),
    "dmlab": dict(total_timesteps=50_000_000, action_repeat=4, train_ratio=32, eval_every=500_000, save_every=500_000),
}
ATARI_DEFAULTS: dict[str, dict[str, object]] = {  # by --atari-protocol; num_envs and train_ratio are DreamerV3's
    "100k": dict(total_timesteps=400_000, num_envs=1, train_ratio=256, eval_every=40_000),
    "200m": dict(total_timesteps=200_000_000, train_ratio=32, eval_every=2_000_000, save_every=2_000_000),
}


def require_dm_control() -> None:
    """Raise UserError if dm_control is missing. pip installs it with the project only on Python 3.12."""
    if importlib.util.find_spec("dm_control") is None:
        fail("dm_control is not installed; run: pip install --no-deps dm_control")


def get_suite_defaults(args: RunArgs) -> dict[str, object]:
    if args.suite == "gym":
        from three_dreamers.envs.gymnasium_env import is_atari

        if is_atari(args):
            protocol = "200m" if args.atari_protocol == "200m" else "100k"
            return ATARI_DEFAULTS[protocol] | dict(atari_protocol=protocol, action_repeat=4)
    return SUITE_DEFAULTS[args.suite]


def make_env(args: RunArgs, seed: np.random.SeedSequence) -> Env:
    if args.suite == "own":
        fail(f"--env-id {args.env_id} needs a script whose Args overrides make_env")
    return pkgutil.resolve_name(ENTRY_POINTS[args.suite])(args, seed)
