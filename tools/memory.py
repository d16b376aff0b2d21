"""Measures what runs on memory_env.py's task remember of its cue, and how often they succeed, on fresh episodes."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import episodes
import record
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

import common

AGES = ((0, 0), (1, 2), (3, 5), (6, 10), (11, 20), (21, 50), (51, 250), (-1, -1))  # steps since the cue was seen


@dataclasses.dataclass
class Options:
    run_dirs: tyro.conf.Positional[list[Path]]
    """runs of any script; all are probed on the same random play"""
    envs: int = 64
    """half of them fit the probe, and half test it"""
    steps: int = 1500
    """in each environment"""
    episodes: int = 256
    """played by each run's own actor, for its success rate; 0 skips this"""
    device: str = "auto"
    """cpu, cuda or cuda:<index>"""


def random_play(args: common.Args, count: int, steps: int) -> tuple[list[common.Obs], Tensor, Tensor]:
    """Observations, and as (steps, count): whether the cue is a key, and its age, which is -1 until it is seen."""
    rows, age = [], torch.zeros(count, dtype=torch.int64)
    with contextlib.closing(common.Envs(args, count, stream=(2,))) as envs:
        worlds = [env.env.unwrapped for env in envs.groups[0].envs]
        for _ in range(steps):
            obs, places = envs.receive(), [(world, (1, world.height // 2 - 1)) for world in worlds]
            cue = torch.tensor([world.grid.get(*place).type == "key" for world, place in places])
            seen = torch.tensor([world.agent_sees(*place) for world, place in places])
            age = torch.where(seen, 0, torch.where(obs.is_first | (age < 0), -1, age + 1))
            rows.append((obs, cue, age))
            envs.send(record.random_action(count, envs.actions))
    observations, cues, ages = zip(*rows, strict=True)
    return list(observations), torch.stack(cues), torch.stack(ages)


def probe(states: Tensor, cue: Tensor, age: Tensor) -> Tensor:
    """Fits logistic regression on the first half of the environments. Returns where it is right in the second half."""
    (x, test), (y, truth), (fitted, _) = (t.chunk(2, 1) for t in (states, cue, age >= 0))
    x, y = x[fitted], y[fitted].float()
    mean, deviation = x.mean(0), x.std(0) + 1e-3
    x, linear = (x - mean) / deviation, torch.nn.Linear(x.shape[1], 1, device=x.device)
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Any:
        optimizer.zero_grad()
        value = F.binary_cross_entropy_with_logits(linear(x)[:, 0], y) + 1e-3 * linear.weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return (linear((test - mean) / deviation)[..., 0] > 0) == truth


def effective_rank(x: Tensor) -> float:
    """The exponential of the entropy of the singular values' shares (Roy and Vetterli, 2007). Collapse gives 0 or 1."""
    values = torch.linalg.svdvals((x - x.mean(0)).double())
    return float(torch.special.entr(values / values.sum()).sum().exp().nan_to_num(0))


def play(agent: common.Agent, args: common.Args, count: int) -> str:
    """One episode in each environment."""
    policy, outcome = common.Policy(agent, count), torch.zeros(count, dtype=torch.int64)
    with contextlib.closing(common.Envs(args, count, stream=(3,))) as envs:
        while not outcome.all():
            obs = envs.receive()
            ending = torch.where(obs.reward > 0, 1, torch.where(obs.is_terminal, 2, 3)) * obs.is_last
            outcome = torch.where(outcome > 0, outcome, ending)
            envs.send(policy(obs), (outcome == 0).tolist())
    return "right object {:.0%}, wrong object {:.0%}, neither {:.0%}".format(*outcome.bincount(minlength=4)[1:] / count)


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    runs = {str(folder): episodes.open_run(folder.expanduser()) for folder in options.run_dirs}
    if not runs or any("Memory" not in args.env_id for _, args in runs.values()):
        common.fail("this needs runs on --env-id gym/tools.memory_env:Memory-v0")
    if options.envs < 2 or options.steps < 1 or options.episodes < 0:
        common.fail("--envs must be at least 2, --steps at least 1, and --episodes at least 0")
    device, (first, args) = common.pick_device(options.device), next(iter(runs.values()))
    torch.manual_seed(0)
    observations, cue, age = random_play(dataclasses.replace(args, seed=0), options.envs, options.steps)
    views = torch.cat([obs.image for obs in observations[:100]]).unique(dim=0)
    bins = [(low <= age.chunk(2, 1)[1]) & (age.chunk(2, 1)[1] <= high) for low, high in AGES]
    print("steps since the cue:", *(f"{low}-{high}" for low, high in AGES[:-1]), "unseen")
    print("held-out steps:", *(int(x.sum()) for x in bins))
    print(f"{len(views)} distinct views, whose pixels have effective rank {effective_rank(views.flatten(1) / 255):.1f}")

    runs["untrained"] = type(first)(args, first.actions), args
    agent: Any
    for name, (agent, args) in runs.items():
        policy, states = common.Policy(agent.to(device).requires_grad_(False), options.envs), []
        for obs in observations:
            policy(obs)
            states.append(policy.state.clone())
        right = probe(torch.stack(states), cue.to(device), age.to(device)).cpu()
        print(f"{name}\n  probe accuracy:", *(f"{right[x].float().mean():.2f}" for x in bins))
        if hasattr(agent, "encode"):
            print(f"  effective rank of the views' embeddings: {effective_rank(agent.encode(views.to(device))):.1f}")
        if options.episodes:
            print(f"  over {options.episodes} episodes: {play(agent, args, options.episodes)}")


if __name__ == "__main__":
    main()
