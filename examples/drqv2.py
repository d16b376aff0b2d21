"""DrQ-v2 (Yarats, Fergus, Lazaric and Pinto, 2022): DDPG from stacked, randomly shifted images, with no world model.

The networks, the losses and their constants follow the paper. It departs in using this project's optimizer, replay
(with its online queue) and 64x64 images; in updating the actor and the critic in the same step; in having no initial
uniform exploration; and in using one noise schedule for all tasks. DreamerV3's loss flags and --size have no effect.
"""

import copy
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Batch, Obs, Terms

FRAMES = 3  # in a stack
MAX_SHIFT = 4  # pixels
CHANNELS = 32
FEATURES = 50
TARGET_RATE = 0.01
INITIAL_STD = 1.0  # of the action noise
FINAL_STD = 0.1
NOISE_CLIP = 0.3  # in the losses

LAPTOP_DEFAULTS = dict(image_size=32, batch_size=64, train_ratio=192, units=256, learning_rate=3e-4, noise_updates=2500)


@dataclasses.dataclass
class Args(common.Args):
    total_timesteps: int = 1_000_000
    """environment steps to train for (agent steps times the action repeat)"""
    batch_size: int = 256
    """transitions per update"""
    batch_length: int = FRAMES + 3
    """the 3 stacked frames, plus the n of the n-step return"""
    train_ratio: float = 768
    """replayed steps per agent step; the default is one update per 2 agent steps"""
    learning_rate: float = 1e-4
    """learning rate after a linear warm-up of 1,000 updates"""
    discount: float = 0.99
    """gamma, per agent step"""
    units: int = 1024
    """width of the actor's and the critics' hidden layers"""
    noise_updates: int = 250_000
    """updates over which the action noise decays; the default is the paper's for its medium tasks"""

    def check(self) -> None:
        super().check()
        self.require("batch_length", above=FRAMES)
        self.require("noise_updates", at_least=1)
        self.require("units", at_least=1, at_most=16_384)

    def preset_defaults(self) -> dict[str, object]:
        defaults = super().preset_defaults() | {"batch_length": Args.batch_length}
        return defaults | (LAPTOP_DEFAULTS if self.preset == "laptop" else {})


class FrameStack(nn.Module):
    """The core. Its state is the last FRAMES images, flattened. Replay stores none of it, as it has the images."""

    def __init__(self, size: common.Size) -> None:
        super().__init__()
        self.size = size._replace(deter=0, classes=0, context=FRAMES * size.image**2 * 3)

    def push(self, state: Tensor, image: Tensor, is_first: Tensor) -> Tensor:
        """Return state (N, S) with image appended. An episode's first image fills the whole stack."""
        newest = image.permute(0, 3, 1, 2).flatten(1).to(state.dtype)
        shifted = torch.cat([state[:, newest.shape[1] :], newest], 1)
        return torch.where(is_first[:, None], newest.repeat(1, FRAMES), shifted)

    def to_images(self, state: Tensor) -> Tensor:
        """Return state as (N, 3 * FRAMES, image_size, image_size) in [-0.5, 0.5]."""
        return state.unflatten(1, (-1, self.size.image, self.size.image)).float() / 255 - 0.5

    def pack_state(self, state: Tensor) -> Terms:
        return {"empty": state[:, :0]}

    def unpack_state(self, fields: Terms) -> Tensor:
        return F.pad(fields["empty"], (0, self.size.state))


class ImageReplay(common.Replay):
    def write_back(self, slots: Tensor, states: Tensor) -> None:
        """There is no latent state to refresh."""


def shift_randomly(images: Tensor) -> Tensor:
    """Translate each of images (N, C, height, width) by up to MAX_SHIFT pixels along each axis, with edge padding."""
    image_size = images.shape[-1]
    offsets = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (2, len(images), 1), device=images.device)
    rows, columns = (torch.arange(image_size, device=images.device) + offsets).clamp(0, image_size - 1)
    return images.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None, :], 3)


def make_trunk(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, FEATURES), nn.LayerNorm(FEATURES), nn.Tanh())


def make_mlp(inputs: int, units: int, outputs: int) -> nn.Sequential:
    hidden_layers = nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, units), nn.ReLU()
    return nn.Sequential(*hidden_layers, nn.Linear(units, outputs))


