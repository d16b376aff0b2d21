"""Records random rollouts for offline.py. Script flags follow --, as in: record.py FILE -- --env-id walker_walk"""

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path

import torch
import tyro

import common
from three_dreamers.cli import DISTRACTION_SETTINGS
from three_dreamers.commands import check_memory, import_script, read_options_and_flags
from three_dreamers.console import make_progress_bar
from three_dreamers.files import save_tensors
from three_dreamers.probes.episodes import SmoothRandomPolicy, roll_out
from three_dreamers.rng import RngStream, derive_seed

RECORDED_SETTINGS = (
    "env_id", "env_kwargs", "obs_key", "atari_protocol", "atari_preprocessing", *DISTRACTION_SETTINGS, "image_size",
    "action_repeat", "num_envs", "total_timesteps",
)  # fmt: skip


@dataclasses.dataclass
class Options:
    file: tyro.conf.Positional[Path]
    """a new file; it takes 12.3 kB for each agent step, and must fit in 80% of the memory"""
    script: str = "dreamerv3"
    """the script whose environment to record, if it defines one"""
    smooth: bool = False
    """correlate continuous actions over time, which covers more poses"""


def check_size(byte_count: int, file: Path, args: common.Args) -> None:
    flag = f"--total-timesteps {args.total_timesteps}"
    check_memory(byte_count, flag)
    if byte_count > (free := shutil.disk_usage(file.parent).free):
        common.fail(f"{flag} needs {byte_count / 1e9:,.1f} GB; the limit is the {free / 1e9:,.1f} GB free for {file}")


def main() -> None:
    options, flags = read_options_and_flags(Options, __doc__, limits={})
    file = options.file.expanduser()
    args = common.parse(import_script(options.script).Args, flags)
    if file.exists() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        common.fail(f"{file} must be a new file in a writable directory")
    torch.manual_seed(args.seed)
    row_count = max(args.learning_starts_rows, args.total_timesteps // args.action_repeat // args.num_envs)
    seed = derive_seed(args.seed, RngStream.TRAINING_ENVS)
    with contextlib.closing(common.Envs(args, args.num_envs, seed)) as envs:
        example = envs.receive().fields()
        check_size(row_count * sum(field.nbytes for field in example.values()), file, args)
        steps = {name: field.new_empty(row_count, *field.shape) for name, field in example.items()}
        policy = SmoothRandomPolicy(envs.count, envs.actions) if options.smooth else None
        rollout = make_progress_bar(roll_out(envs, policy, row_count), desc="recording", total=row_count)
        for row, obs in enumerate(rollout):
            for name, field in obs.fields().items():
                steps[name][row] = field
    settings = {name: getattr(args, name) for name in RECORDED_SETTINGS}
    digests = {"backgrounds": envs.backgrounds.digest} if envs.backgrounds else {}
    save_tensors(file, {"settings": settings, "steps": steps, "data": digests})
    print(f"{file}: {row_count * envs.count:,} frames, {int(steps['is_first'].sum()):,} episodes")
