"""Acting, and running evaluation episodes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from three_dreamers.console import make_progress_bar, print_message
from three_dreamers.data import Obs, Terms, reset
from three_dreamers.envs.vector import VectorEnv
from three_dreamers.ops.compile import CudaGraphRunner
from three_dreamers.parameters import copy_model, move_to_device, use_eval_mode
from three_dreamers.rng import RngState, RngStream, derive_seed
from three_dreamers.snapshot import snapshot_agent
from three_dreamers.training.checkpoint import load_weights
from three_dreamers.training.checks import ADJUSTABLE_PATH
from three_dreamers.video import save_video

if TYPE_CHECKING:
    from collections.abc import Callable

    from common import Agent, Args
    from three_dreamers.envs.backgrounds import Backgrounds
    from three_dreamers.training.logger import Logger

MAX_EVAL_ENVS = 16
MAX_VIDEO_STEPS = 500  # of the first episode, in the policy video
MAX_MODEL_VIDEO_STEPS = 64  # of the first episode, passed to Agent.pictures
PROGRESS_BAR_DELAY_SECONDS = 5


class Policy:
    """Maps an Obs of envs environments to actions (N, A), with agent's current parameters and in eval mode.

    It keeps each environment's state and the memory of Agent.select_action, to which it passes evaluating.
    """

    def __init__(self, agent: Agent, envs: int = 1, capture: bool = True, evaluating: bool = True) -> None:
        self.agent = agent
        self.evaluating = evaluating
        self.state = torch.zeros(envs, agent.size.state, dtype=agent.dtype, device=agent.device)
        self.memory = torch.zeros(envs, agent.memory_size, device=agent.device)
        self.runner = CudaGraphRunner(self.act, agent.device, capture)
        self.graph_key: object = None  # what the CUDA graph treats as constant

    def __call__(self, obs: Obs) -> Tensor:
        if self.state.is_cuda:
            self.reset_stale_graph()
        return self.runner(obs.fields()).to("cpu", copy=True)

    def reset_stale_graph(self) -> None:
        snapshot = snapshot_agent(self.agent)
        attributes = {path: x for path, x in snapshot.attributes.items() if not ADJUSTABLE_PATH.fullmatch(path)}
        if (snapshot.get_bindings(), attributes) != self.graph_key:
            move_to_device(self.agent, self.state.device)  # a new module may be on the CPU
            self.graph_key = snapshot.get_bindings(), attributes
            self.snapshot = snapshot
            self.runner.reset()

    @torch.no_grad()
    def act(self, fields: Terms) -> Tensor:
        obs = Obs.from_fields(fields)
        with self.agent.autocast(), use_eval_mode(self.agent):
            self.state.copy_(self.agent.observe(self.state, obs))
            action, memory = self.agent.select_action(self.state, reset(self.memory, obs.is_first), self.evaluating)
        self.memory.copy_(memory)
        return action.float()


class Evaluator:
    """Runs episodes with a copy of the agent, one step per call, so that training can continue in between.

    It has its own random streams, so evaluation does not affect training. resume_count selects the environments' seeds.
    """

    policy: Policy

    def __init__(
        self,
        args: Args,
        resume_count: int = 0,
        backgrounds: Backgrounds | None = None,
        poll_callback: Callable[[], None] = lambda: None,
    ) -> None:
        self.args = args
        self.poll_callback = poll_callback
        env_count = min(args.eval_episodes, MAX_EVAL_ENVS)
        seed = derive_seed(args.seed, RngStream.EVALUATION_ENVS, resume_count)
        self.envs = VectorEnv(
            args, env_count, seed, backgrounds=backgrounds, poll_callback=poll_callback, blocking=False
        )
        self.episodes_remaining = np.zeros(env_count, int)  # by environment

    @property
    def busy(self) -> bool:
        return bool(self.episodes_remaining.any())

    def start(self, agent: Agent, step: int, weights: Terms | None = None) -> None:
        """Start to evaluate agent as it is at this environment step, or with the state dict weights."""
        self.agent = copy_model(agent).eval().to(agent.device)
        if weights:
            load_weights(self.agent, weights)
        if hasattr(self, "policy"):
            del self.policy.runner  # break the reference cycle, so that the previous copy is freed now
        self.policy = Policy(self.agent, self.envs.count, self.args.capture)
        self.rng_state = RngState(derive_seed(self.args.seed, RngStream.EVALUATION_ACTIONS, step), self.agent.device)
        self.episodes_remaining = np.bincount(np.arange(self.args.eval_episodes) % self.envs.count)
        self.returns: list[float] = []
        self.recorded_steps: list[Obs] = []
        self.recorded_states: list[Tensor] = []

    def step(self) -> None:
        obs = self.envs.receive()
        with self.rng_state:
            action = self.policy(obs)
        recorded = self.recorded_steps
        if not recorded or (len(recorded) < MAX_VIDEO_STEPS and not recorded[-1].is_last):
            self.recorded_steps.append(obs.map(lambda field: field[0].clone()))
            self.recorded_states.append(self.policy.state[0].clone())
        ended = (self.episodes_remaining > 0) & obs.is_last.numpy()
        self.returns += self.envs.returns[ended].tolist()
        self.episodes_remaining -= ended
        if self.busy:
            self.envs.send(action, (self.episodes_remaining > 0).tolist())
        else:
            self.envs.restart()

    def finish(self) -> None:
        """Run the remaining steps."""
        with make_progress_bar(desc="evaluating", unit="step", delay=PROGRESS_BAR_DELAY_SECONDS, leave=False) as bar:
            while self.busy:
                self.poll_callback()
                self.step()
                bar.set_postfix_str(f"{len(self.returns)} of {self.args.eval_episodes} episodes", refresh=False)
                bar.update(self.args.action_repeat)

    def compute_score(self) -> tuple[float, float]:
        """Return the mean and the sample standard deviation of the returns. The latter is 0 for one episode."""
        std = np.std(self.returns, ddof=1) if len(self.returns) > 1 else 0
        return float(np.mean(self.returns)), float(std)

    def log_results(self, log: Logger, tag: str, step: int, video_directory: Path) -> None:
        """Print and log the finished evaluation's score under tag, and save and log its videos."""
        mean, std = self.compute_score()
        log.add(step, {f"{tag}/return": mean, f"{tag}/return_std": std})
        message = f"step {step:,}: evaluation return {mean:.1f} ± {std:.1f}"
        print_message(message if tag == "eval" else f"{message} on --eval-backgrounds")
        suffix = "" if tag == "eval" else f"-{tag}"
        for name, path in self.save_videos(video_directory, f"{step}{suffix}").items():
            log.add_gif(step, f"pictures/{name}{suffix}", path)

    @torch.no_grad()
    def save_videos(self, directory: Path, suffix: str) -> dict[str, Path]:
        """Save the first episode and the agent's own videos of it. Return the GIFs' paths, by name."""
        episode = Obs.stack(self.recorded_steps)
        first_steps = episode.map(lambda field: field[:MAX_MODEL_VIDEO_STEPS].to(self.agent.device))
        with self.rng_state, self.agent.autocast():
            model_videos = self.agent.pictures(first_steps, torch.stack(self.recorded_states[:MAX_MODEL_VIDEO_STEPS]))
        videos = {"policy": episode.image / 255, **model_videos} if self.args.uses_pixels else model_videos
        return {name: save_video(directory, f"{name}-{suffix}", video) for name, video in videos.items()}
