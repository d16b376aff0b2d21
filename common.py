"""What DreamerV3, TaskSense and NE-Dreamer share, in the order of the DreamerV3 paper and with its equation numbers.

The world model, the actor and critic, robust predictions, and replay. Agent.update is one whole update. Environments,
checkpoints and compilation are in three_dreamers/. sg is the stop-gradient, which torch calls detach.

Shapes: B sequences of T steps, N rows, H imagined steps, state width S, feature width F, embedding width E and action
dimension A. Images are channels-last. A Size holds the widths: deter of h, stoch of z, hidden of the RSSM's layers and
units of the heads'. A hidden layer is Linear, RMSNorm, SiLU. Terms is a dict of named tensors.

An Obs is one step of N environments: image; the reward and the prev_action that led to it; is_first, is_last and
is_terminal (last, and not by a time limit). A Batch has those as (B, T, ...), and start, the state before each.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from three_dreamers.args import MAX_BATCH_STEPS, RunArgs, operational_flag
from three_dreamers.cli import parse
from three_dreamers.console import fail
from three_dreamers.data import LATENTS, SIZES, Actions, Batch, Obs, Size, Terms, reset, uniform
from three_dreamers.envs import suites
from three_dreamers.envs.base import Env, Wrapper
from three_dreamers.envs.vector import VectorEnv as Envs
from three_dreamers.export import export_policy
from three_dreamers.layers import BLOCKS, BlockLinear, ConvPool, Linear, NormSiLU, UpsampleConv, layers, mlp, upsample
from three_dreamers.ops.compile import compiled
from three_dreamers.ops.math import compute_percentiles, discounted_cumsum, in_parts
from three_dreamers.ops.scan import loop, scan
from three_dreamers.optimizer import LaProp
from three_dreamers.parameters import follow, freeze_all_except, freeze_modules
from three_dreamers.training.checkpoint import load
from three_dreamers.training.eval_only import watch
from three_dreamers.training.evaluation import Policy
from three_dreamers.training.learner import Learner
from three_dreamers.training.trainer import Trainer as Run
from three_dreamers.video import Picture, overlay

# Re-exported, so that a script imports only common.
__all__ = [
    "LATENTS", "Env", "Envs", "Learner", "Policy", "Run", "Wrapper", "export_policy", "fail", "in_parts", "load",
    "loop", "operational_flag", "overlay", "parse", "scan", "uniform", "upsample", "watch",
]  # fmt: skip

UNIMIX = 0.01  # fraction of the uniform distribution that is mixed into each latent
BINS = 255  # of a two-hot prediction
SYMLOG_RANGE = 20  # the outermost bins lie at symexp of this
SLOW_CRITIC_RATE = 0.02  # of its exponential moving average (EMA), per update
RETURN_PERCENTILES = 5, 95
RETURN_RANGE_RATE = 0.01  # of their EMA, per update
MIN_STD = 0.1  # of a continuous action
MAX_STD = 1.0
ACTOR_OUTPUT_SCALE = 0.01  # multiplies the initial weights of the actor's output layer


@dataclasses.dataclass
class Args(RunArgs):
    """DreamerV3's hyperparameters. RunArgs has the task, the number of steps, evaluation and the device."""

    size: Literal["1m", "12m", "25m", "50m", "100m", "200m"] = "12m"
    """model size, named by its approximate parameter count"""
    batch_size: int = 16
    """sequences per update, B"""
    batch_length: int = 64
    """agent steps per sequence, T"""
    train_ratio: float = 512
    """replayed steps per agent step (dmlab/: 32)"""
    learning_rate: float = 4e-5
    """learning rate after a linear warm-up of 1,000 updates"""
    buffer_size: int = 500_000
    """replay capacity, in agent steps"""
    dyn_scale: float = 1.0
    """scale of the dynamics loss, beta_dyn"""
    rep_scale: float = 0.1
    """scale of the representation loss, beta_rep"""
    free_nats: float = 1.0
    """free bits: the dynamics and representation losses have no gradient below this KL"""
    horizon: int = 15
    """imagined steps from each replayed state, H"""
    discount: float = 1 - 1 / 333
    """gamma, per agent step"""
    return_lambda: float = 0.95
    """lambda of the lambda-return"""
    entropy_scale: float = 3e-4
    """scale of the actor's entropy bonus, eta"""

    @property
    def model_size(self) -> Size:
        return SIZES[self.size]._replace(image=self.image_size)

    @property
    def learning_starts_rows(self) -> int:
        """Learning starts once replay holds B * T distinct sequences, which takes this many rows."""
        return self.batch_length + math.ceil(self.batch_size * self.batch_length / self.num_envs)

    def check(self) -> None:
        super().check()
        self.require("batch_size", "train_ratio", "learning_rate", above=0)
        self.require("batch_length", at_least=2)
        self.require("batch_size", at_most=MAX_BATCH_STEPS // self.batch_length)
        self.require("buffer_size", at_least=self.learning_starts_rows * self.num_envs)  # or learning never starts
        self.require("dyn_scale", "rep_scale", "free_nats", "entropy_scale", at_least=0)
        self.require("discount", "return_lambda", at_least=0, at_most=1)
        self.require("horizon", at_least=1)

    def make_env(self, seed: np.random.SeedSequence) -> Env:
        """Create one environment, in the process that steps it. Override this to wrap it or to return your own."""
        return suites.make_env(self, seed)


# ---- World model learning --------------------------------------------------------------------------------------------


class Encoder(nn.Module):
    """Images (..., image_size, image_size, channels) in [0, 1] to embeddings (..., E)."""

    def __init__(self, size: Size, channels: int = 3) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        for out_channels in size.channels:
            self.stages.extend([ConvPool(channels, out_channels), NormSiLU(out_channels)])
            channels = out_channels

    def forward(self, image: Tensor) -> Tensor:
        x = image.reshape(-1, *image.shape[-3:]) - 0.5  # (N, image_size, image_size, channels), centered
        x = self.stages(x)  # (N, grid, grid, 4 * depth), where grid is image_size / 16
        return x.reshape(*image.shape[:-3], -1)


class RSSM(nn.Module):
    """Eq. 1, the recurrent state-space model. A state is one vector, s = [h, z flattened]."""

    def __init__(self, size: Size, actions: Actions) -> None:
        super().__init__()
        self.size = size
        self.from_h = layers(size.deter, size.hidden)
        self.from_z = layers(size.stoch, size.hidden)
        self.from_action = layers(actions.width, size.hidden)
        self.mix = BlockLinear(size.deter + BLOCKS * 3 * size.hidden, size.deter)
        self.mix_norm = NormSiLU(size.deter)
        self.gates = BlockLinear(size.deter, 3 * size.deter)
        self.posterior_net = mlp(size.deter + size.embed, size.hidden, hidden_layers=1, outputs=size.stoch)
        self.prior_net = mlp(size.deter, size.hidden, hidden_layers=2, outputs=size.stoch)

    def compute_deter(self, state: Tensor, action: Tensor) -> Tensor:
        """The sequence model, a block-diagonal GRU: h_t (N, deter) from state s_t-1 (N, S) and action a_t-1 (N, A)."""
        h, z = state.tensor_split([self.size.deter], -1)
        inputs = self.from_h(h), self.from_z(z), self.from_action(action.clamp(-1, 1))
        x = torch.cat([x.to(h.dtype) for x in inputs], -1)  # (N, 3 * hidden)
        x = self.mix(h.unflatten(1, (BLOCKS, -1)), shared=x)  # a block reads its own slice of h, and all of x
        x = self.mix_norm(x.flatten(1)).to(h.dtype)  # (N, deter)
        gates = self.gates(x.unflatten(1, (BLOCKS, -1))).to(h.dtype)  # (N, BLOCKS, 3 * deter / BLOCKS)
        reset_gate, candidate, update_gate = (gate.flatten(1).float() for gate in gates.chunk(3, -1))
        update_gate = torch.sigmoid(update_gate - 1)  # the bias makes h change slowly at initialization
        candidate = torch.tanh(reset_gate.sigmoid() * candidate)
        return (h + update_gate * (candidate - h)).to(h.dtype)

    @compiled
    def observe(
        self, state: Tensor, embed: Tensor, action: Tensor, is_first: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One posterior step, z_t ~ q(z_t | h_t, x_t). Return s_t (N, S) and q's logits (N, stoch).

        state is s_t-1, embed (N, E) encodes x_t, and action is a_t-1. is_first (N,) zeroes state and action.
        """
        h = self.compute_deter(reset(state, is_first), reset(action, is_first))
        logits = self.posterior_net(torch.cat([h, embed.to(h.dtype)], -1))
        return self.sample_state(h, logits, noise), logits

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        """One prior step, z_t ~ p(z_t | h_t). Return s_t (N, S) from state s_t-1 and action a_t-1."""
        h = self.compute_deter(state, action)
        return self.sample_state(h, self.prior_net(h))

    def prior(self, state: Tensor) -> Tensor:
        """The dynamics predictor: the logits (..., stoch) of p(z_t | h_t), for state s_t (..., S)."""
        return self.prior_net(state[..., : self.size.deter])

    def get_features(self, state: Tensor) -> Tensor:
        """Return [h, z] (..., F), the input of every head. A subclass's state may also hold size.context values."""
        return state[..., : self.size.features] if self.size.context else state

    def sample_state(self, h: Tensor, logits: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return [h, z], with z sampled from logits (N, stoch). noise (N, LATENTS) is uniform, or sampled here."""
        assert self.size.latents == LATENTS, "size.latents differs from LATENTS; override sample_state and the KL"
        probs = latent_probs(logits)  # (N, LATENTS, classes)
        z = sample_onehot(probs, noise) + (probs - probs.detach())  # straight-through: z's gradient goes to probs
        return torch.cat([h, z.to(h.dtype).flatten(1)], -1)

    def pack_state(self, state: Tensor) -> Terms:
        """Return what replay stores of state (N, S): h in 16 bits and z's class indices; for a subclass, all of it."""
        if type(self) is not RSSM:
            return {"state": state}
        h, z = state.tensor_split([self.size.deter], -1)
        classes = z.unflatten(-1, (self.size.latents, -1)).argmax(-1)
        return {"h": h.half() if h.dtype == torch.float32 else h, "z": classes.to(torch.uint8)}

    def unpack_state(self, fields: Terms) -> Tensor:
        """Invert pack_state."""
        if "state" in fields:
            return fields["state"]
        z = fields["z"][..., None] == torch.arange(self.size.classes, device=fields["z"].device)
        return torch.cat([fields["h"], z.flatten(-2)], -1)


def latent_probs(logits: Tensor) -> Tensor:
    """Convert logits (..., LATENTS * classes) to probabilities (..., LATENTS, classes), with 1% unimix."""
    probs = logits.float().unflatten(-1, (LATENTS, -1)).softmax(-1)
    return (1 - UNIMIX) * probs + UNIMIX / probs.shape[-1]


def sample_onehot(probs: Tensor, noise: Tensor | None = None) -> Tensor:
    """Sample one-hot vectors from probs (..., classes), by inverting the CDF at the uniform noise (...)."""
    if noise is None:
        noise = torch.rand_like(probs[..., 0])
    classes = torch.arange(probs.shape[-1], device=probs.device)
    index = (probs.detach().cumsum(-1) < noise[..., None]).sum(-1, keepdim=True)
    return (classes == index.clamp(max=len(classes) - 1)).to(probs.dtype)  # the CDF can round to just under 1


class Decoder(nn.Module):
    """Features (..., F) to images (..., image_size, image_size, channels) in [0, 1].

    hint_side is the resolution, in pixels, of the stage that takes forward's condition as an extra channel.
    """

    def __init__(self, size: Size, channels: int = 3, hint_side: int | None = None) -> None:
        super().__init__()
        self.size = size
        self.hint_side = hint_side
        self.from_h = BlockLinear(size.deter, size.embed)
        self.from_z = mlp(size.stoch, 2 * size.units, hidden_layers=1, outputs=size.embed)
        self.norms = nn.ModuleList()
        self.convs = nn.ModuleList()
        widths = [*reversed(size.channels), channels]  # the encoder's stages, reversed
        for stage in range(len(size.channels)):
            condition_channels = 1 if size.grid * 2**stage == hint_side else 0
            self.norms.append(NormSiLU(widths[stage]))
            self.convs.append(UpsampleConv(widths[stage] + condition_channels, widths[stage + 1]))

    def forward(self, features: Tensor, condition: Tensor | None = None) -> Tensor:
        h, z = features.reshape(-1, self.size.features).tensor_split([self.size.deter], -1)
        grid = self.size.grid
        x = self.from_h(h.unflatten(1, (BLOCKS, -1))).unflatten(2, (grid, grid, -1))  # a slice of channels per block
        x = x.permute(0, 2, 3, 1, 4).flatten(3)  # (N, grid, grid, 4 * depth)
        x = x + self.from_z(z).view(x.shape)
        for norm, upsample_conv in zip(self.norms, self.convs, strict=True):
            x = norm(x)
            if condition is not None and x.shape[1] == self.hint_side:
                x = torch.cat([x, condition.reshape(*x.shape[:-1], 1)], -1)
            x = upsample_conv(x)
        return x.sigmoid().reshape(*features.shape[:-1], *x.shape[1:])


def image_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Eq. 3, -ln p(x_t | s_t): the squared error between prediction and target, summed over each image."""
    return (prediction - target.detach()).square().sum((-3, -2, -1))


def continue_loss(logit: Tensor, is_terminal: Tensor, discount: float) -> Tensor:
    """Eq. 3, -ln p(c_t | s_t), for logit (..., 1). The target includes discount, so the head predicts gamma c_t."""
    return F.binary_cross_entropy_with_logits(logit.squeeze(-1), discount * ~is_terminal, reduction="none")


def kl_losses(posterior: Tensor, prior: Tensor, free_nats: float) -> tuple[Tensor, Tensor, Terms]:
    """Eq. 3. Return L_dyn, L_rep and the entropies to log, from the logits (..., stoch) of posterior and prior."""

    def kl(q: Tensor, p: Tensor) -> Tensor:
        return (q * (q.log() - p.log())).sum((-2, -1))

    def entropy(p: Tensor) -> Tensor:
        return -(p * p.log()).sum((-2, -1))

    q = latent_probs(posterior)
    p = latent_probs(prior)
    dyn = kl(q.detach(), p).clamp(min=free_nats)  # moves the prior toward the posterior
    rep = kl(q, p.detach()).clamp(min=free_nats)  # and the posterior toward the prior
    return dyn, rep, {"entropy/posterior": entropy(q.detach()), "entropy/prior": entropy(p.detach())}


# ---- The agent: one update, critic learning and actor learning -------------------------------------------------------


class Agent(nn.Module):
    """The RSSM, its reward and continue heads, and the actor-critic. A script implements observe and world_loss."""

    return_range: Tensor
    update_count: Tensor
    memory_size = 0  # width of select_action's memory
    dtype = torch.float32  # of matrix products and states; a run with AMP sets bfloat16

    def __init__(self, args: Args, actions: Actions) -> None:
        super().__init__()
        self.args = args
        self.actions = actions
        self.replay_class: type[Replay] = Replay
        self.rssm = self.make_rssm(args.model_size)
        self.size = size = self.rssm.size
        self.reward = TwoHot(size.features, size.units, hidden_layers=1)
        self.cont = mlp(size.features, size.units, hidden_layers=1, outputs=1)
        self.actor = CategoricalActor(size, actions) if actions.discrete else NormalActor(size, actions)  # Eq. 4
        self.critic = TwoHot(size.features, size.units, hidden_layers=3)  # Eq. 4
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)  # the target network
        self.register_buffer("return_range", torch.zeros(2))  # EMA of the returns' percentiles
        self.register_buffer("update_count", torch.zeros((), dtype=torch.int64))

        # Loss coefficients. Eq. 2's L_pred is rew, con and DreamerV3's image, so beta_pred is 1. A value in scales or
        # rates can also be a schedule: a function of the update count.
        self.scales: dict[str, Any] = {
            "rew": 1.0,  # reward
            "con": 1.0,  # continue
            "dyn": args.dyn_scale,
            "rep": args.rep_scale,
            "policy": 1.0,  # actor
            "value": 1.0,  # critic, on imagined states
            "repval": 0.3,  # critic, on replayed states
        }
        self.rates: dict[str, Any] = {}  # per-submodule overrides of --learning-rate
        # One optimizer minimizes the sum of all losses. These sets say which submodules each loss may train.
        self.world_loss_spares = {"actor", "critic"}  # frozen during world_loss
        self.critic_loss_trains = {"critic"}
        self.actor_loss_trains = {"actor"}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def make_rssm(self, size: Size) -> RSSM:
        return RSSM(size, self.actions)

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        """Return the posterior state s_t (N, S) from state s_t-1 and obs, the observation at t. Acting uses this."""
        raise NotImplementedError

    def world_loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        """Return batch's posterior states (B, T, S), the world model's unscaled loss terms, and metrics to log."""
        raise NotImplementedError

    def pictures(self, episode: Obs, states: Tensor) -> Mapping[str, Picture]:
        """Return videos to log, by name, from an evaluation episode's first T steps and their states (T, S)."""
        return {}

    def sample_action(self, features: Tensor) -> Tensor:
        """Sample the policy's action (N, A) for features (N, F), in imagination and in the environments."""
        return self.actor.sample(features)

    def select_action(self, state: Tensor, memory: Tensor, evaluating: bool) -> tuple[Tensor, Tensor]:
        """Return the action (N, A) to take in the environments from state (N, S), and the next call's memory.

        memory (N, memory_size) is for a variant such as a planner. It is zero at the start of an episode.
        """
        features = self.rssm.get_features(state)
        if evaluating and self.args.eval_deterministic:
            return self.actor.mode(features), memory
        return self.sample_action(features), memory

    def update(self, replay: "Replay", optimizer: LaProp) -> Terms:
        """One training step, which is what run.update() executes. Return the metrics to log."""
        batch, slots = replay.sample()
        with optimizer.cast_parameters():  # for AMP
            with self.autocast():
                states, losses, metrics = self.loss(batch)
            means = {name: loss.float().mean() for name, loss in losses.items()}
            total = self.total_loss(means)
            optimizer.compute_gradients(total)  # the backward pass
        grad_norm = optimizer.step()
        self.update_count.copy_(optimizer.count)
        replay.write_back(slots, states.detach())
        replay.update_priorities(slots, {name: loss.detach() for name, loss in losses.items()})
        logged_losses = {f"losses/{name}": mean for name, mean in means.items()}
        return logged_losses | metrics | {"losses/total": total, "charts/grad_norm": grad_norm}

    def loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        """Return world_loss's states, loss terms and metrics, with those of the actor and the critic added."""
        with freeze_modules(self, self.world_loss_spares):
            states, losses, metrics = self.world_loss(batch)
        features = self.rssm.get_features(states)
        imagined, actions = self.imagine(states.detach().flatten(0, 1))  # from the N = B * T replayed states
        with freeze_all_except(self, self.critic_loss_trains):
            critic_losses, returns, advantage, weight = self.critic_terms(batch, features, imagined, actions)
        with freeze_all_except(self, self.actor_loss_trains):
            policy_loss, actor_metrics = self.actor_term(imagined, actions, advantage, weight)
        losses = losses | {"policy": policy_loss} | critic_losses
        return states, losses, metrics | actor_metrics | {"charts/imagined_return": returns}

    def total_loss(self, means: Terms) -> Tensor:
        """Eq. 2, with the actor's and the critic's terms in the same sum. means has each term's batch mean."""
        return torch.stack([self.scales[name] * mean for name, mean in means.items()]).sum()

    def after_update(self, weights: Terms) -> None:
        """Update the target network, after each optimizer step. weights has the float32 parameters by name."""
        follow(self.slow_critic, weights, "critic", SLOW_CRITIC_RATE)

    @torch.no_grad()
    def imagine(self, start: Tensor) -> tuple[Tensor, Tensor]:
        """Roll out the actor in the world model from start (N, S). Return features (H + 1, N, F) and actions."""
        state = start
        features = [self.rssm.get_features(state)]
        actions = []
        for _ in range(self.args.horizon):
            action, state = self.imagine_step(state)
            actions.append(action)
            features.append(self.rssm.get_features(state))
        return torch.stack(features), torch.stack(actions)

    @compiled
    def imagine_step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        action = self.sample_action(self.rssm.get_features(state))
        return action, self.rssm.imagine(state, action)

    @compiled
    def critic_terms(
        self, batch: Batch, replayed: Tensor, imagined: Tensor, actions: Tensor
    ) -> tuple[Terms, Tensor, Tensor, Tensor]:
        """Return the critic's losses on the imagined features (H + 1, N, F) and on the replayed ones (B, T, F).

        Also return, for the actor, each imagined step's lambda-return, advantage and loss weight, all (H, N).
        """
        logits = self.critic(imagined)  # (H + 1, N, BINS)
        with torch.no_grad():
            value = self.critic.mean(logits)  # (H + 1, N)
            slow_value = self.slow_critic.mean(self.slow_critic(imagined[:-1]))  # (H, N)
            reward = self.imagined_reward(imagined[:-1], actions, imagined[1:])  # (H, N)
            cont = self.cont(imagined).squeeze(-1).sigmoid()  # (H + 1, N)
            returns = self.imagined_returns(reward, cont, value)
            advantage = self.advantage(returns, value[:-1])
            weight = cont.cumprod(0)[:-1]  # the discounted probability that the episode lasts until that step
        losses = {
            "value": (weight * self.critic_loss(logits[:-1], returns, slow_value)).mean(0),
            "repval": self.replay_critic_loss(batch, replayed, returns[0], slow_value[0]),  # imagined[0] is replayed
        }
        return losses, returns, advantage, weight

    def imagined_reward(self, features: Tensor, action: Tensor, next_features: Tensor) -> Tensor:
        """Return the reward (H, N) of each imagined transition from features (H, N, F), by action, to next_features."""
        return self.reward.mean(self.reward(next_features))

    def imagined_returns(self, reward: Tensor, cont: Tensor, value: Tensor) -> Tensor:
        """Eq. 5. Return R^lambda (H, N) from reward (H, N), and from cont and value (H + 1, N)."""
        reward = F.pad(reward, (0, 0, 1, 0))  # a reward is indexed by the state that it leads to, so step 0 has none
        return lambda_return(reward, cont, value, torch.full_like(cont, self.args.return_lambda))

    def critic_loss(self, logits: Tensor, returns: Tensor, slow_value: Tensor) -> Tensor:
        """Eq. 5, -ln p(returns | s) for logits (..., BINS), plus a regularizer toward the slow critic's slow_value."""
        return self.critic.loss(logits, returns) + self.critic.loss(logits, slow_value)

    def replay_critic_loss(self, batch: Batch, features: Tensor, bootstrap: Tensor, slow_value: Tensor) -> Tensor:
        """Return the critic's loss (B, T - 1) on the replayed features (B, T, F). It also trains the world model.

        The rewards are batch's. bootstrap (B * T,), each state's imagined lambda-return, stands for its value.
        """
        value = bootstrap.view_as(batch.reward)
        slow_value = slow_value.view_as(batch.reward)
        cont = self.args.discount * ~batch.is_terminal
        lambdas = self.args.return_lambda * ~batch.is_last  # no return extends into the next episode
        returns = lambda_return(batch.reward.T, cont.T, value.T, lambdas.T).T
        loss = self.critic_loss(self.critic(features)[:, :-1], returns, slow_value[:, :-1])
        return ~batch.is_last[:, :-1] * loss

    def advantage(self, returns: Tensor, value: Tensor) -> Tensor:
        """Eq. 6, (returns - value) / max(1, S), all (H, N). Eq. 7's S is an EMA of the returns' percentile range."""
        self.return_range.lerp_(compute_percentiles(returns, *RETURN_PERCENTILES), RETURN_RANGE_RATE)
        low, high = self.return_range
        return (returns - value) / (high - low).clamp(min=1)

    @compiled
    def actor_term(self, imagined: Tensor, actions: Tensor, advantage: Tensor, weight: Tensor) -> tuple[Tensor, Terms]:
        """Return actor_loss, multiplied by weight (H, N) and averaged over the horizon, and its metrics."""
        loss, metrics = self.actor_loss(imagined[:-1], actions, advantage)
        return (weight * loss).mean(0), metrics

    def actor_loss(self, features: Tensor, action: Tensor, advantage: Tensor) -> tuple[Tensor, Terms]:
        """Eq. 6, REINFORCE with an entropy bonus. Return the loss (H, N) of each action (H, N, A), and metrics."""
        log_prob, entropy = self.actor.log_prob_and_entropy(features, action)
        loss = -(log_prob * advantage + self.args.entropy_scale * entropy)
        return loss, {"entropy/actor": entropy.detach()}


def lambda_return(reward: Tensor, cont: Tensor, value: Tensor, lambdas: Tensor) -> Tensor:
    """Eq. 5: R_t = r_t+1 + c_t+1 ((1 - lambda) v_t+1 + lambda R_t+1), bootstrapped from the last step's value.

    Inputs are (steps, N), and the result is (steps - 1, N). As in the authors' code, a reward is indexed by the state
    that it leads to. cont includes the discount, and lambdas has lambda for each step.
    """
    increment = reward + cont * (1 - lambdas) * value
    decay = cont * lambdas
    return discounted_cumsum(increment[1:], decay[1:], last=value[-1])  # R_t = increment_t+1 + decay_t+1 R_t+1


class NormalActor(nn.Module):
    """A Gaussian policy for continuous actions. Samples are not squashed; the RSSM and the environment clip them."""

    def __init__(self, size: Size, actions: Actions) -> None:
        super().__init__()
        self.body = layers(size.features, size.units, hidden_layers=3)
        self.mean = Linear(size.units, actions.width, scale=ACTOR_OUTPUT_SCALE)
        self.std = Linear(size.units, actions.width, scale=ACTOR_OUTPUT_SCALE)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self.body(features)
        mean = self.mean(x).tanh()
        unit_std = torch.sigmoid(self.std(x) + 2)  # the bias makes the initial std large
        return mean, (MAX_STD - MIN_STD) * unit_std + MIN_STD

    def sample(self, features: Tensor) -> Tensor:
        return sample_normal(*self(features))

    def mode(self, features: Tensor) -> Tensor:
        mean, _ = self(features)
        return mean

    def log_prob_and_entropy(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self(features)
        log_normalizer = std.log() + math.log(2 * math.pi) / 2
        log_prob = -(((action - mean) / std).square() / 2 + log_normalizer).sum(-1)
        entropy = (log_normalizer + 1 / 2).sum(-1)
        return log_prob, entropy


def sample_normal(mean: Tensor, std: Tensor) -> Tensor:
    return mean + std * torch.randn_like(mean)


class CategoricalActor(nn.Module):
    """A categorical policy for discrete actions, which are one-hot."""

    def __init__(self, size: Size, actions: Actions) -> None:
        super().__init__()
        self.logits = mlp(size.features, size.units, hidden_layers=3, outputs=actions.width, scale=ACTOR_OUTPUT_SCALE)

    def sample(self, features: Tensor) -> Tensor:
        return sample_onehot(self.logits(features).softmax(-1))

    def mode(self, features: Tensor) -> Tensor:
        logits = self.logits(features)
        return F.one_hot(logits.argmax(-1), logits.shape[-1]).float()

    def log_prob_and_entropy(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits(features).log_softmax(-1)
        log_prob = (action * log_probs).sum(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        return log_prob, entropy


# ---- Robust predictions ----------------------------------------------------------------------------------------------


def symlog(x: Tensor) -> Tensor:
    """Eq. 9."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    """Eq. 9, the inverse of symlog."""
    return x.sign() * x.abs().expm1()


class TwoHot(nn.Module):
    """Predicts a reward or a return as a distribution over exponentially spaced bins. Its initial prediction is 0."""

    bins: Tensor

    def __init__(self, inputs: int, units: int, hidden_layers: int) -> None:
        super().__init__()
        self.mlp = mlp(inputs, units, hidden_layers, BINS, scale=0)
        upper = symexp(torch.linspace(0, SYMLOG_RANGE, BINS // 2 + 1, dtype=torch.float64)).float()
        self.register_buffer("bins", torch.cat([-upper[1:].flip(0), upper]), persistent=False)  # Eq. 10's B

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits, (..., BINS)."""
        return self.mlp(x)

    def mean(self, logits: Tensor) -> Tensor:
        """Eq. 10, softmax(logits) . bins. It is summed in mirrored pairs, so that symmetric probs give exactly 0."""
        probs = logits.softmax(-1)
        middle = BINS // 2
        above = probs[..., middle + 1 :]
        below = probs[..., :middle].flip(-1)
        return ((above - below) * self.bins[middle + 1 :]).sum(-1)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Eq. 11, the cross-entropy between logits (..., BINS) and the two-hot encoding of target (...)."""
        offset = target.detach().clamp(self.bins[0], self.bins[-1])[..., None] - self.bins  # (..., BINS)
        gaps = self.bins.diff()
        gap = torch.where(offset < 0, torch.cat([gaps[:1], gaps]), torch.cat([gaps, gaps[-1:]]))  # on the target's side
        twohot = (1 - offset.abs() / gap).clamp(min=0)  # linear from 1 at a bin to 0 at its neighbors
        return -(twohot * logits.log_softmax(-1)).sum(-1)


# ---- Replay ----------------------------------------------------------------------------------------------------------


class Replay:
    """A ring buffer of rows. A row is one step of every environment, with the agent's latent states at that step.

    Rows are numbered from the start of the run. A slot is the flat index of one step: row % capacity * envs + env.
    sample and write_back never synchronize with the host, so that a CUDA graph can capture them.
    """

    def __init__(self, args: Args, core: RSSM, obs: Obs, state: Tensor, device: str | torch.device) -> None:
        """Allocate on device. obs and state (N, S) are an example row; core is the agent's RSSM."""
        self.core = core
        self.dtype = state.dtype
        self.envs = args.num_envs  # the number of environments
        self.capacity = min(args.buffer_size // args.num_envs, max(args.max_rows, args.learning_starts_rows))
        self.batch_size = args.batch_size
        self.window = 1 + args.batch_length  # a sequence's length, with the step whose state it starts from
        self.step_fields = list(obs.fields())
        self.state_fields = list(core.pack_state(state))
        self.data = {
            name: torch.empty(self.capacity, *row.shape, dtype=row.dtype, device=device)
            for name, row in (obs.fields() | core.pack_state(state)).items()
        }
        self.oldest_row = 0
        self.row_count = 0  # rows oldest_row .. row_count - 1 are stored
        self.span = torch.zeros(2, dtype=torch.int64, device=device)  # those two numbers, on the device
        self.online_cursor = torch.zeros((), dtype=torch.int64, device=device)  # the online queue's next sequence
        self.device = self.span.device

    def add(self, obs: Obs, state: Tensor) -> None:
        """Append a row: obs, and the state (N, S) that the agent inferred from it."""
        if self.row_count and obs.is_first.any():  # a resume resets the environments in mid-episode
            self.data["is_last"][(self.row_count - 1) % self.capacity] |= obs.is_first.to(self.device)
        for name, value in (obs.fields() | self.core.pack_state(state)).items():
            self.data[name][self.row_count % self.capacity].copy_(value)
        self.set_row_range(self.oldest_row, self.row_count + 1)

    def set_row_range(self, oldest_row: int, row_count: int) -> None:
        self.oldest_row = max(oldest_row, row_count - self.capacity)
        self.row_count = row_count
        self.span.copy_(torch.tensor([self.oldest_row, self.row_count]))

    def choose(self) -> tuple[Tensor, Tensor]:
        """Sample indices: return the first row (B,) and the environment (B,) of B sequences.

        The online queue comes first: it yields each non-overlapping sequence once, in order. The rest are uniform.
        """
        oldest, end = self.span
        oldest_sequence = (oldest + self.window - 1) // self.window * self.envs  # the division rounds up
        cursor = torch.maximum(self.online_cursor, oldest_sequence)
        queued = cursor + torch.arange(self.batch_size, device=self.device)  # sequence q is of environment q % envs
        is_online = queued < end // self.window * self.envs  # (B,): whether that sequence is complete
        self.online_cursor.copy_(cursor + is_online.sum())

        sequence_count = (end - oldest - self.window + 1) * self.envs
        sampled = torch.randint(2**62, queued.shape, device=self.device) % sequence_count  # randint takes no tensor
        first_row = torch.where(is_online, queued // self.envs * self.window, oldest + sampled // self.envs)
        env = torch.where(is_online, queued, sampled) % self.envs
        return first_row, env

    def sample(self) -> tuple[Batch, Tensor]:
        """Return a batch, and the slots (B, T) of its steps."""
        first_row, env = self.choose()
        rows = first_row[:, None] + torch.arange(self.window, device=self.device)  # (B, 1 + T)
        slots = rows % self.capacity * self.envs + env[:, None]
        start = self.core.unpack_state(self.read(self.state_fields, slots[:, 0])).to(self.dtype)  # (B, S)
        slots = slots[:, 1:].contiguous()
        return Batch.from_fields(self.read(self.step_fields, slots) | {"start": start}), slots

    def read(self, names: Iterable[str], slots: Tensor) -> Terms:
        flat = slots.flatten()
        return {name: self.data[name].flatten(0, 1).index_select(0, flat).unflatten(0, slots.shape) for name in names}

    def write_back(self, slots: Tensor, states: Tensor) -> None:
        """Store an update's states (B, T, S) at slots (B, T). Of duplicate slots, the last sequence's state is kept."""
        slots, order = slots.flatten().sort(stable=True)
        last_duplicate = order[torch.searchsorted(slots, slots, right=True) - 1]
        states = states.flatten(0, 1).index_select(0, last_duplicate).to(self.dtype)
        for name, value in self.core.pack_state(states).items():
            self.data[name].flatten(0, 1).index_copy_(0, slots, value)

    def update_priorities(self, slots: Tensor, losses: Terms) -> None:
        """For prioritized replay: losses has an update's unscaled terms, of which the world model's are (B, T)."""


# ---- The main loop ---------------------------------------------------------------------------------------------------


def train(args_class: type[Args], make_agent: Callable[..., Agent], replay_class: type[Replay] | None = None) -> None:
    """Parse the flags into args_class and train make_agent's agent: the three scripts' main, for variants to call."""
    args = parse(args_class)
    if args.eval_only:
        return watch(args, make_agent)
    with Run(args, make_agent, replay_class) as run:
        while not run.finished:
            obs = run.observe()
            run.envs.send(run.act(obs))
            run.replay.add(obs, run.policy.state)
            for _ in range(run.updates_due()):
                run.update()
            run.evaluate()
            run.log_and_save()
