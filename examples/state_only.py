"""DreamerV3 on dm_control's state vector, with no renderer and no images in replay.

It follows DreamerV3's rule for vectors: symlog before an MLP encoder, and the symlog squared error (Eq. 8) after an MLP
decoder. It departs in concatenating the task's vectors into one, with one loss term where the authors have one each.
"""

import dataclasses

import numpy as np
from torch import Tensor

import common
from common import Batch, Obs, Terms

LAYERS = 3  # of the encoder, and of the decoder


class StateVector(common.Wrapper):
    def extras(self) -> dict[str, np.ndarray]:
        return {"vector": np.concatenate([np.ravel(value) for value in self.observation.values()])}


@dataclasses.dataclass
class Args(common.Args):
    uses_pixels = False

    def check(self) -> None:
        super().check()
        if self.suite != "dm_control":
            common.fail(f"this script needs a dm_control task, not --env-id {self.env_id}")

    def make_env(self, seed: np.random.SeedSequence) -> common.Env:
        return StateVector(super().make_env(seed))


class Agent(common.Agent):
    def __init__(self, args: Args, actions: common.Actions, extras: dict[str, tuple[int, ...]]) -> None:
        super().__init__(args, actions)
        (width,) = extras["vector"]
        size = self.size
        self.encoder = common.layers(width, size.units, LAYERS)
        self.decoder = common.mlp(size.features, size.units, LAYERS, width)
        self.rssm.posterior_net = common.mlp(size.deter + size.units, size.hidden, hidden_layers=1, outputs=size.stoch)
        self.scales["vector"] = 1.0

    @common.compiled
    def encode(self, vector: Tensor) -> Tensor:
        return self.encoder(common.symlog(vector))

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        state, _ = self.rssm.observe(state, self.encode(obs.extras["vector"]), obs.prev_action, obs.is_first)
        return state

    def world_loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        embed = self.encode(batch.extras["vector"])
        inputs = embed, batch.prev_action, batch.is_first, common.uniform(batch, common.LATENTS)
        states, posterior = common.scan(self, self.rssm.observe, batch.start, *inputs)
        losses, metrics = self.terms(batch, self.rssm.get_features(states), posterior)
        return states, losses, metrics

    @common.compiled
    def terms(self, batch: Batch, features: Tensor, posterior: Tensor) -> tuple[Terms, Terms]:
        dyn, rep, entropies = common.kl_losses(posterior, self.rssm.prior(features), self.args.free_nats)
        losses = {
            "vector": (self.decoder(features) - common.symlog(batch.extras["vector"])).square().sum(-1),  # Eq. 8
            "rew": self.reward.loss(self.reward(features), batch.reward),
            "con": common.continue_loss(self.cont(features), batch.is_terminal, self.args.discount),
            "dyn": dyn,
            "rep": rep,
        }
        return losses, entropies


if __name__ == "__main__":
    common.train(Args, Agent)
