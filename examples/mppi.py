"""MPPI: DreamerV3 that acts by planning in its world model, with model predictive path integral control.

The planner follows TD-MPC2 (Hansen, Su and Wang, 2024): it refits a Gaussian over action sequences to its best samples,
bootstraps their returns with the critic, and warm-starts from the previous step's plan. It departs in sampling no
sequence from the actor, in executing the Gaussian's mean instead of one elite sample, and in planning with DreamerV3's
stochastic model, one rollout for each sample. The actor is still trained, since the critic evaluates it.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import dreamerv3

MIN_STD = 0.05
MAX_STD = 2.0


@dataclasses.dataclass
class Args(dreamerv3.Args):
    plan_horizon: int = 3
    """steps in a plan, P"""
    plan_samples: int = 512
    """action sequences sampled in each iteration, K"""
    plan_elites: int = 64
    """the number of best sequences to which the Gaussian is refitted"""
    plan_temperature: float = 0.5
    """multiplies the returns before the softmax that weights the elites"""
    plan_iterations: int = 6
    """iterations per step while collecting data"""
    eval_plan_iterations: int = common.operational_flag(6)
    """iterations per step in evaluation"""

    def check(self) -> None:
        super().check()
        self.require("plan_horizon", "plan_iterations", "eval_plan_iterations", at_least=1, at_most=1000)
        self.require("plan_samples", at_least=1, at_most=100_000)
        self.require("plan_elites", at_least=1, at_most=self.plan_samples)
        self.require("plan_temperature", at_least=0)

    def preset_defaults(self) -> dict[str, object]:
        small_planner = dict(plan_samples=32, plan_elites=8, plan_iterations=2, eval_plan_iterations=2)
        return super().preset_defaults() | ({} if self.preset == "paper" else small_planner)


class Agent(dreamerv3.Agent):
    args: Args

    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        if actions.discrete:
            common.fail(f"this planner needs continuous actions, and --env-id {args.env_id} has discrete ones")
        self.memory_size = args.plan_horizon * actions.width  # the previous plan

    def select_action(self, state: Tensor, memory: Tensor, evaluating: bool) -> tuple[Tensor, Tensor]:
        args = self.args
        previous_plan = memory.unflatten(1, (args.plan_horizon, -1))
        mean = F.pad(previous_plan[:, 1:], (0, 0, 0, 1))  # (N, P, A): shifted by the step that was executed
        std = torch.full_like(mean, MAX_STD)
        for _ in range(args.eval_plan_iterations if evaluating else args.plan_iterations):
            plans = common.sample_normal(mean.expand(args.plan_samples, -1, -1, -1), std).clamp(-1, 1)  # (K, N, P, A)
            elite_returns, elite_indices = self.estimate_returns(state, plans).topk(args.plan_elites, dim=0)
            elites = plans.take_along_dim(elite_indices[..., None, None], 0)
            weights = (args.plan_temperature * elite_returns).softmax(0)[..., None, None]
            mean = (weights * elites).sum(0)
            std = (weights * (elites - mean).square()).sum(0).sqrt().clamp(MIN_STD, MAX_STD)
        action = mean[:, 0] if evaluating else common.sample_normal(mean[:, 0], std[:, 0])  # with exploration noise
        return action, mean.flatten(1)

    def estimate_returns(self, state: Tensor, plans: Tensor) -> Tensor:
        """Return the predicted return (K, N) of each of plans (K, N, P, A), from state (N, S)."""
        state = state.repeat(len(plans), 1)
        returns = torch.zeros(len(state), device=state.device)
        discount = torch.ones_like(returns)
        for action in plans.flatten(0, 1).unbind(1):
            state = self.rssm.imagine(state, action)
            features = self.rssm.get_features(state)
            returns = returns + discount * self.reward.mean(self.reward(features))
            discount = discount * self.cont(features).squeeze(-1).sigmoid()  # the continue head includes gamma
        returns = returns + discount * self.critic.mean(self.critic(features))
        return returns.view(len(plans), -1)


if __name__ == "__main__":
    common.train(Args, Agent)
