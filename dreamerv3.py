"""DreamerV3 (Hafner et al., 2023): learn a world model by reconstructing images, and a policy in its imagination."""

import dataclasses

import torch
from torch import Tensor

import common
from common import Batch, Obs, Terms

CONTEXT_FRAMES = 5  # observed before the open-loop prediction starts


@dataclasses.dataclass
class Args(common.Args):
    rec_scale: float = 1.0
    """scale of the image loss; 0 leaves the world model with no representation objective"""

    def check(self) -> None:
        super().check()
        self.require("rec_scale", at_least=0)


class Agent(common.Agent):
    def __init__(self, args: Args, actions: common.Actions) -> None:
        super().__init__(args, actions)
        self.encoder = common.Encoder(self.size)
        self.decoder = common.Decoder(self.size)
        self.scales["image"] = args.rec_scale

    @common.compiled
    def encode(self, image: Tensor) -> Tensor:
        return self.encoder(image / 255)

    def observe(self, state: Tensor, obs: Obs) -> Tensor:
        state, _ = self.rssm.observe(state, self.encode(obs.image), obs.prev_action, obs.is_first)
        return state

    def world_loss(self, batch: Batch) -> tuple[Tensor, Terms, Terms]:
        embed = common.in_parts(self.encode, batch.image)  # equals self.encode(batch.image): (B, T, E)
        noise = common.uniform(batch, common.LATENTS)  # (B, T, LATENTS), for sampling z
        inputs = embed, batch.prev_action, batch.is_first, noise
        states, posterior = common.scan(self, self.rssm.observe, batch.start, *inputs)  # Eq. 1, in a loop over t
        losses, metrics = self.terms(batch, self.rssm.get_features(states), posterior)
        return states, losses, metrics

    @common.compiled
    def terms(self, batch: Batch, features: Tensor, posterior: Tensor) -> tuple[Terms, Terms]:
        """Eq. 3. Return the loss terms (B, T) and metrics, from features (B, T, F) and the posterior's logits."""
        dyn, rep, entropies = common.kl_losses(posterior, self.rssm.prior(features), self.args.free_nats)
        losses = {
            "image": common.image_loss(self.decoder(features), batch.image / 255),
            "rew": self.reward.loss(self.reward(features), batch.reward),
            "con": common.continue_loss(self.cont(features), batch.is_terminal, self.args.discount),
            "dyn": dyn,
            "rep": rep,
        }
        return losses, entropies

    def pictures(self, episode: Obs, states: Tensor) -> dict[str, common.Picture]:
        """Return a video of the open-loop prediction: after CONTEXT_FRAMES, the model gets only episode's actions."""
        imagined_states = list(states[:CONTEXT_FRAMES, None])
        for action in episode.prev_action[CONTEXT_FRAMES:, None]:
            imagined_states.append(self.rssm.imagine(imagined_states[-1], action))
        target = episode.image / 255
        prediction = self.decoder(self.rssm.get_features(torch.cat(imagined_states)))
        error = (prediction - target + 1) / 2  # 0.5, which is gray, means no error
        return {"open_loop": {"frame": target, "prediction": prediction, "error": error}}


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
