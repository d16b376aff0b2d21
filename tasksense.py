"""TaskSense: DreamerV3 behind a stochastic spatial attention mask, which inverse dynamics steers toward the agent.

The paper's method comes first. Our additions are in the sections marked "Not in the paper"; --focus is off by default.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Batch, Obs, Terms

MLP_UNITS = 256  # of f_phi and g_psi
MLP_LAYERS = 3
TOP_FRACTIONS = 0.05, 0.1  # of the cells, shown in Figure 2


@dataclasses.dataclass
class Args(common.Args):
    lattice: int = 8
    """attention cells along each side of the image (Table 1); it must divide half of --image-size"""
    tau: float = 1.0
    """temperature of the Binary Concrete distribution (Table 1)"""
    sparse_scale: float = 0.1
    """scale of the sparsity loss (Table 1; with --focus, 200)"""
    inverse_scale: float = 1.0
    """scale of the inverse-dynamics loss (Table 1; with --focus, 1000)"""
    inverse_dynamics: bool = True
    """ablation: --no-inverse-dynamics removes the inverse-dynamics loss"""
    stochastic_attention: bool = True
    """ablation: with --no-stochastic-attention, training uses the mask's mean too"""
    attended_reconstruction: bool = True
    """ablation: with --no-attended-reconstruction, the decoder gets no mask and reconstructs the whole image"""

    # Not in the paper.
    initial_logit: float = 4.0
    """initial attention logit of every cell: theta is 0.98 at 4, and 0.5 at 0"""
    attention_rate: float = 4e-5
    """upper limit of the attention's learning rate; the default is the paper's learning rate (with --focus, 1e-4)"""
    mask_as_channel: bool = False
    """another reading of Eq. 7: the mask is an input channel of the decoder, which has to learn to apply it"""
    focus: bool = False
    """not in the paper: other loss scales and another sparsity loss, which drive theta to 0 on the background"""

    def check(self) -> None:
        super().check()
        self.require("lattice", "tau", above=0)
        self.require("sparse_scale", "inverse_scale", "attention_rate", at_least=0)
        if self.image_size // 2 % self.lattice:
            common.fail(f"--lattice {self.lattice} must divide {self.image_size // 2}, which is half of --image-size")

    def preset_defaults(self) -> dict[str, object]:
        return super().preset_defaults() | get_laptop_defaults(self)

    def implied_defaults(self) -> dict[str, object]:
        return super().implied_defaults() | (FOCUS_DEFAULTS if self.focus else {})


