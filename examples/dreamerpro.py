"""DreamerPro (Deng, Jang and Ahn, 2022): no decoder; two shifted views of a sequence must agree on prototypes.

The losses and their constants follow the authors' fdeng18/dreamer-pro. As in the NE-Dreamer write-up, all else is
DreamerV3's, where the paper built on DreamerV2. Further departures: the actor-critic learns from the first view only,
so that it gets as many states as in the other scripts; and the reward loss has scale 1, where the authors' runs with
backgrounds raise it.
"""

import copy
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Batch, Obs, Terms

SINKHORN_EPSILON = 0.05
SINKHORN_ITERATIONS = 3
SKIPPED_STEPS = 1  # at a sequence's start, excluded from the prototype losses


@dataclasses.dataclass
class Args(common.Args):
    total_timesteps: int = 1_000_000
    """environment steps to train for (agent steps times the action repeat)"""
    prototypes: int = 2500
    """number of prototypes, K"""
    prototype_width: int = 32
    """dimension of a prototype"""
    temperature: float = 0.1
    """temperature of the softmax over prototypes"""
    target_rate: float = 0.05
    """EMA rate of the target encoder, per update"""
    frozen_updates: int = 10_000
    """the prototypes are frozen for this many updates"""
    max_shift: float = 3.0
    """maximum shift of a view, in pixels"""

    def check(self) -> None:
        super().check()
        self.require("prototypes", "prototype_width", "temperature", above=0)
        self.require("frozen_updates", "max_shift", at_least=0)
        self.require("target_rate", at_least=0, at_most=1)


def shift(frames: Tensor, offset: Tensor) -> Tensor:
    """Translate each sequence of frames (B, T, height, width, 3) by its offset (B, 2) in pixels, with edge padding."""
    image_size = frames.shape[2]
    pixels = torch.arange(image_size, device=frames.device)
    for axis, distance in ((2, offset[:, 0]), (3, offset[:, 1])):  # bilinear, one axis at a time
        whole_pixels = distance.floor()
        shape = [len(frames), 1, 1, 1, 1]
        fraction = (distance - whole_pixels).view(shape)
        shape[axis] = image_size
        index = (pixels + whole_pixels.long()[:, None]).view(shape)
        first, second = (frames.take_along_dim(x.clamp(0, image_size - 1), axis) for x in (index, index + 1))
        frames = first.lerp(second, fraction)
    return frames


def sinkhorn(scores: Tensor) -> Tensor:
    """Sinkhorn-Knopp: convert scores (N, K) to soft assignments that use every prototype about equally."""
    log_q = scores / SINKHORN_EPSILON
    for _ in range(SINKHORN_ITERATIONS):
        log_q = log_q.log_softmax(0)  # each prototype gets the same mass,
        log_q = log_q.log_softmax(1)  # and each step's assignments sum to 1
    return log_q.exp()


class Agent(common.Agent):
    args: Args

    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        self.encoder = common.Encoder(self.size)
        self.frame_projector = common.Linear(self.size.embed, args.prototype_width)
        self.state_projector = common.Linear(self.size.features, args.prototype_width)
        self.prototypes = nn.Parameter(torch.randn(args.prototypes, args.prototype_width))
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.target_projector = copy.deepcopy(self.frame_projector).requires_grad_(False)
        self.scales |= {"swav": 1.0, "temporal": 1.0, "norm": 1.0}

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        state, _ = self.rssm.observe(state, self.encoder(obs.image / 255), obs.prev_action, obs.is_first)
        return state

    @common.compiled
    def encode(self, image: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings of image shifted by offset, and the target networks' projection of that view."""
        view = shift(image / 255, offset)
        return self.encoder(view), self.target_projector(self.target_encoder(view))

    def world_loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        batch_size = len(batch.start)
        offsets = self.args.max_shift * (2 * torch.rand(2, batch_size, 2, device=batch.start.device) - 1)
        views = [self.encode(batch.image, offset) for offset in offsets]
        embed, target = (torch.cat(both) for both in zip(*views, strict=True))  # (2B, T, ...): both views
        doubled = batch.map(lambda field: torch.cat([field, field]))
        inputs = embed, doubled.prev_action, doubled.is_first, common.uniform(doubled, common.LATENTS)
        states, posterior = common.scan(self, self.rssm.observe, doubled.start, *inputs)
        losses, metrics = self.terms(doubled, self.rssm.get_features(states), posterior, embed, target)
        return states[:batch_size], losses, metrics

    def compute_scores(self, projection: Tensor) -> Tensor:
        """Return the float32 cosine similarity (2 views, B * steps, K) of projection (2B, T, width) and prototypes."""
        unfrozen = self.update_count >= self.args.frozen_updates
        prototypes = torch.where(unfrozen, self.prototypes, self.prototypes.detach()).float()
        with torch.autocast(projection.device.type, enabled=False):
            scores = F.normalize(projection[:, SKIPPED_STEPS:], dim=-1) @ F.normalize(prototypes, dim=-1).T
        return scores.reshape(2, -1, self.args.prototypes)

    @common.compiled
    def terms(
        self, batch: Batch, features: Tensor, posterior: Tensor, embed: Tensor, target: Tensor
    ) -> tuple[Terms, Terms]:
        frame_projection = self.frame_projector(embed)
        state_projection = self.state_projector(features)
        assignments = torch.stack([sinkhorn(view) for view in self.compute_scores(target).detach()])
        frame_log_probs = (self.compute_scores(frame_projection) / self.args.temperature).log_softmax(-1)
        state_log_probs = (self.compute_scores(state_projection) / self.args.temperature).log_softmax(-1)
        dyn, rep, entropies = common.kl_losses(posterior, self.rssm.prior(features), self.args.free_nats)
        losses = {
            "swav": -(assignments.flip(0) * frame_log_probs).sum(-1),  # a frame predicts the other view's assignment,
            "temporal": -(assignments * state_log_probs).sum(-1),  # and a state its own view's
            "norm": (frame_projection.norm(dim=-1) - 1).square() + (state_projection.norm(dim=-1) - 1).square(),
            "rew": self.reward.loss(self.reward(features), batch.reward),
            "con": common.continue_loss(self.cont(features), batch.is_terminal, self.args.discount),
            "dyn": dyn,
            "rep": rep,
        }
        return losses, entropies

    def after_update(self, weights: Terms) -> None:
        super().after_update(weights)
        common.follow(self.target_encoder, weights, "encoder", self.args.target_rate)
        common.follow(self.target_projector, weights, "frame_projector", self.args.target_rate)


if __name__ == "__main__":
    common.train(Args, Agent)
