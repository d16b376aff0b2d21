"""Records random play for offline.py. Flags after -- are the scripts', as in: record.py FILE -- --env-id walker_walk"""

import contextlib
import dataclasses
from pathlib import Path

import project
import torch
import torch.nn.functional as F
import tyro
from tqdm import trange

import common

SETTINGS = ("env_id", "backgrounds", "render_quality", "action_repeat", "num_envs", "total_timesteps")


@dataclasses.dataclass
class Options:
    file: tyro.conf.Positional[Path]
    """a new file; it takes 12.3 kB for each agent step of --total-timesteps"""


def random_action(count: int, actions: common.Actions) -> torch.Tensor:
    """What an untrained actor does."""
    if actions.discrete:
        return F.one_hot(torch.randint(actions.width, (count,)), actions.width).float()
    return 0.9 * torch.randn(count, actions.width)


def main() -> None:
    own, flags = project.split_flags()
    file = tyro.cli(Options, args=own, description=__doc__).file.expanduser()
    args = common.parse(common.Args, flags)
    if file.exists() or not file.parent.is_dir():
        common.fail(f"{file} must be a new file in an existing folder")
    torch.manual_seed(args.seed)
    with contextlib.closing(common.Envs(args, args.num_envs)) as envs:
        rows = max(args.first_rows, args.total_timesteps // args.action_repeat // args.num_envs)
        for row in trange(rows, desc="recording", mininterval=1):
            obs = envs.receive()
            envs.send(random_action(envs.count, envs.actions))
            if row == 0:
                steps = {name: x.new_empty(rows, *x.shape) for name, x in obs._asdict().items()}
            for name, x in obs._asdict().items():
                steps[name][row] = x
    with common.replacing(file) as opened:
        torch.save({"settings": {name: getattr(args, name) for name in SETTINGS}, "steps": steps}, opened)
    print(f"{file}: {rows * envs.count:,} frames, {int(steps['is_first'].sum()):,} episodes")


if __name__ == "__main__":
    main()
