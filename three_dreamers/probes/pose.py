"""Measures what runs encode of the body: ridge regression to the simulator's coordinates, as held-out R²."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from sklearn.linear_model import Ridge
from torch import Tensor

import common
from three_dreamers.commands import read_options
from three_dreamers.hardware import select_device
from three_dreamers.probes import episodes
from three_dreamers.rng import RngState, RngStream, derive_seed

GROUPS = ("trunk", "joints", "velocities")
ACTION_HISTORY_LENGTH = 10  # of the baseline
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # per sample, on standardized inputs; selected per group
MIN_VARIANCE = 1e-8  # a coordinate with less is not scored
FREE, BALL, SLIDE, HINGE = range(4)  # MuJoCo's joint types
LIMITS = {"episodes": (4, 256)}


@dataclasses.dataclass
class Options:
    run_dirs: tyro.conf.Positional[list[Path]]
    """runs of any script, on dm_control tasks; those of one task are probed on the same random rollouts"""
    episodes: int = 32
    """half of them fit the probe, a quarter select its penalty, and a quarter test it"""
    backgrounds: str | None = None
    """replaces each run's backgrounds, to hold those out too: none, davis, synthetic or a directory"""
    own_actions: bool = False
    """act with each run's actor, instead of temporally correlated random actions"""
    device: str = "auto"
    """cpu, cuda or cuda:<index>"""


class Coordinates(common.Wrapper):
    """Adds each group's coordinates, as (count, 2): (cos, sin) for an unlimited angle, and otherwise (value, 0).

    The trunk is the first body. Its horizontal position is omitted if the camera tracks it.
    """

    def extras(self) -> dict[str, np.ndarray]:
        model = self.physics.model
        tracked = model.cam_mode[self.camera] != 0
        groups: dict[str, list[tuple[float, float]]] = {name: [] for name in GROUPS}
        for joint, position in enumerate(np.split(self.physics.data.qpos, model.jnt_qposadr[1:])):
            joint_type = model.jnt_type[joint]
            is_trunk = model.jnt_bodyid[joint] == 1
            if is_trunk and tracked and joint_type == FREE:
                position = position[2:]
            if is_trunk and tracked and joint_type == SLIDE and model.jnt_axis[joint][2] == 0:
                continue
            wraps = joint_type == HINGE and not model.jnt_limited[joint]
            pairs = [(math.cos(x), math.sin(x)) if wraps else (x, 0.0) for x in position]
            groups["trunk" if is_trunk else "joints"] += pairs
        groups["velocities"] = [(x, 0.0) for x in self.physics.data.qvel]
        return super().extras() | {name: np.reshape(pairs, (-1, 2)) for name, pairs in groups.items()}


def evaluate_ridge(inputs: Tensor, targets: list[Tensor]) -> list[float]:
    """Return the test R² from `inputs` (episodes, steps, D) to each of `targets` (episodes, steps, coordinates, 2)."""

    def split_episodes(x: Tensor) -> list[Tensor]:
        """Return the training, validation and test samples."""
        return [split.flatten(0, 1).double() for split in x.tensor_split([len(x) // 2, len(x) * 3 // 4])]

    splits = split_episodes(inputs)
    x = [(split - splits[0].mean(0)) / splits[0].std(0).clamp(min=1e-3) for split in splits]
    y = split_episodes(torch.cat(targets, 2))

    def compute_r_squared(model: Ridge, split: int) -> list[float]:
        """Return each target's mean over its non-constant coordinates, or NaN if it has none."""
        prediction = torch.from_numpy(model.predict(x[split])).view_as(y[split])
        variance = y[split].var(0, correction=0).sum(-1)
        scores = 1 - (prediction - y[split]).square().mean(0).sum(-1) / variance
        scores[variance <= MIN_VARIANCE] = math.nan
        return [float(group.nanmean()) for group in scores.split([target.shape[2] for target in targets])]

    models = [Ridge(alpha=penalty * len(x[0])).fit(x[0], y[0].flatten(1)) for penalty in PENALTIES]
    best = np.argmax([compute_r_squared(model, 1) for model in models], axis=0)
    return [compute_r_squared(models[index], 2)[group] for group, index in enumerate(best)]


def stack_recent_actions(actions: Tensor) -> Tensor:
    """Map `actions` (episodes, steps, A) to (episodes, steps, A * ACTION_HISTORY_LENGTH)."""
    padded = F.pad(actions.clamp(-1, 1), (0, 0, ACTION_HISTORY_LENGTH - 1, 0))
    return padded.unfold(1, ACTION_HISTORY_LENGTH, 1).flatten(2)


def probe_agent(agent: common.Agent, args: common.Args, count: int, own_actions: bool) -> dict[str, list[float]]:
    """Return each group's R² over `count` episodes: from the actions alone, from the embedding and from the state."""
    policy = common.Policy(agent, count, capture=False)
    agent_rng = RngState(derive_seed(args.seed, RngStream.EVALUATION_ACTIONS), agent.device)
    envs = common.Envs(args, count, wrap=Coordinates)
    random_policy = episodes.SmoothRandomPolicy(count, envs.actions)
    recorded: dict[str, list[Tensor]] = {name: [] for name in ("actions", "embedding", "state", *GROUPS)}

    def select_action(obs: common.Obs) -> Tensor:
        with agent_rng:
            action = policy(obs)
        return action if own_actions else random_policy(obs)

    encoder = agent.get_submodule("encoder")
    with encoder.register_forward_hook(lambda module, inputs, output: recorded["embedding"].append(output.cpu())):
        for obs in episodes.roll_out(envs, select_action, episodes.get_episode_length(args)):
            features = agent.rssm.get_features(policy.state)
            for name, value in {"actions": obs.prev_action, "state": features, **obs.extras}.items():
                recorded.get(name, []).append(value.to("cpu", copy=True))
    actions, embedding, state, *targets = (torch.stack(steps, 1) for steps in recorded.values())
    inputs = {"the last ten actions": stack_recent_actions(actions), "embedding": embedding, "state": state}
    return {name: evaluate_ridge(x, targets) for name, x in inputs.items()}


def main() -> None:
    options = read_options(Options, __doc__, LIMITS)
    runs = {run_dir: episodes.load_run(run_dir) for run_dir in options.run_dirs}
    if not runs or any(args.suite != "dm_control" or not hasattr(agent, "encoder") for agent, args in runs.values()):
        common.fail("expected runs on dm_control tasks, of agents that have an encoder")
    for run_dir, (agent, args) in runs.items():
        step_count = options.episodes * episodes.get_episode_length(args)
        episodes.check_rollout_memory(args, step_count, f"--episodes {options.episodes}")
        args = episodes.replace_backgrounds(args, options.backgrounds)
        runs[run_dir] = agent, dataclasses.replace(args, seed=0, workers=None)
    device = select_device(options.device)
    for run_dir, (agent, args) in runs.items():
        torch.manual_seed(0)
        print(f"{run_dir}\n  {'R² from':<22}", *(f"{name:>10}" for name in GROUPS))
        for name, scores in probe_agent(agent.to(device), args, options.episodes, options.own_actions).items():
            print(f"  {name:<22}", *(f"{score:10.2f}" for score in scores), flush=True)
