"""NE-Dreamer: DreamerV3 with no decoder. A causal transformer predicts the next embedding, scored by Barlow Twins."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Batch, Linear, Obs, Terms

PAPER_EMBED_WIDTH = 1024  # E, at size 12m with 64-pixel images
WIDTH = 256  # of the transformer
LAYERS = 2
HEADS = 4
POSITION_STD = 0.02  # of the initial position embeddings
EPSILON = 1e-8  # added to a standard deviation before dividing by it
MIN_VARIANCE = 1e-30  # keeps the square root's gradient finite


@dataclasses.dataclass
class Args(common.Args):
    total_timesteps: int = 1_000_000
    """environment steps to train for (agent steps times the action repeat)"""
    ne_scale: float = 1.0
    """scale of the next-embedding loss, beta_ne"""
    redundancy_scale: float = 5e-4
    """scale of the off-diagonal correlations within that loss, lambda_BT (if E is under 1024: times 1024 / E)"""
    transformer: bool = True
    """ablation: with --no-transformer, the projector's output is the prediction"""
    next_step: bool = True
    """ablation: with --no-next-step, the target is the same step's embedding"""
    projector: bool = True
    """ablation: with --no-projector, the transformer reads the state directly"""

    def check(self) -> None:
        super().check()
        self.require("ne_scale", "redundancy_scale", at_least=0)
        if not self.transformer and not self.projector:
            common.fail("--no-projector with --no-transformer leaves nothing to predict with")

    def implied_defaults(self) -> dict[str, object]:
        """Not in the paper: keep lambda_BT * E, the off-diagonal terms' share of L_NE, or a narrow e_t collapses."""
        embed_width = self.model_size.embed
        factor = PAPER_EMBED_WIDTH / embed_width if 0 < embed_width < PAPER_EMBED_WIDTH else 1
        return super().implied_defaults() | {"redundancy_scale": factor * type(self).redundancy_scale}


