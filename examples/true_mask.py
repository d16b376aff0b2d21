"""TaskSense with the mask taken from MuJoCo's segmentation: an oracle for any attention on the same lattice.

It follows TaskSense in all that comes after the mask. It departs in having no attention or noise: a cell's mask is 1
if any of its pixels shows a moving body. So a goal that is fixed to the world, as the reacher's is, is masked out.
"""

import dataclasses

import numpy as np
from torch import Tensor

import common
import tasksense
from common import Batch, Obs, Terms


class TrueMask(common.Wrapper):
    def __init__(self, env: common.Env, lattice: int) -> None:
        super().__init__(env)
        self.lattice = lattice

    def extras(self) -> dict[str, np.ndarray]:
        on_agent = self.bodies() > 0  # (image_size, image_size)
        cell_size = len(on_agent) // self.lattice
        mask = on_agent.reshape(self.lattice, cell_size, self.lattice, cell_size).any((1, 3))
        return super().extras() | {"mask": mask.ravel()}


@dataclasses.dataclass
class Args(tasksense.Args):
    def check(self) -> None:
        super().check()
        if self.suite != "dm_control":
            common.fail("this script needs a dm_control task")

    def make_env(self, seed: np.random.SeedSequence) -> common.Env:
        return TrueMask(super().make_env(seed), self.lattice)


class Agent(tasksense.Agent):
    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        del self.attention
        del self.rates["attention"]

    @common.compiled
    def encode(self, image: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(self.attend(image, mask))

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        embed = self.encode(obs.image, obs.extras["mask"].float())
        state, _ = self.rssm.observe(state, embed, obs.prev_action, obs.is_first)
        return state

    def world_loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        mask = batch.extras["mask"].float()  # (B, T, cells)
        embed = self.encode(batch.image, mask)  # the mask needs no state, so all frames are encoded at once
        inputs = embed, batch.prev_action, batch.is_first, common.uniform(batch, common.LATENTS)
        states, posterior = common.scan(self, self.rssm.observe, batch.start, *inputs)
        losses, metrics = self.terms(batch, self.rssm.get_features(states), posterior, embed, theta=mask, mask=mask)
        return states, losses, metrics

    def attention_map(self, episode: Obs, states: Tensor) -> Tensor:
        return episode.extras["mask"].float()


if __name__ == "__main__":
    common.train(Args, Agent)
