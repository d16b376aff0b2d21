"""The data that passes between environments, replay and the agent.

Shapes are written with B sequences of T steps, N rows, state width S and action dimension A. Images are channels-last.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

Terms = dict[str, Tensor]  # named tensors, such as loss terms or metrics

LATENTS = 32  # categorical variables in z
IMAGE_STAGES = 4  # each halves the resolution in the encoder, and doubles it in the decoder


class Size(NamedTuple):
    deter: int  # width of h
    hidden: int  # width of the RSSM's layers
    classes: int  # per latent
    depth: int  # base number of image channels
    units: int  # width of the heads
    latents: int = LATENTS
    image: int = 64  # image height and width, in pixels
    context: int = 0  # width of what a core carries after h and z, which the heads do not read

    @property
    def stoch(self) -> int:
        """The width of z, flattened."""
        return self.latents * self.classes

    @property
    def features(self) -> int:
        """The width of [h, z], which the heads read."""
        return self.deter + self.stoch

    @property
    def state(self) -> int:
        """The width of the recurrent carry."""
        return self.features + self.context

    @property
    def grid(self) -> int:
        """The resolution of the encoder's last stage."""
        return self.image // 2**IMAGE_STAGES

    @property
    def channels(self) -> tuple[int, ...]:
        """The output channels of each encoder stage."""
        return 2 * self.depth, 3 * self.depth, 4 * self.depth, 4 * self.depth

    @property
    def embed(self) -> int:
        return self.grid * self.grid * self.channels[-1]


SIZES = {
    "1m": Size(512, 64, 4, 4, 64),
    "12m": Size(2048, 256, 16, 16, 256),
    "25m": Size(3072, 384, 24, 24, 384),
    "50m": Size(4096, 512, 32, 32, 512),
    "100m": Size(6144, 768, 48, 48, 768),
    "200m": Size(8192, 1024, 64, 64, 1024),
}


class Actions(NamedTuple):
    """The action space."""

    width: int  # action_dim; for discrete actions, which are one-hot, their number
    discrete: bool


@dataclasses.dataclass
class Obs:
    """An observation: one step of each of N environments."""

    image: Tensor  # (N, image_size, image_size, 3), uint8
    reward: Tensor  # (N,), of the transition into this step
    prev_action: Tensor  # (N, A), the action that led here, unclipped
    is_first: Tensor
    is_last: Tensor
    is_terminal: Tensor  # last, and not by a time limit
    extras: Terms = dataclasses.field(default_factory=dict, kw_only=True)  # the values of Env.extras, by name

    EXTRA = "extras/"  # prefix of their names in fields()

    def fields(self) -> Terms:
        """Return every tensor, in one flat dictionary."""
        standard = {name: value for name, value in vars(self).items() if name != "extras"}
        return standard | {self.EXTRA + name: value for name, value in self.extras.items()}

    @classmethod
    def from_fields(cls, fields: Terms) -> Self:
        standard = {name: value for name, value in fields.items() if not name.startswith(cls.EXTRA)}
        extras = {name.removeprefix(cls.EXTRA): value for name, value in fields.items() if name not in standard}
        return cls(**standard, extras=extras)

    @classmethod
    def stack(cls, steps: Sequence[Self], dim: int = 0) -> Self:
        rows = [step.fields() for step in steps]
        return cls.from_fields({name: torch.stack([row[name] for row in rows], dim) for name in rows[0]})

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with function applied to every tensor."""
        return self.from_fields({name: function(value) for name, value in self.fields().items()})


@dataclasses.dataclass
class Batch(Obs):
    """The fields of Obs as (B, T, ...), and the state before each sequence."""

    start: Tensor  # (B, S)


def reset(x: Tensor, is_first: Tensor) -> Tensor:
    """Return x (N, width) with zeros in the rows where is_first (N,) is true."""
    return torch.where(is_first[:, None], 0, x)


def uniform(batch: Batch, width: int) -> Tensor:
    """Sample uniform noise (B, T, width) for each step of batch."""
    return torch.rand(*batch.reward.shape, width, device=batch.reward.device)