class Block(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), Linear(width, 3 * width))
        self.out = Linear(width, width)
        # The feedforward network:
        self.feed = nn.Sequential(nn.LayerNorm(width), Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width))

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (B, heads, tokens, width / heads)
        attended = F.scaled_dot_product_attention(query, key, value, attention_mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    """T_theta, over the tokens s_0, a_0, s_1, a_1, ... Attention is causal, and stays within an episode."""

    def __init__(self, inputs: int, actions: int, outputs: int, length: int, width: int = WIDTH) -> None:
        super().__init__()
        self.state_token = Linear(inputs, width)
        self.action_token = nn.Sequential(Linear(actions, width), nn.LayerNorm(width), nn.GELU())
        self.positions = nn.Parameter(POSITION_STD * torch.randn(2 * length, width))
        self.blocks = nn.ModuleList(Block(width, HEADS) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(width), Linear(width, width), nn.GELU(), Linear(width, outputs))

    def forward(self, state: Tensor, action: Tensor, is_first: Tensor, at_action: bool) -> Tensor:
        """Map state and action (B, T, ...) to (B, T, outputs), read at a_t's token if at_action, else at s_t's."""
        tokens = torch.stack([self.state_token(state), self.action_token(action)], 2)  # (B, T, 2, width)
        x = tokens.flatten(1, 2) + self.positions  # (B, 2T, width)
        episode = is_first.cumsum(1).repeat_interleave(2, 1)  # (B, 2T): each token's episode index
        attention_mask = (episode[:, None, :, None] == episode[:, None, None, :]).tril()  # (B, 1, 2T, 2T)
        for block in self.blocks:
            x = block(x, attention_mask)
        return self.head(x[:, 1::2] if at_action else x[:, 0::2])


def barlow_twins(prediction: Tensor, target: Tensor, valid: Tensor, redundancy_scale: float) -> Tensor:
    """L_NE between prediction and target (N, E), over the rows where valid (N,) is true. Computed in float32."""
    count = valid.sum().clamp(min=1)
    valid = valid[:, None]  # masking, unlike indexing, keeps the shapes static

    def standardize(x: Tensor) -> Tensor:
        mean = (x * valid).sum(0) / count
        x = (x - mean) * valid
        variance = x.square().sum(0) / (count - 1).clamp(min=1)  # by N - 1 here and N in C, as in the authors' code
        return x / (variance.clamp(min=MIN_VARIANCE).sqrt() + EPSILON)

    with torch.autocast(prediction.device.type, enabled=False):
        c = standardize(prediction.float()).T @ standardize(target.float()) / count  # C, (E, E)
    diagonal = torch.eye(len(c), dtype=torch.bool, device=c.device)
    losses = torch.where(diagonal, (1 - c).square(), redundancy_scale * c.square())
    return losses.sum(1).sum()  # summing by row first reduces the rounding error


class Agent(common.Agent):
    args: Args

    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        size = self.size
        self.encoder = common.Encoder(size)
        self.projector = Linear(size.features, size.embed, bias=False) if args.projector else nn.Identity()
        if args.transformer:
            inputs = size.embed if args.projector else size.features
            self.transformer = Transformer(inputs, actions.width, size.embed, args.batch_length)
        self.scales["ne"] = args.ne_scale

    @common.compiled
    def encode(self, image: Tensor) -> Tensor:
        """e_t = f_enc(x_t)."""
        return self.encoder(image / 255)

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        state, _ = self.rssm.observe(state, self.encode(obs.image), obs.prev_action, obs.is_first)
        return state

    def predict(self, batch: Batch, features: Tensor) -> Tensor:
        """Predict e_t+1 (B, T, E) from features s_<=t (B, T, F) and batch's a_<=t; with --no-next-step, predict e_t."""
        x = self.projector(features)
        if not self.args.transformer:
            return x
        action = batch.prev_action[:, 1:].clamp(-1, 1)  # a_t, the action taken from s_t
        action = F.pad(action, (0, 0, 0, 1))  # the last action is unknown; no prediction in the loss reads it
        return self.transformer(x, action, batch.is_first, at_action=self.args.next_step)

    def world_loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        embed = common.in_parts(self.encode, batch.image)  # equals self.encode(batch.image): (B, T, E)
        noise = common.uniform(batch, common.LATENTS)  # (B, T, LATENTS), for sampling z
        inputs = embed, batch.prev_action, batch.is_first, noise
        states, posterior = common.scan(self, self.rssm.observe, batch.start, *inputs)  # a loop over t
        features = self.rssm.get_features(states)
        losses, metrics = self.terms(batch, features, posterior, embed.detach())  # the target is sg(e)
        return states, losses, metrics

    @common.compiled
    def terms(self, batch: Batch, features: Tensor, posterior: Tensor, target: Tensor) -> tuple[Terms, Terms]:
        """Return the loss terms of L_wm and metrics; target is (B, T, E). Scaled, dyn and rep are beta_kl L_kl."""
        dyn, rep, entropies = common.kl_losses(posterior, self.rssm.prior(features), self.args.free_nats)
        prediction = self.predict(batch, features)
        valid = torch.ones_like(batch.is_first)
        if self.args.next_step:  # pair the prediction at t with e_t+1
            prediction = prediction[:, :-1]
            target = target[:, 1:]
            valid = ~batch.is_first[:, 1:]  # exclude pairs that span a reset
        ne = barlow_twins(prediction.flatten(0, 1), target.flatten(0, 1), valid.flatten(), self.args.redundancy_scale)
        losses = {
            "ne": ne,
            "rew": self.reward.loss(self.reward(features), batch.reward),
            "con": common.continue_loss(self.cont(features), batch.is_terminal, self.args.discount),
            "dyn": dyn,
            "rep": rep,
        }
        return losses, entropies


def main() -> None:
    args = common.parse(Args)
    if args.eval_only:
        return common.watch(args, Agent)  # evaluate the checkpoint in --run-dir
    with common.Run(args, Agent) as run:
        while not run.finished:
            obs = run.observe()
            run.envs.send(run.act(obs))  # on a GPU, the environments step while the updates run
            run.replay.add(obs, run.policy.state)
            for _ in range(run.updates_due()):
                run.update()  # common.Agent.update: sample, loss, backward pass, optimizer step
            run.evaluate()
            run.log_and_save()


if __name__ == "__main__":
    main()
