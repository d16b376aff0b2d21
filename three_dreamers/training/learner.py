"""Executing common.Agent.update: compiled, as a CUDA graph, and with the current loss scales and learning rates."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from three_dreamers.console import fail, print_message
from three_dreamers.data import Batch, Terms
from three_dreamers.hardware import keep_freed_memory
from three_dreamers.ops.compile import CudaGraphRunner, dry_run, enable_compile
from three_dreamers.optimizer import LaProp
from three_dreamers.parameters import copy_model, get_top_level_modules, move_to_device
from three_dreamers.rng import RngState, RngStream, derive_seed
from three_dreamers.snapshot import snapshot_replay
from three_dreamers.training.checkpoint import apply_adjustments
from three_dreamers.training.checks import ChangeDetector, check_loss, peek_batch
from three_dreamers.training.logger import MetricAccumulator

if TYPE_CHECKING:
    from common import Agent, Args, Replay


class Learner:
    def __init__(self, agent: Agent, replay: Replay, args: Args) -> None:
        self.agent = agent
        self.replay = replay
        self.args = args
        self.compile = args.compile
        self.device = agent.device
        self.optimizer = LaProp(agent, args.learning_rate, agent.dtype)
        self.metrics = MetricAccumulator()
        self.runner = CudaGraphRunner(self.run_update, self.device, args.capture)
        self.replay_on_device = replay.device == self.device
        self.change_detector = ChangeDetector(agent, replay)
        self.graph_key: object = None  # what the CUDA graph treats as constant
        self.initial_settings = self.get_adjustable_settings()
        self.scale_names = set(agent.scales)
        self.update_count = 0  # optimizer.count, on the host
        self.varying_scales: Terms = {}  # on the device, so that they can change under a CUDA graph
        self.rebind()
        self.apply_schedules()
        if self.device.type == "cpu":
            keep_freed_memory()

    def update(self) -> None:
        self.rebind()
        self.apply_schedules()
        is_first_update = not self.metrics.tags
        if is_first_update:
            self.prepare_update()
        with enable_compile(self.compile, self.device.type), self.substitute_scales():
            if self.replay_on_device:
                self.runner({})
            else:
                batch, slots = self.replay.sample()
                staged = self.runner(batch.fields())
                self.replay.write_back(slots, staged.states.cpu())
                self.replay.update_priorities(slots, {name: loss.cpu() for name, loss in staged.losses.items()})
        self.metrics.count += 1
        self.update_count += 1
        with torch.no_grad():
            self.agent.after_update(self.optimizer.weights)
        if is_first_update:
            self.warn_unused_modules()

    def prepare_update(self) -> None:
        """Check the loss and compile the update, on copies of the agent. If the compiler fails, updates run eagerly."""
        with RngState(derive_seed(self.args.seed, RngStream.SETUP), self.device):
            batch = peek_batch(self.replay).map(lambda field: field.to(self.device))
            check_loss(self.agent, batch)
            if self.compile:
                with self.substitute_scales():
                    agent = copy_model(self.agent)
                replay = cast("Replay", StagedReplay(batch.fields()))
                self.compile = dry_run(lambda: agent.update(replay, LaProp(agent, 0, agent.dtype)), self.device)

    def run_update(self, batch_fields: Terms) -> StagedReplay:
        staged = StagedReplay(batch_fields)
        replay = self.replay if self.replay_on_device else cast("Replay", staged)
        self.metrics.add(self.agent.update(replay, self.optimizer))
        return staged

    def rebind(self) -> None:
        """Make the optimizer and the CUDA graph use the tensors that the agent and the replay have now."""
        self.snapshot = self.change_detector.check()
        if (self.snapshot.get_bindings(), self.args.total_timesteps) != self.graph_key:
            for tensor in snapshot_replay(self.replay).tensors.values():
                tensor.data = tensor.data.to(self.replay.device)
            move_to_device(self.agent, self.device)  # a new module or tensor may be on the CPU
            self.graph_key = self.snapshot.get_bindings(), self.args.total_timesteps
            self.optimizer.bind_parameters()
            self.runner.reset()

    def apply_schedules(self) -> None:
        """Copy this update's learning rates, and the loss scales that vary, to the device."""
        rates = {name: self.evaluate_schedule(rate, f'self.rates["{name}"]') for name, rate in self.agent.rates.items()}
        learning_rates = self.evaluate_schedule(self.args.learning_rate, "args.learning_rate"), rates
        if learning_rates != self.optimizer.learning_rates:
            self.optimizer.set_learning_rates(*learning_rates)
        if changed := self.agent.scales.keys() ^ self.scale_names:
            fail(f'self.scales["{changed.pop()}"] was added or deleted during the run; its keys are the loss terms')
        for name, scale in self.agent.scales.items():
            is_constant = isinstance(scale, Tensor) or scale == self.initial_settings["scales"].get(name)
            if name not in self.varying_scales and not is_constant:
                self.varying_scales[name] = torch.zeros((), device=self.device)
                self.runner.reset()
            if name in self.varying_scales:
                self.varying_scales[name].fill_(self.evaluate_schedule(scale, f'self.scales["{name}"]'))

    def evaluate_schedule(self, schedule: Any, name: str) -> float:
        value = float(schedule(self.update_count) if callable(schedule) else schedule)
        if not math.isfinite(value):
            fail(f"{name} is {value} at update {self.update_count}; it must be finite")
        return value

    @contextlib.contextmanager
    def substitute_scales(self) -> Iterator[None]:
        scales = self.agent.scales
        self.agent.scales = scales | self.varying_scales
        try:
            yield
        finally:
            self.agent.scales = scales

    def get_adjustable_settings(self) -> dict[str, Any]:
        """Return what a fork may change between updates, other than tensors."""
        return {
            "scales": {name: float(x) for name, x in self.agent.scales.items() if isinstance(x, numbers.Real)},
            "rates": {name: float(x) for name, x in self.agent.rates.items() if isinstance(x, numbers.Real)},
            "args": {"learning_rate": float(self.args.learning_rate)},
            "requires_grad": {name: param.requires_grad for name, param in self.agent.named_parameters()},
        }

    def get_adjustments(self) -> dict[str, Any]:
        """Return the adjustable settings that differ from their initial values. None marks a deleted one."""
        adjustments = {}
        for group, current in self.get_adjustable_settings().items():
            initial = self.initial_settings[group]
            changed = [name for name in current | initial if current.get(name) != initial.get(name)]
            adjustments[group] = {name: current.get(name) for name in changed}
        return adjustments

    def load_state(self, optimizer_state: Terms, adjustments: dict[str, Any]) -> None:
        """Restore a checkpoint's optimizer state, and the result of get_adjustments."""
        apply_adjustments(self.agent, adjustments)
        self.rebind()
        self.optimizer.load_state_dict(optimizer_state)
        self.update_count = int(self.optimizer.count)

    def warn_unused_modules(self) -> None:
        trained = get_top_level_modules(self.optimizer.params.keys() - self.optimizer.unused_parameters)
        for name in get_top_level_modules(self.optimizer.unused_parameters):
            if name not in trained and (name not in ("actor", "critic") or "losses/policy" in self.metrics.tags):
                print_message(f"No loss trains {name}. If the actor's should, add it to self.actor_loss_trains.")

    def is_safe_to_save(self) -> bool:
        is_finite = all(param.isfinite().all() for param in self.agent.parameters())
        return is_finite and not self.metrics.find_non_finite() and not self.optimizer.step_in_progress


class StagedReplay:
    """Stands in for a replay on the host, which a CUDA graph can't access. It holds one update's data."""

    def __init__(self, batch_fields: Terms) -> None:
        self.batch_fields = batch_fields

    def sample(self) -> tuple[Batch, None]:
        return Batch.from_fields(self.batch_fields), None

    def write_back(self, slots: None, states: Tensor) -> None:
        self.states = states

    def update_priorities(self, slots: None, losses: Terms) -> None:
        self.losses = losses
