"""A script that overrides everything that a fork can: python forks.py --env-id own/ramp --preset debug"""

import dataclasses
import enum
from pathlib import Path

import numpy as np
import torch

import common
import dreamerv3


class Ramp(common.Env):
    """Adds --stride to a counter at each step, and exposes it as the pixel value and in `extras`."""

    actions = common.Actions(2, discrete=False)
    limit = 7

    def __init__(self, args):
        self.stride, self.image_size = args.stride, args.image_size

    def reset(self):
        self.count = 0

    def step(self, action):
        self.count += self.stride
        return 1.0, False, False

    def frame(self):
        return np.full((self.image_size, self.image_size, 3), self.count, np.uint8)

    def extras(self):
        return {"count": self.count, "halves": np.full((2, 3), self.count / 2)}


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Args(dreamerv3.Args):
    stride: int = 1
    notes: Path | None = None
    widths: tuple[int, ...] = ()
    color: Color = Color.RED
    bonus_scale: float = 0.0

    def make_env(self, seed):
        return Ramp(self)


class GaussianRSSM(common.RSSM):
    """z is a 6-dimensional Gaussian sample."""

    def sample_state(self, h, logits, noise=None):
        noise = torch.rand_like(logits) if noise is None else noise[:, : logits.shape[-1]]
        z = logits + torch.special.ndtri(noise.float().clamp(0.01, 0.99))
        return torch.cat([h, z.to(h.dtype)], -1)


class Agent(dreamerv3.Agent):
    def __init__(self, args: Args, actions, extras):
        super().__init__(args, actions)
        self.extras = extras
        self.register_buffer("updates", torch.zeros(()))

    def make_rssm(self, size):
        return GaussianRSSM(size._replace(latents=6, classes=1), self.actions)

    @common.compiled
    def terms(self, batch, states, posterior):
        squared_error = (posterior - self.rssm.prior(states)).square().sum(-1)
        losses = {
            "image": common.image_loss(self.decoder(states), batch.image / 255),
            "rew": self.reward.loss(self.reward(states), batch.reward),
            "con": common.continue_loss(self.cont(states), batch.is_terminal, self.args.discount),
            "dyn": squared_error,
            "rep": squared_error,
        }
        mismatch = (batch.extras["count"] - batch.image[..., 0, 0, 0]).abs()
        mismatch = mismatch + (2 * batch.extras["halves"][..., 1, 2] - batch.extras["count"]).abs()
        metrics = {"charts/mismatch": mismatch, "charts/stride": batch.extras["count"].diff(dim=1).amax()}
        return losses, metrics | {"histograms/count": batch.extras["count"]}

    def imagined_reward(self, state, action, next_state):
        return super().imagined_reward(state, action, next_state) + self.args.bonus_scale

    def actor_loss(self, state, action, advantage):
        """Backpropagates through the dynamics and the critic, as the first Dreamer did."""
        next_state = self.rssm.imagine(state.flatten(0, 1), self.actor.sample(state.flatten(0, 1)))
        return -self.critic.mean(self.critic(next_state)).view_as(advantage), {}

    def after_update(self, weights):
        super().after_update(weights)
        self.updates += 1


class NewestReplay(common.Replay):
    def choose(self):
        env = torch.arange(self.batch_size, device=self.device) % self.envs
        return (self.span[1] - self.window).expand_as(env), env


def main():
    args = common.parse(Args)
    with common.Run(args, Agent, NewestReplay) as run:
        while not run.finished:
            obs = run.observe()
            run.envs.send(run.act(obs))
            run.replay.add(obs, run.policy.state)
            for _ in range(run.updates_due()):
                run.update()
            run.log.add(run.step, {"charts/own": obs.reward.sum()})
            run.evaluate()
            run.log_and_save()


if __name__ == "__main__":
    main()
