"""Measures how long runs on memory_env.py's tasks retain the cue, and how often they succeed, on new episodes."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import torch
import tyro
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

import common
from three_dreamers.commands import read_options
from three_dreamers.hardware import select_device
from three_dreamers.probes.episodes import check_rollout_memory, load_run, roll_out
from three_dreamers.rng import RngStream, derive_seed

MAX_EPISODE_LENGTH = 5 * 7**2  # MiniGrid's time limit on a grid of 7
CUES = "key", "ball", "box"
CHOICE_LABELS = "cue", "left object", "right object", "rewarded side"
AGE_BINS = ((0, 0), (1, 3), (4, 7), (8, 10), (11, 20), (21, 50), (51, 250), (-1, -1))  # steps since the cue was visible
L2_PENALTY = 1e-3  # on the probe's weights, added to the mean cross entropy
LIMITS = {"envs": (2, 1024), "steps": (1, 100_000), "episodes": (0, 4096)}


@dataclasses.dataclass
class Options:
    run_dirs: tyro.conf.Positional[list[Path]]
    """runs of any script; all are probed on the same random rollouts"""
    envs: int = 64
    """half of them fit the probe, and half test it"""
    steps: int = 1500
    """agent steps in each environment"""
    episodes: int = 256
    """episodes of each run's own actor, for its success rate; 0 skips them"""
    device: str = "auto"
    """cpu, cuda or cuda:<index>"""