class Agent(common.Agent):
    args: Args

    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        self.attention = common.mlp(self.size.features, MLP_UNITS, MLP_LAYERS, args.lattice**2, scale=0)  # f_phi
        *_, output_bias = self.attention.parameters()
        torch.nn.init.constant_(output_bias, args.initial_logit)
        self.encoder = common.Encoder(self.size, channels=4)
        self.decoder = self.make_decoder()
        self.scales |= {"image": 1.0, "sparse": args.sparse_scale}  # Eq. 8
        if args.inverse_dynamics:
            self.inverse = common.mlp(self.size.embed, MLP_UNITS, MLP_LAYERS, actions.width)  # g_psi
            self.scales["inverse"] = args.inverse_scale  # Eq. 8
        self.rates["attention"] = min(args.attention_rate, args.learning_rate)

    def logits(self, state: Tensor, is_first: Tensor) -> Tensor:
        """Eq. 1, l_t = f_phi(SG(s_t-1)). Return image t's attention logits (N, cells) from state s_t-1 (N, S)."""
        return self.attention(common.reset(self.rssm.get_features(state), is_first).detach())

    def upsample_mask(self, mask: Tensor, image_size: int) -> Tensor:
        """Return m^up (..., image_size, image_size, 1) for mask (..., cells)."""
        lattice = self.args.lattice
        return common.upsample(mask.unflatten(-1, (lattice, lattice, 1)), image_size // lattice)

    def attend(self, image: Tensor, mask: Tensor) -> Tensor:
        """Return o^att = Concat(o * m^up, m^up), with four channels, for image in [0, 255] and mask (..., cells)."""
        ones = torch.ones_like(image[..., :1])
        return torch.cat([image / 255, ones], -1) * self.upsample_mask(mask, self.size.image)

    @common.compiled
    def step(
        self, state: Tensor, image: Tensor, action: Tensor, is_first: Tensor, noise: Tensor, mask_noise: Tensor
    ) -> tuple[Tensor, ...]:
        """One training step, from state s_t-1. Return s_t, z's logits, f_t, the attention logits and the mask m_t.

        The mask depends on s_t-1, so the encoder is inside the recurrence. Both noises are uniform.
        """
        logits = self.logits(state, is_first)
        if self.args.stochastic_attention:
            logistic = mask_noise.logit(eps=1e-7)  # ln u - ln(1 - u)
            mask = torch.sigmoid((logits + logistic) / self.args.tau)  # Eq. 2 and 3, a Binary Concrete sample
        else:
            mask = logits.sigmoid()
        embed = self.encoder(self.attend(image, mask))  # f_t
        state, posterior = self.rssm.observe(state, embed, action, is_first, noise)
        return state, posterior, embed, logits, mask

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        mask = self.logits(state, obs.is_first).sigmoid()  # acting uses the mean, m = theta
        embed = self.encoder(self.attend(obs.image, mask))
        state, _ = self.rssm.observe(state, embed, obs.prev_action, obs.is_first)
        return state

    def world_loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        noise = common.uniform(batch, common.LATENTS)  # (B, T, LATENTS), for sampling z
        mask_noise = common.uniform(batch, self.args.lattice**2)  # (B, T, cells), for sampling m
        inputs = batch.image, batch.prev_action, batch.is_first, noise, mask_noise
        two_pass = batch.image.is_cuda  # a second, batched encoder pass for the gradient is faster on a GPU only
        states, posterior, embed, logits, mask = common.scan(self, self.step, batch.start, *inputs, two_pass=two_pass)
        theta = logits.sigmoid()  # Eq. 1
        losses, metrics = self.terms(batch, self.rssm.get_features(states), posterior, embed, theta, mask)
        if self.args.focus:
            losses["sparse"] = self.focused_sparsity(batch, logits, losses)
        return states, losses, metrics

    @common.compiled
    def terms(
        self, batch: Batch, features: Tensor, posterior: Tensor, embed: Tensor, theta: Tensor, mask: Tensor
    ) -> tuple[Terms, Terms]:
        """Return the loss terms of Eq. 8, with DreamerV3's rew and con, and metrics. Inputs are (B, T, ...)."""
        dyn, rep, entropies = common.kl_losses(posterior, self.rssm.prior(features), self.args.free_nats)
        target = self.attend(batch.image, mask) if self.args.attended_reconstruction else batch.image / 255
        losses = {
            "image": common.image_loss(self.reconstruct(features, mask), target),  # Eq. 7; the target has no gradient
            "rew": self.reward.loss(self.reward(features), batch.reward),
            "con": common.continue_loss(self.cont(features), batch.is_terminal, self.args.discount),
            "dyn": dyn,  # with rep, this is Eq. 8's L_dyn
            "rep": rep,
            "sparse": theta.mean(-1),  # Eq. 4
        }
        if self.args.inverse_dynamics:
            predicted_action = self.inverse(embed[:, 1:] - embed[:, :-1].detach())  # Eq. 5
            action = batch.prev_action[:, 1:].clamp(-1, 1)  # Eq. 6's a_t is the action between the two images
            error = (predicted_action - action).square().sum(-1)  # Eq. 6
            valid = ~batch.is_first[:, 1:]  # exclude pairs that span a reset
            losses["inverse"] = (error * valid).sum() / valid.sum().clamp(min=1)
        return losses, entropies | {"charts/attention": theta.detach()}

    def reconstruct(self, features: Tensor, mask: Tensor) -> Tensor:
        """Return the mean of Eq. 7's p(o^att | s_t, SG(m_t)): decode features to an unmasked image, and apply mask."""
        if not self.args.attended_reconstruction:
            return self.decoder(features)
        if self.decoder.hint_side:  # --mask-as-channel
            return self.decoder(features, self.upsample_mask(mask.detach(), self.decoder.hint_side))
        return self.attend(255 * self.decoder(features), mask.detach())

    def attention_map(self, episode: Obs, states: Tensor) -> Tensor:
        """Return theta (T, cells) at each step of an evaluation episode, from its states (T, S)."""
        return self.logits(states.roll(1, 0), episode.is_first).sigmoid()  # s_t-1; is_first zeroes the first

    def pictures(self, episode: Obs, states: Tensor) -> dict[str, common.Picture]:
        """Return a video of Figure 2's panels, the encoder's input and its reconstruction."""
        frame = episode.image / 255
        theta = self.attention_map(episode, states)
        rank = theta.argsort(-1, descending=True).argsort(-1)  # 0 for the most attended cell
        highlight = self.upsample_mask(enhance_contrast(theta), self.size.image)
        panels = {"frame": frame, "attention": common.overlay(frame, highlight)}
        for fraction in TOP_FRACTIONS:
            top = rank < max(1, round(fraction * theta.shape[-1]))
            panels[f"top {fraction:.0%}"] = frame * self.upsample_mask(top, self.size.image)
        panels["attended"] = self.attend(episode.image, theta)[..., :3]
        panels["reconstruction"] = self.reconstruct(self.rssm.get_features(states), theta)[..., :3]
        return {"attention": panels}

    # ---- Not in the paper: --mask-as-channel and --focus -------------------------------------------------------------

    def make_decoder(self) -> common.Decoder:
        """Return DreamerV3's decoder; with --mask-as-channel, one that takes the mask and outputs four channels."""
        if not (self.args.mask_as_channel and self.args.attended_reconstruction):
            return common.Decoder(self.size)
        resolutions = 2 * self.size.grid, 4 * self.size.grid, 8 * self.size.grid  # of the stages that can take it
        condition_size = next(resolution for resolution in resolutions if resolution % self.args.lattice == 0)
        return common.Decoder(self.size, channels=4, hint_side=condition_size)

    def focused_sparsity(self, batch: Batch, logits: Tensor, losses: Terms) -> Tensor:
        """Return --focus's sparsity loss (B, T), which replaces Eq. 4, from logits (B, T, cells) and the other losses.

        It is a cross-entropy, whose gradient at a logit is theta - target. Unlike Eq. 4's, that does not saturate.
        """

        def cross_entropy(target: float) -> Tensor:
            targets = torch.full_like(logits, target)
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(-1)

        if not self.args.inverse_dynamics:
            return cross_entropy(THETA_TARGET_LOW)
        baseline_loss = batch.prev_action[:, 1:].clamp(-1, 1).var((0, 1)).sum()  # Eq. 6 for predicting the mean action
        inverse_beats_baseline = losses["inverse"] < (1 - MIN_EXPLAINED_VARIANCE) * baseline_loss
        sparsity = inverse_beats_baseline * cross_entropy(THETA_TARGET_LOW)  # before that, it would mask the agent too
        posterior_collapsed = losses["dyn"].mean() < self.args.free_nats + MIN_KL_MARGIN
        return torch.where(posterior_collapsed, cross_entropy(THETA_TARGET_HIGH), sparsity)


def enhance_contrast(theta: Tensor) -> Tensor:
    """For display, multiply theta (T, cells) by a factor from 0 at a frame's lowest logit to 1 at its highest."""
    logits = theta.logit(eps=1e-7)
    gap = logits.amax(-1, keepdim=True) - logits
    spread = gap.amax(-1, keepdim=True).clamp(min=1)  # a nearly uniform mask stays so
    return theta * (1 - gap / spread)


# ---- Not in the paper: the constants of --focus ----------------------------------------------------------------------

# Eq. 7 sums over 16,384 values and Eq. 6 over a few, so at Table 1's scales reconstruction dominates the gradient.
FOCUS_DEFAULTS = {"inverse_scale": 1000.0, "sparse_scale": 200.0, "attention_rate": 1e-4}
MIN_EXPLAINED_VARIANCE = 0.1  # fraction of the action variance that Eq. 5 must explain before sparsity is applied
MIN_KL_MARGIN = 2.0  # nats; below free_nats + MIN_KL_MARGIN the posterior counts as collapsed
THETA_TARGET_LOW = 0.02
THETA_TARGET_HIGH = 0.98  # the target while the posterior is collapsed


def get_laptop_defaults(args: Args) -> dict[str, object]:
    """Return what --preset laptop sets for this script: --focus, except on cartpole, where it lowers the return."""
    return {"focus": not args.env_id.startswith("cartpole_")} if args.preset == "laptop" else {}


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
