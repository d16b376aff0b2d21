"""Curious Replay (Kauvar, Doyle, Zhou and Haber, 2023): replay what the world model has rarely seen or predicts badly.

A step's priority is the paper's c beta^visits + (|loss| + epsilon)^alpha, with its constants, and a sequence is sampled
in proportion to its last step's priority. It departs in building on the later DreamerV3, whose online queue it drops;
in using a cumulative sum instead of a sum tree; and in keeping the larger loss of a step that is twice in one batch.
"""

import dataclasses

import torch
from torch import Tensor

import common
import dreamerv3
from common import Obs, Terms

LOSS_EPSILON = 0.01
NEW_STEP_PRIORITY = 1e5  # until it is first replayed


@dataclasses.dataclass
class Args(dreamerv3.Args):
    visit_scale: float = 1e4
    """c, the scale of the count-based priority"""
    visit_decay: float = 0.7
    """beta, which multiplies that priority at each visit"""
    loss_exponent: float = 0.7
    """alpha, the exponent of the loss-based priority"""

    def check(self) -> None:
        super().check()
        self.require("visit_scale", at_least=0)
        self.require("visit_decay", "loss_exponent", at_least=0, at_most=1)


class CuriousReplay(common.Replay):
    def __init__(self, args: Args, core: common.RSSM, obs: Obs, state: Tensor, device: str | torch.device) -> None:
        super().__init__(args, core, obs, state, device)
        self.args = args
        self.data["visits"] = torch.zeros(self.capacity, self.envs, device=device)
        self.data["loss"] = torch.zeros(self.capacity, self.envs, device=device)

    def add(self, obs: Obs, state: Tensor) -> None:
        self.data["visits"][self.row_count % self.capacity] = 0  # this row overwrites an old one
        super().add(obs, state)

    def compute_priorities(self) -> Tensor:
        """Return each step's priority, (capacity, envs)."""
        visits = self.data["visits"]
        count_based = self.args.visit_scale * self.args.visit_decay**visits
        loss_based = (self.data["loss"].abs() + LOSS_EPSILON) ** self.args.loss_exponent
        return torch.where(visits == 0, NEW_STEP_PRIORITY, count_based + loss_based)

    def choose(self) -> tuple[Tensor, Tensor]:
        oldest, end = self.span
        rows = oldest + (torch.arange(self.capacity, device=self.device) - oldest) % self.capacity  # at each index
        can_be_last = (rows >= oldest + self.window - 1) & (rows < end)
        cumulative = (self.compute_priorities() * can_be_last[:, None]).flatten().double().cumsum(0)
        thresholds = cumulative[-1] * torch.rand(self.batch_size, dtype=torch.float64, device=self.device)
        last_slots = torch.searchsorted(cumulative, thresholds, right=True)
        return rows[last_slots // self.envs] - (self.window - 1), last_slots % self.envs

    def update_priorities(self, slots: Tensor, losses: Terms) -> None:
        args = self.args
        prediction_loss = args.rec_scale * losses["image"] + losses["rew"] + losses["con"]
        loss = (prediction_loss + args.dyn_scale * losses["dyn"] + args.rep_scale * losses["rep"]).flatten()
        self.data["loss"].view(-1).scatter_reduce_(0, slots.flatten(), loss, "amax", include_self=False)
        self.data["visits"].view(-1).index_add_(0, slots.flatten(), torch.ones_like(loss))


class Agent(dreamerv3.Agent):
    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        self.replay_class = CuriousReplay


if __name__ == "__main__":
    common.train(Args, Agent)
