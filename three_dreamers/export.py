"""Exporting a trained policy with torch.export, for a process that has only torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from three_dreamers.data import Obs, Terms, reset
from three_dreamers.training.checkpoint import MakeAgent, load, load_checkpoint
from three_dreamers.training.checks import check_deterministic_evaluation

if TYPE_CHECKING:
    from common import Agent


class StatefulPolicy(nn.Module):
    """Equals Policy, with each environment's state, memory and previous action in buffers."""

    state: Tensor
    memory: Tensor
    prev_action: Tensor

    def __init__(self, agent: Agent, env_count: int) -> None:
        super().__init__()
        self.agent = agent
        self.register_buffer("state", torch.zeros(env_count, agent.size.state))
        self.register_buffer("memory", torch.zeros(env_count, agent.memory_size))
        self.register_buffer("prev_action", torch.zeros(env_count, agent.actions.width))

    def forward(self, image: Tensor, reward: Tensor, is_first: Tensor, **extras: Tensor) -> Tensor:
        not_last = torch.zeros_like(is_first)  # no action is needed at an episode's last step
        obs = Obs(image, reward, reset(self.prev_action, is_first), is_first, not_last, not_last, extras=extras)
        state = self.agent.observe(self.state, obs)
        action, memory = self.agent.select_action(state, reset(self.memory, is_first), evaluating=True)
        self.state.copy_(state)
        self.memory.copy_(memory)
        self.prev_action.copy_(action)
        return action.clamp(-1, 1)


def export_policy(
    run_dir: str | Path, make_agent: MakeAgent, path: str | Path, env_count: int = 1, deterministic: bool = False
) -> None:
    """Write run_dir's policy for env_count environments to path, a .pt2 file. deterministic takes the actor's mode."""
    agent, args = load(run_dir, make_agent)
    args.eval_deterministic = deterministic
    check_deterministic_evaluation(agent)
    image_size = args.image_size if args.uses_pixels else 0
    image = torch.zeros(env_count, image_size, image_size, 3, dtype=torch.uint8)
    shapes = load_checkpoint(Path(run_dir).expanduser()).get("extras", {})
    extras: Terms = {name: torch.zeros(env_count, *shape) for name, shape in shapes.items()}
    inputs = image, torch.zeros(env_count), torch.ones(env_count, dtype=torch.bool)
    program = torch.export.export(StatefulPolicy(agent.requires_grad_(False), env_count), inputs, extras)
    torch.export.save(program, Path(path).expanduser())
