"""Plan2Explore (Sekar et al., 2020): seek the states at which an ensemble of one-step predictors disagrees.

It follows the paper in rewarding the variance of the ensemble's predictions, averaged over dimensions. It departs in
building on DreamerV3; in predicting the next z, as the authors' later DreamerV2 code does, and not the next embedding;
in giving every member the same batch; and in having one actor, so the task's reward can only be mixed in.
"""

import dataclasses

import torch
from torch import Tensor, nn

import common
import dreamerv3
from common import Batch, Terms


@dataclasses.dataclass
class Args(dreamerv3.Args):
    members: int = 5
    """predictors in the ensemble"""
    disagreement_scale: float = 1000.0
    """scale of their variance in the reward; returns with a range below 1 are not normalized"""
    task_scale: float = 0.0
    """scale of the task's reward; at 0 the agent only explores"""

    def check(self) -> None:
        super().check()
        self.require("members", at_least=2)


class Agent(dreamerv3.Agent):
    args: Args

    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        inputs = self.size.features + actions.width
        self.ensemble = nn.ModuleList(
            common.mlp(inputs, self.size.units, hidden_layers=2, outputs=self.size.stoch) for _ in range(args.members)
        )
        self.scales["ensemble"] = 1.0
        self.scales["repval"] = 0.0  # it would teach the critic the task's reward, which replay holds

    def predict(self, features: Tensor, action: Tensor) -> Tensor:
        """Return each member's prediction (members, ..., stoch) of the next z, from features and action."""
        x = torch.cat([features, action.clamp(-1, 1).to(features.dtype)], -1)
        return torch.stack([member(x) for member in self.ensemble])

    def terms(self, batch: Batch, features: Tensor, posterior: Tensor) -> tuple[Terms, Terms]:
        losses, metrics = super().terms(batch, features, posterior)
        ensemble, disagreement = self.ensemble_terms(batch, features.detach())  # no gradient to the world model
        metrics |= {"charts/disagreement": disagreement, "histograms/disagreement": disagreement}
        return losses | {"ensemble": ensemble}, metrics

    @common.compiled
    def ensemble_terms(self, batch: Batch, features: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.predict(features[:, :-1], batch.prev_action[:, 1:])
        error = (predictions - features[:, 1:, self.size.deter :]).square().sum(-1)  # (members, B, T - 1)
        return error * ~batch.is_first[:, 1:], predictions.detach().var(0).mean(-1)

    def imagined_reward(self, features: Tensor, action: Tensor, next_features: Tensor) -> Tensor:
        disagreement = self.predict(features, action).var(0).mean(-1)
        task = super().imagined_reward(features, action, next_features)
        return self.args.disagreement_scale * disagreement + self.args.task_scale * task


if __name__ == "__main__":
    common.train(Args, Agent)