class Cue(common.Wrapper):
    """Adds the cue's index in CUES and whether it is visible; on the Match tasks, also the values of CHOICE_LABELS."""

    def extras(self) -> dict[str, np.ndarray]:
        world = self.gymnasium_env.unwrapped
        position = 1, world.height // 2 - 1
        cue = CUES.index(world.grid.get(*position).type)
        extras = {"cue": cue, "visible": world.agent_sees(*position)}
        if hasattr(world, "junction"):
            left, right = (world.grid.get(world.junction, world.height // 2 + offset).type for offset in (-2, 2))
            extras |= {"left object": CUES.index(left), "right object": CUES.index(right)}
            extras |= {"rewarded side": int(world.match_side), "at junction": world.agent_pos[0] == world.junction}
        return {name: np.array(value) for name, value in extras.items()}


def collect_random_steps(args: common.Args, count: int, steps: int) -> tuple[list[common.Obs], Tensor, Tensor]:
    """Return the observations, and as (steps, count) the cue and its age, which is -1 until it has been visible."""
    observations = list(roll_out(common.Envs(args, count, wrap=Cue), None, steps))
    ages = [torch.full((count,), -1)]
    for obs in observations:
        unseen = obs.is_first | (ages[-1] < 0)
        ages.append(torch.where(obs.extras["visible"], 0, torch.where(unseen, -1, ages[-1] + 1)))
    return observations, torch.stack([obs.extras["cue"] for obs in observations]), torch.stack(ages[1:])


def evaluate_probe(states: Tensor, cue: Tensor, age: Tensor) -> Tensor:
    """Fit `cue` from `states` (steps, envs, S) on the first half of the envs. Return where the second half is right."""
    seen = age.chunk(2, 1)[0] >= 0
    inputs = states.chunk(2, 1)[0][seen]
    labels = cue.chunk(2, 1)[0][seen]
    if len(labels.unique()) < 2:
        common.fail("the probe's training half has fewer than two different cues; increase --envs or --steps")
    mean = inputs.mean(0)
    std = inputs.std(0) + 1e-3
    model = LogisticRegression(alpha=2 * L2_PENALTY * len(inputs), max_iter=200)
    with threadpool_limits(1, "blas"):  # NumPy's and SciPy's thread pools would compete for the cores
        model.fit((inputs - mean) / std, labels)
    prediction = model.predict((states.chunk(2, 1)[1].flatten(0, 1) - mean) / std)
    return torch.from_numpy(prediction).view(len(states), -1) == cue.chunk(2, 1)[1]


def probe_choice(states: Tensor, steps: common.Obs) -> dict[str, float]:
    """Return the accuracy for each of CHOICE_LABELS, from the `states` (steps, envs, S) in which the agent chooses."""
    is_choice = steps.extras["at junction"] & ~steps.is_last
    return {label: compute_accuracy(states, steps.extras[label], is_choice) for label in CHOICE_LABELS}


def probe_outcome(states: Tensor, steps: common.Obs) -> dict[str, float]:
    """Return the accuracy for the reward and its two causes, from the `states` (steps, envs, S) after a choice."""
    turned_left = steps.prev_action[..., 0] == 1
    chosen_object = torch.where(turned_left, steps.extras["left object"], steps.extras["right object"])
    labels = {"cue": steps.extras["cue"], "chosen object": chosen_object, "reward": steps.reward.long()}
    return {name: compute_accuracy(states, label, steps.is_last) for name, label in labels.items()}


def compute_accuracy(states: Tensor, label: Tensor, selected: Tensor) -> float:
    """Return a probe's held-out accuracy for `label` (steps, envs), over the steps where `selected` is true."""
    correct = evaluate_probe(states, label, torch.where(selected, 0, -1))
    return float(correct[selected.chunk(2, 1)[1]].float().mean())


def compute_effective_rank(x: Tensor) -> float:
    """Return exp(entropy of the normalized singular values) of `x` (N, D), as in Roy and Vetterli (2007)."""
    values = torch.linalg.svdvals((x - x.mean(0)).double())
    return float(torch.special.entr(values / values.sum()).sum().exp().nan_to_num(0))


def compute_outcomes(steps: common.Obs) -> tuple[float, float, float]:
    """Return the fractions of first episodes in `steps` (envs, T) that end at the right, the wrong and no object."""
    end = steps.is_last.byte().argmax(1, keepdim=True)
    success = steps.reward.gather(1, end) > 0
    terminal = steps.is_terminal.gather(1, end)
    return float(success.float().mean()), float((terminal & ~success).float().mean()), float((~terminal).float().mean())


def evaluate_actor(agent: common.Agent, args: common.Args, count: int) -> tuple[float, float, float]:
    envs = common.Envs(args, count, derive_seed(args.seed, RngStream.TEST_ENVS))
    steps = []
    ended = torch.zeros(count, dtype=torch.bool)
    with contextlib.closing(roll_out(envs, common.Policy(agent, count), 1 + MAX_EPISODE_LENGTH)) as rollout:
        for obs in rollout:
            steps.append(dataclasses.replace(obs, image=obs.reward))  # drop the frames, to save memory
            ended |= obs.is_last
            if ended.all():
                break
    return compute_outcomes(common.Obs.stack(steps, 1))


def main() -> None:
    options = read_options(Options, __doc__, LIMITS)
    runs = {str(run_dir): load_run(run_dir) for run_dir in options.run_dirs}
    if not runs or any("memory_env:" not in args.env_id for _, args in runs.values()):
        common.fail("expected runs on a task of tools/memory_env.py, such as --env-id gym/tools.memory_env:Match-v0")
    if len({(args.env_id, args.image_size) for _, args in runs.values()}) > 1:
        common.fail("the runs are probed on the same frames, so they must have one --env-id and one --image-size")
    for _, args in runs.values():
        check_rollout_memory(args, options.envs * options.steps, f"--envs {options.envs} with --steps {options.steps}")
    device = select_device(options.device)
    first_agent, args = next(iter(runs.values()))
    torch.manual_seed(0)
    observations, cue, age = collect_random_steps(dataclasses.replace(args, seed=0), options.envs, options.steps)
    views = torch.cat([obs.image for obs in observations[:100]]).unique(dim=0)
    test_age = age.chunk(2, 1)[1]
    bins = {"unseen" if low < 0 else f"{low}-{high}": (low <= test_age) & (test_age <= high) for low, high in AGE_BINS}
    bins = {name: mask for name, mask in bins.items() if mask.any()}
    print("steps since the cue:", *bins)
    print("held-out steps:", *(int(mask.sum()) for mask in bins.values()))
    pixel_rank = compute_effective_rank(views.flatten(1) / 255)
    print(f"{len(views)} distinct views, whose pixels have effective rank {pixel_rank:.1f}")

    runs["untrained"] = type(first_agent)(args, first_agent.actions), args
    for name, (agent, args) in runs.items():
        policy = common.Policy(agent.to(device).requires_grad_(False), options.envs)
        features = []
        for obs in observations:
            policy(obs)
            features.append(agent.rssm.get_features(policy.state).to("cpu", copy=True))
        states = torch.stack(features)
        correct = evaluate_probe(states, cue, age)
        print(f"{name}\n  probe accuracy:", *(f"{correct[mask].float().mean():.2f}" for mask in bins.values()))
        if "at junction" in observations[0].extras:
            steps = common.Obs.stack(observations)
            for title, probe in {"at the choice": probe_choice, "after it": probe_outcome}.items():
                accuracies = probe(states, steps)
                print(f"  {title}:", ", ".join(f"{label} {accuracy:.2f}" for label, accuracy in accuracies.items()))
        if encode := getattr(agent, "encode", None):
            print(f"  effective rank of the views' embeddings: {compute_effective_rank(encode(views.to(device))):.1f}")
        if options.episodes:
            right, wrong, neither = evaluate_actor(agent, args, options.episodes)
            outcomes = f"right object {right:.0%}, wrong object {wrong:.0%}, neither {neither:.0%}"
            print(f"  over {options.episodes} episodes: {outcomes}")
