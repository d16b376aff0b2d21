"""DreamerV3 with attention in place of the GRU: h_t attends to the last --context-length steps.

It follows TransDreamer (Chen et al., 2022) and STORM (Zhang et al., 2023) in making one token of each (z, a) pair. It
departs in having one layer and a learned bias for each distance, and in keeping DreamerV3's posterior, which reads h_t,
so that training is recurrent too. As in STORM, a replayed sequence starts with no context.

The state is [h, z, cache]. The heads read [h, z], and replay stores only that.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import dreamerv3
from common import Terms

HEADS = 4


@dataclasses.dataclass
class Args(dreamerv3.Args):
    context_length: int = 64
    """steps that the core attends to, W"""

    def check(self) -> None:
        super().check()
        self.require("context_length", at_least=1, at_most=1024)

    def preset_defaults(self) -> dict[str, object]:
        defaults = super().preset_defaults()
        return defaults | {"context_length": defaults.get("batch_length", Args.context_length)}


class TransformerCore(common.RSSM):
    def __init__(self, size: common.Size, actions: common.Actions, context_length: int) -> None:
        width = size.hidden
        entry_width = 2 * width + 1  # a cache entry: a key, a value, and 1 to mark it as filled
        super().__init__(size._replace(context=context_length * entry_width), actions)
        del self.from_h, self.from_z, self.from_action, self.mix, self.mix_norm, self.gates  # the GRU
        self.context_length = context_length
        self.token = common.layers(size.stoch + actions.width, width)
        self.qkv = common.Linear(width, 3 * width)
        self.distance_bias = nn.Parameter(torch.zeros(HEADS, context_length))
        self.feedforward = common.layers(2 * width, size.deter)

    def attend(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return h_t (N, deter) and the flat cache, from state s_t-1 (N, S) and action a_t-1 (N, A)."""
        _, z, cache = state.tensor_split([self.size.deter, self.size.features], -1)
        token = self.token(torch.cat([z, action.clamp(-1, 1).to(z.dtype)], -1))
        query, key, value = self.qkv(token).chunk(3, -1)
        entry = torch.cat([key, value, torch.ones_like(key[:, :1])], -1).to(cache.dtype)
        cache = cache.unflatten(1, (self.context_length, -1))
        cache = torch.cat([entry[:, None], cache[:, :-1]], 1)  # (N, W, entry_width), newest first

        keys, values = cache[..., :-1].unflatten(-1, (2, HEADS, -1)).unbind(2)  # each (N, W, HEADS, head_width)
        query = query.unflatten(-1, (HEADS, -1))[:, None]
        scores = (query * keys).sum(-1) / keys.shape[-1] ** 0.5 + self.distance_bias.T  # (N, W, HEADS)
        weights = scores.masked_fill(cache[..., -1:] == 0, -torch.inf).softmax(1)
        attended = (weights[..., None] * values).sum(1).flatten(1)
        return self.feedforward(torch.cat([token, attended], -1)).to(state.dtype), cache.flatten(1)

    @common.compiled
    def observe(
        self, state: Tensor, embed: Tensor, action: Tensor, is_first: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        h, cache = self.attend(common.reset(state, is_first), common.reset(action, is_first))
        logits = self.posterior_net(torch.cat([h, embed.to(h.dtype)], -1))
        return torch.cat([self.sample_state(h, logits, noise), cache], -1), logits

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        h, cache = self.attend(state, action)
        return torch.cat([self.sample_state(h, self.prior_net(h)), cache], -1)

    def pack_state(self, state: Tensor) -> Terms:
        return {"features": self.get_features(state).half()}

    def unpack_state(self, fields: Terms) -> Tensor:
        return F.pad(fields["features"], (0, self.size.context))  # an empty cache


class Agent(dreamerv3.Agent):
    args: Args

    def make_rssm(self, size: common.Size) -> TransformerCore:
        return TransformerCore(size, self.actions, self.args.context_length)


if __name__ == "__main__":
    common.train(Args, Agent)
