"""DreamerV3 that observes dm_control's state vector as well as the pixels.

It follows DreamerV3's rule for vectors: symlog before an MLP encoder, and the symlog squared error (Eq. 8) after an MLP
decoder. It departs in concatenating the task's vectors into one, with one loss term where the authors have one each.
"""

import dataclasses

import numpy as np
import torch
from torch import Tensor

import common
import dreamerv3
from common import Batch, Obs, Terms

LAYERS = 3  # of the vector's encoder, and of its decoder


class Proprioception(common.Wrapper):
    def extras(self) -> dict[str, np.ndarray]:
        return super().extras() | {
            "proprio": np.concatenate([np.ravel(vector) for vector in self.observation.values()])
        }


@dataclasses.dataclass
class Args(dreamerv3.Args):
    def check(self) -> None:
        super().check()
        if self.suite != "dm_control":
            common.fail("this script needs a dm_control task")

    def make_env(self, seed: np.random.SeedSequence) -> common.Env:
        return Proprioception(super().make_env(seed))


class Agent(dreamerv3.Agent):
    def __init__(self, args: Args, actions: common.Actions, extras: dict[str, tuple[int, ...]]) -> None:
        super().__init__(args, actions)
        (width,) = extras["proprio"]
        size = self.size
        self.proprio_encoder = common.layers(width, size.units, LAYERS)
        self.proprio_decoder = common.mlp(size.features, size.units, LAYERS, width)
        inputs = size.deter + size.embed + size.units  # the posterior reads the vector's embedding too
        self.rssm.posterior_net = common.mlp(inputs, size.hidden, hidden_layers=1, outputs=size.stoch)
        self.scales["proprio"] = args.rec_scale

    @common.compiled
    def encode_both(self, image: Tensor, proprio: Tensor) -> Tensor:
        return torch.cat([self.encode(image), self.proprio_encoder(common.symlog(proprio))], -1)

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        embed = self.encode_both(obs.image, obs.extras["proprio"])
        state, _ = self.rssm.observe(state, embed, obs.prev_action, obs.is_first)
        return state

    def world_loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        embed = self.encode_both(batch.image, batch.extras["proprio"])
        inputs = embed, batch.prev_action, batch.is_first, common.uniform(batch, common.LATENTS)
        states, posterior = common.scan(self, self.rssm.observe, batch.start, *inputs)
        features = self.rssm.get_features(states)
        losses, metrics = self.terms(batch, features, posterior)
        return states, losses | {"proprio": self.proprio_loss(features, batch.extras["proprio"])}, metrics

    @common.compiled
    def proprio_loss(self, features: Tensor, proprio: Tensor) -> Tensor:
        return (self.proprio_decoder(features) - common.symlog(proprio)).square().sum(-1)


if __name__ == "__main__":
    common.train(Args, Agent)
