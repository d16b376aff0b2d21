"""Checks that turn a fork's silent mistakes into errors. They run on every device and in every precision."""

from __future__ import annotations

import dataclasses
import numbers
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from three_dreamers.console import UserError, fail
from three_dreamers.data import Batch
from three_dreamers.ops.scan import enable_scan_checks
from three_dreamers.parameters import copy_model
from three_dreamers.snapshot import CAPTURED_MODULE, Snapshot, describe_change, snapshot_agent, snapshot_replay

if TYPE_CHECKING:
    from common import Agent, Replay

ACTOR_CRITIC_TERMS = {"policy", "value", "repval"}  # a fork's loss may omit these
TRIAL_BATCH_SIZE = 2
ADJUSTABLE_PATH = re.compile(r"agent\.(scales\[.*|rates\[.*|args\.learning_rate|args\.total_timesteps)")


class ChangeDetector:
    """Compares an agent and a replay with their state at construction, which is what a resume would construct."""

    def __init__(self, agent: Agent, replay: Replay) -> None:
        self.agent = agent
        self.replay = replay
        self.initial = self.take_snapshot()
        self.initial_shapes = self.initial.get_shapes()
        unregistered = {f"tensor {id(x):#x}" for x in self.initial.constants if x.requires_grad}
        for path, value in self.initial.attributes.items():
            if isinstance(value, str) and value.partition(",")[0] in unregistered:
                fail(f"{path} requires gradients, but would not be trained or saved; use nn.Parameter or nn.ModuleList")
            if value is CAPTURED_MODULE and not ADJUSTABLE_PATH.fullmatch(path):
                fail(f"{path} is {value}, so evaluation's copy of the agent would use the original; use a method")

    def take_snapshot(self) -> Snapshot:
        """Exclude the numbers at an ADJUSTABLE_PATH, whose changes Learner applies."""
        agent = snapshot_agent(self.agent)
        replay = snapshot_replay(self.replay)
        attributes = {
            path: value
            for path, value in (agent.attributes | replay.attributes).items()
            if not (isinstance(value, numbers.Real) and ADJUSTABLE_PATH.fullmatch(path))
        }
        return Snapshot(agent.tensors | replay.tensors, attributes, agent.constants)

    def check_shapes(self, snapshot: Snapshot) -> None:
        if change := describe_change(self.initial_shapes, snapshot.get_shapes()):
            fail(
                f"{change} during the run, so no checkpoint would load. Create every parameter and buffer in "
                "__init__, and keep its shape and dtype"
            )

    def check(self) -> Snapshot:
        """Return a snapshot. Raise UserError for a change that a CUDA graph or a checkpoint would lose."""
        snapshot = self.take_snapshot()
        self.check_shapes(snapshot)
        if change := describe_change(self.initial.attributes, snapshot.attributes):
            if ADJUSTABLE_PATH.match(change):
                fail(f"{change} during the run. Only __init__ can add or replace a schedule, as no checkpoint has it")
            fail(
                f"{change} during the run, which CUDA graphs and checkpoints would ignore. Keep the value in a "
                "buffer that __init__ creates, or compute it from self.update_count"
            )
        return snapshot


def peek_batch(replay: Replay) -> Batch:
    """Return a batch, and leave replay's own tensors, such as its online cursor, unchanged."""
    tensors = [
        tensor.detach() for path, tensor in snapshot_replay(replay).tensors.items() if "replay.data[" not in path
    ]
    backups = [tensor.clone() for tensor in tensors]
    batch, _ = replay.sample()
    for tensor, backup in zip(tensors, backups, strict=True):
        tensor.copy_(backup)
    return batch


def check_loss(agent: Agent, batch: Batch) -> None:
    """Compute batch's loss once, eagerly and on a copy of agent, and check it."""
    batch = dataclasses.replace(batch, start=batch.start.float())
    try:
        run_trial(agent, batch.map(lambda field: field[:TRIAL_BATCH_SIZE]))  # saves time and memory
    except UserError:
        raise
    except Exception:  # the loss may depend on --batch-size
        run_trial(agent, batch)


def run_trial(agent: Agent, batch: Batch) -> None:
    trial_agent = copy_model(agent)
    trial_agent.dtype = torch.float32
    trial_agent.scales = {name: scale(0) if callable(scale) else scale for name, scale in agent.scales.items()}
    settings = {"self.scales": dict(trial_agent.scales), "self.rates": dict(trial_agent.rates)}
    with enable_scan_checks(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False), WriteDetector(trial_agent):
        states, losses, _ = trial_agent.loss(batch)

    if unscaled := losses.keys() - agent.scales.keys():
        fail(f"self.scales has no entry for the loss term {', '.join(sorted(unscaled))}")
    unused_scales = agent.scales.keys() - losses.keys() - ACTOR_CRITIC_TERMS
    for name in () if getattr(agent, "is_offline", False) else sorted(unused_scales):
        fail(f'self.scales["{name}"] has no loss term; delete it, or rename it to one of {", ".join(losses)}')
    if change := describe_change(settings, {"self.scales": trial_agent.scales, "self.rates": trial_agent.rates}):
        fail(f"{change} inside the loss, which a CUDA graph would ignore; use a schedule, or after_update")
    check_storable(agent, states.detach().flatten(0, 1), "world_loss")


class WriteDetector(TorchDispatchMode):
    """Raises UserError for an in-place operation on one of agent's trainable parameters."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.names = {x.untyped_storage().data_ptr(): name for name, x in agent.named_parameters() if x.requires_grad}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the trial is never compiled, and the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_in_place = function._schema.is_mutable and function._schema.arguments[0].is_write
        for tensor in tree_leaves(args[0]) if is_in_place else ():
            if name := self.names.get(tensor.untyped_storage().data_ptr()):
                fail(f"the loss modifies the parameter {name}, which under AMP is a copy; modify it in after_update")
        return function(*args, **(kwargs or {}))


def check_storable(agent: Agent, states: Tensor, source: str) -> None:
    """Raise UserError if replay can't store states (N, S), which the method named source returned."""
    if states.shape[-1] != agent.size.state:
        fail(f"{source} returns states of width {states.shape[-1]}, but the core's size.state is {agent.size.state}")
    if type(agent.rssm).pack_state.__qualname__ == "RSSM.pack_state" and states.isfinite().all():
        restored = agent.rssm.unpack_state(agent.rssm.pack_state(states))
        if not restored.float().allclose(states.float(), rtol=0.01, atol=0.01):
            fail(
                f"{source} returns states whose z is not one-hot, which common.RSSM can't store in replay; "
                "return a subclass of it from make_rssm"
            )


def check_deterministic_evaluation(agent: Agent) -> None:
    """Raise UserError if --eval-deterministic would bypass a fork's sample_action, or its actor has no mode."""
    overridden = {name for cls in type(agent).__mro__ if cls.__module__ != "common" for name in vars(cls)}
    uses_default = agent.args.eval_deterministic and "select_action" not in overridden
    if uses_default and ("sample_action" in overridden or not hasattr(agent.actor, "mode")):
        fail("--eval-deterministic calls actor.mode in place of this agent's sample_action; override select_action")
