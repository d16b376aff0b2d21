"""A control: DreamerV3 with blank frames. It follows no paper.

Its state depends on its own actions only, so a return that this agent matches is no evidence of using the images.
"""

import dataclasses

import numpy as np

import common
import dreamerv3
from dreamerv3 import Agent


class BlankFrames(common.Wrapper):
    def __init__(self, env: common.Env, image_size: int) -> None:
        super().__init__(env)
        self.blank = np.zeros((image_size, image_size, 3), np.uint8)

    def frame(self) -> np.ndarray:
        return self.blank


@dataclasses.dataclass
class Args(dreamerv3.Args):
    def make_env(self, seed: np.random.SeedSequence) -> common.Env:
        return BlankFrames(super().make_env(seed), self.image_size)


if __name__ == "__main__":
    common.train(Args, Agent)