class TwinCritic(nn.Module):
    def __init__(self, embed_width: int, action_dim: int, units: int) -> None:
        super().__init__()
        self.trunk = make_trunk(embed_width)
        self.heads = nn.ModuleList(make_mlp(FEATURES + action_dim, units, 1) for _ in range(2))

    def forward(self, embed: Tensor, action: Tensor) -> Tensor:
        """Return both Q-values, (2, N)."""
        x = torch.cat([self.trunk(embed), action], -1)
        return torch.stack([head(x).squeeze(-1) for head in self.heads]).float()


class Agent(common.Agent):
    args: Args
    rssm: FrameStack  # type: ignore[assignment]
    actor: nn.Module  # type: ignore[assignment]
    critic: TwinCritic  # type: ignore[assignment]

    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        if actions.discrete:
            common.fail(f"DrQ-v2 needs continuous actions, and --env-id {args.env_id} has discrete ones")
        del self.reward, self.cont, self.slow_critic
        self.replay_class = ImageReplay
        self.encoder = nn.Sequential(nn.Conv2d(3 * FRAMES, CHANNELS, 3, stride=2), nn.ReLU())
        for _ in range(3):
            self.encoder.extend([nn.Conv2d(CHANNELS, CHANNELS, 3), nn.ReLU()])
        self.encoder.append(nn.Flatten())
        embed_width = CHANNELS * (args.image_size // 2 - 7) ** 2
        self.actor = nn.Sequential(make_trunk(embed_width), make_mlp(FEATURES, args.units, actions.width), nn.Tanh())
        self.critic = TwinCritic(embed_width, actions.width, args.units)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gain=2**0.5 if isinstance(layer, nn.Conv2d) else 1)
                nn.init.zeros_(layer.bias)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.scales = {"critic": 1.0, "actor": 1.0}

    def make_rssm(self, size: common.Size) -> FrameStack:  # type: ignore[override]
        return FrameStack(size)

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        return self.rssm.push(state, obs.image, obs.is_first)

    def sample_noisy_action(self, embed: Tensor, noise_clip: float) -> Tensor:
        """Return the actor's action (N, A) plus scheduled noise, clipped with a straight-through gradient."""
        std = INITIAL_STD + (FINAL_STD - INITIAL_STD) * (self.update_count / self.args.noise_updates).clamp(max=1)
        mean = self.actor(embed).float()
        action = mean + (std * torch.randn_like(mean)).clamp(-noise_clip, noise_clip)
        return action + (action.clamp(-1, 1) - action).detach()

    def select_action(self, state: Tensor, memory: Tensor, evaluating: bool) -> tuple[Tensor, Tensor]:
        embed = self.encoder(self.rssm.to_images(state))
        return self.actor(embed) if evaluating else self.sample_noisy_action(embed, torch.inf), memory

    def loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        """Each sequence is one transition: FRAMES steps that end in the observation, and then n more."""
        valid = ~batch.is_first[:, FRAMES:].any(1)  # the n steps lie in the observation's episode
        embed, critic_loss = self.compute_critic_loss(batch)
        with common.freeze_modules(self, ["critic"]):
            actor_loss = self.compute_actor_loss(embed.detach())
        unused_states = batch.start[:, None].expand(-1, self.args.batch_length, -1)
        return unused_states, {"critic": valid * critic_loss, "actor": actor_loss}, {}

    def encode_stack(self, batch: Batch, end: int) -> Tensor:
        """Return the embedding of the augmented frame stack whose newest image is at step end - 1."""
        state = batch.start
        for t in range(end - FRAMES, end):
            state = self.rssm.push(state, batch.image[:, t], batch.is_first[:, t])
        return self.encoder(shift_randomly(self.rssm.to_images(state)))

    @common.compiled
    def compute_critic_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the observation's embedding, and the squared error (B,) to the n-step clipped double-Q target."""
        embed = self.encode_stack(batch, FRAMES)
        with torch.no_grad():
            next_embed = self.encode_stack(batch, self.args.batch_length)
            target = self.target_critic(next_embed, self.sample_noisy_action(next_embed, NOISE_CLIP)).amin(0)
            target = target * ~batch.is_terminal[:, -1]
            for t in reversed(range(FRAMES, self.args.batch_length)):
                target = batch.reward[:, t] + self.args.discount * target
        return embed, (self.critic(embed, batch.prev_action[:, FRAMES]) - target).square().sum(0)

    @common.compiled
    def compute_actor_loss(self, embed: Tensor) -> Tensor:
        return -self.critic(embed, self.sample_noisy_action(embed, NOISE_CLIP)).amin(0)

    def after_update(self, weights: Terms) -> None:
        common.follow(self.target_critic, weights, "critic", TARGET_RATE)


if __name__ == "__main__":
    common.train(Args, Agent)
