"""Loads a run of any script or fork, and collects new episodes."""

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from three_dreamers.args import DMC_EPISODE_LENGTH
from three_dreamers.cli import resolve_backgrounds
from three_dreamers.commands import check_memory, find_script, import_script
from three_dreamers.config import read_config
from three_dreamers.envs.vector import Wrap

WORKING_COPIES = 3  # of a rollout, made by stacking and by conversion
UNTRAINED_STD = 0.9  # of a newly initialized actor's continuous actions
ACTION_CORRELATIONS = (0.0, 0.5, 0.8, 0.95)  # white noise alone hardly moves a body


def import_world_model(name: str) -> ModuleType:
    script = import_script(name)
    if script.Agent.world_loss is common.Agent.world_loss:
        common.fail(f"{Path(name).stem}.py has no world model, as its Agent defines no world_loss")
    return script


def load_run(run_dir: Path) -> tuple[common.Agent, common.Args]:
    """Return the frozen agent and its settings. If the run's script is not found, import the copy in `run_dir`."""
    run_dir = run_dir.expanduser()
    config = read_config(run_dir)
    name = config["script"]
    if not find_script(name):
        name = str(run_dir / config["history"][-1]["source"] / f"{name}.py")
        sys.dont_write_bytecode = True  # leave run_dir unmodified
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # the environments' workers import the script too
        print(f"Importing {name}")
    script = import_world_model(name)
    agent, args = common.load(run_dir, script.Agent, script.Args)
    return agent.requires_grad_(False), args


def replace_backgrounds(args: common.Args, backgrounds: str | None) -> common.Args:
    """Return validated `args` with `backgrounds`, unless that is None. "none" also removes a level's videos."""
    args = dataclasses.replace(args, eval_backgrounds=None)  # unused here, so they need not exist
    if backgrounds is not None:
        args.backgrounds = resolve_backgrounds(backgrounds)
    if args.backgrounds == "none" and args.uses_distractor("videos"):
        args.distractors = tuple(name for name in args.distractors if name != "videos")
        if not args.distractors:
            args = dataclasses.replace(args, distraction="none", distractors=common.Args.distractors, dynamic=True)
    args.check_distraction()
    return args


def check_rollout_memory(args: common.Args, step_count: int, flags: str) -> None:
    """Raise UserError, naming `flags`, if `step_count` frames and states and their working copies exceed the limit."""
    step_bytes = 3 * args.image_size**2 + 4 * args.model_size.state
    check_memory(WORKING_COPIES * step_count * step_bytes, flags)


def get_episode_length(args: common.Args) -> int:
    """Return the number of agent steps in a dm_control episode."""
    return math.ceil(DMC_EPISODE_LENGTH / args.action_repeat)


def sample_random_action(count: int, actions: common.Actions) -> Tensor:
    """Return (count, A) actions, distributed as an untrained actor's."""
    if actions.discrete:
        return F.one_hot(torch.randint(actions.width, (count,)), actions.width).float()
    return UNTRAINED_STD * torch.randn(count, actions.width)


class SmoothRandomPolicy:
    """AR(1) random actions for `count` environments, which cycle through `correlations`."""

    def __init__(self, count: int, actions: common.Actions, correlations: Sequence[float] = ACTION_CORRELATIONS):
        if actions.discrete:
            common.fail("smooth random actions need a continuous action space")
        self.actions = actions
        self.correlation = torch.tensor([correlations[index % len(correlations)] for index in range(count)])[:, None]
        self.action = sample_random_action(count, actions)

    def __call__(self, obs: common.Obs) -> Tensor:
        noise = sample_random_action(len(self.action), self.actions)
        self.action = self.correlation * self.action + (1 - self.correlation**2).sqrt() * noise
        return self.action


def roll_out(envs: common.Envs, policy: Callable[[common.Obs], Tensor] | None, steps: int) -> Generator[common.Obs]:
    """Yield `steps` observations, each after `policy` (None is random) has acted on it. Then close `envs`."""
    with contextlib.closing(envs):
        for _ in range(steps):
            obs = envs.receive()
            envs.send(policy(obs) if policy else sample_random_action(envs.count, envs.actions))
            yield obs


def collect_states(
    agent: common.Agent, args: common.Args, count: int, steps: int, wrap: Wrap | None = None
) -> tuple[common.Obs, Tensor]:
    """Return observations and states as (count, steps, ...), from seeds that training and evaluation did not use."""
    policy = common.Policy(agent, count)
    envs = common.Envs(dataclasses.replace(args, workers=None), count, wrap=wrap)
    observations = []
    states = []
    for obs in roll_out(envs, policy, steps):
        observations.append(obs)
        states.append(policy.state.to("cpu", copy=True))
    return common.Obs.stack(observations, 1), torch.stack(states, 1)
