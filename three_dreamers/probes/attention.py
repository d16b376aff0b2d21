"""Measures whether a TaskSense run attends to the agent's body, on new episodes, against MuJoCo's segmentation."""

import dataclasses
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from sklearn.metrics import roc_auc_score
from torch import Tensor

import common
import tasksense
from three_dreamers.commands import read_options
from three_dreamers.probes import episodes

TRUNK_BODIES = ("torso", "cart")  # all other bodies are limbs
SEQUENCE_COUNT = 64  # for --gradients
SEQUENCE_LENGTH = 16
BATCH_SIZE = 8
LIMITS = {"episodes": (1, 256)}


@dataclasses.dataclass
class Options:
    run_dir: tyro.conf.Positional[Path]
    """a run of tasksense.py or of a fork, on a dm_control task"""
    episodes: int = 4
    """collected with the run's own settings"""
    backgrounds: str | None = None
    """replaces the run's backgrounds: none, davis, synthetic or a directory"""
    gradients: bool = False
    """also print each loss's negative gradient at the attention logits; a positive value raises theta"""


class Segmentation(common.Wrapper):
    """Adds the masks of the trunk and of the limbs, as (2, image_size, image_size)."""

    def extras(self) -> dict[str, np.ndarray]:
        model = self.physics.model
        bodies = self.bodies()
        trunk = np.isin(bodies, [body for body in range(model.nbody) if model.id2name(body, "body") in TRUNK_BODIES])
        return super().extras() | {"masks": np.stack([trunk, (bodies > 0) & ~trunk])}


def print_attention_scores(theta: Tensor, trunk: Tensor, limbs: Tensor) -> None:
    """Compare `theta` with the boolean masks `trunk` and `limbs`. All are (steps, cells)."""
    body = trunk | limbs
    regions = {"agent": body, "trunk": trunk, "limbs": limbs}
    means = [f"{name} {theta[cells].mean():.3f}" for name, cells in (regions | {"the rest": ~body}).items()]
    print("mean attention on", ", ".join(means))
    for name, cells in regions.items():
        scored = cells | ~body
        frequency = cells.float().mean(0).expand_as(theta)
        auroc = roc_auc_score(cells[scored], theta[scored])
        constant_auroc = roc_auc_score(cells[scored], frequency[scored])
        print(f"AUROC, {name} against the rest: {auroc:.3f}; the best constant mask: {constant_auroc:.3f}")
    movements = [(x - x.mean(0)).flatten() for x in (theta, body.float())]
    print(f"correlation of the map's movement with the agent's: {torch.corrcoef(torch.stack(movements))[0, 1]:.3f}")


def print_inverse_loss(agent: tasksense.Agent, obs: common.Obs, theta: Tensor) -> None:
    chunks = zip(obs.image.split(256), theta.split(256), strict=True)
    embed = torch.cat([agent.encoder(agent.attend(image, mask)) for image, mask in chunks])
    paired = ~obs.is_first[1:]
    action = obs.prev_action[1:][paired].clamp(-1, 1)
    prediction = agent.inverse(embed.diff(dim=0))[paired]
    loss, baseline_loss = ((x - action).square().sum(-1).mean() for x in (prediction, action.mean(0)))
    print(f"inverse loss {loss:.3f}; always predicting the mean action: {baseline_loss:.3f}")


def compute_logit_gradients(agent: tasksense.Agent, batch: common.Batch) -> common.Terms:
    """Return each scaled loss's negative gradient at the attention logits, per frame of `batch`, as (B, T, cells)."""
    logits: list[Tensor] = []
    with agent.attention.register_forward_hook(lambda module, inputs, output: logits.append(output.requires_grad_())):
        _, losses, _ = agent.world_loss(batch)
    gradients = {}
    for name, loss in losses.items():
        scale = agent.scales[name]
        if callable(scale):  # a schedule
            scale = scale(int(agent.update_count))
        total = -scale * loss.mean() * batch.reward.numel()
        gradients[name] = torch.stack(torch.autograd.grad(total, logits, retain_graph=True, materialize_grads=True), 1)
    return gradients


def print_logit_gradients(agent: tasksense.Agent, obs: common.Obs, states: Tensor, body: Tensor) -> None:
    length = min(SEQUENCE_LENGTH, len(states))
    sequences = torch.randint(len(states) - length + 1, (SEQUENCE_COUNT, 1)) + torch.arange(length)
    batches = []
    for indices in sequences.split(BATCH_SIZE):
        fields = {name: field[indices] for name, field in obs.fields().items()} | {"start": states[indices[:, 0] - 1]}
        batches.append(compute_logit_gradients(agent, common.Batch.from_fields(fields)))
    on_agent = body[sequences]
    for name in batches[0]:
        gradient = torch.cat([batch[name] for batch in batches])
        means = f"on the agent {gradient[on_agent].mean():+.1e}, on the rest {gradient[~on_agent].mean():+.1e}"
        print(f"negative gradient of the {name} loss: {means}, root mean square {gradient.square().mean().sqrt():.1e}")


def main() -> None:
    options = read_options(Options, __doc__, LIMITS)
    loaded, args = episodes.load_run(options.run_dir)
    if not hasattr(loaded, "attention") or args.suite != "dm_control":
        common.fail(f"{options.run_dir} must be a TaskSense run on a dm_control task")
    agent = cast(tasksense.Agent, loaded)
    args = episodes.replace_backgrounds(args, options.backgrounds)
    length = 1 + episodes.get_episode_length(args)
    episodes.check_rollout_memory(args, options.episodes * length, f"--episodes {options.episodes}")
    torch.manual_seed(args.seed)
    obs, states = episodes.collect_states(agent, args, options.episodes, length, wrap=Segmentation)
    obs = obs.map(lambda field: field.flatten(0, 1))  # concatenate the episodes
    states = states.flatten(0, 1)

    theta = agent.logits(states.roll(1, 0), obs.is_first).sigmoid()
    cells = F.max_pool2d(obs.extras["masks"].float(), args.image_size // agent.args.lattice)
    trunk, limbs = cells.flatten(2).bool().unbind(1)
    print_attention_scores(theta, trunk, limbs)
    if agent.args.inverse_dynamics:
        print_inverse_loss(agent, obs, theta)
    if options.gradients:
        print_logit_gradients(agent, obs, states, trunk | limbs)
