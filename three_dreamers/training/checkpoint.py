"""Loading a checkpoint and its agent: to resume, to evaluate, or to initialize another run."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from three_dreamers.cli import read_settings
from three_dreamers.config import read_config
from three_dreamers.console import fail
from three_dreamers.data import Actions, Terms
from three_dreamers.files import hash_contents, load_tensors
from three_dreamers.migrations import migrate_checkpoint, migrate_parameter_names
from three_dreamers.parameters import get_top_level_modules, register_tensor_attributes, select_names
from three_dreamers.training.run_directory import check_config_unedited

if TYPE_CHECKING:
    from common import Agent, Args

type Checkpoint = dict[str, Any]
type MakeAgent = Callable[..., Agent]

CRITIC_STATE_KEYS = ("slow_critic", "return_range")


def load_checkpoint(run_dir: Path) -> Checkpoint:
    checkpoint = migrate_checkpoint(load_tensors(run_dir / "checkpoint.pt"))
    check_config_unedited(run_dir, checkpoint.get("settings", {}))
    return checkpoint


def get_saved_step(checkpoint: Checkpoint) -> int:
    return min(checkpoint["progress"]["step"], checkpoint["total_timesteps"])  # as Trainer.step


def is_finished(checkpoint: Checkpoint, total_timesteps: int) -> bool:
    return checkpoint["progress"]["last_eval_step"] >= total_timesteps and not checkpoint["evaluating"]


def load(run_dir: str | Path, make_agent: MakeAgent, args_class: type[Args] | None = None) -> tuple[Any, Any]:
    """Return run_dir's agent, in float32 on the CPU, and its args. make_agent is the script's Agent class.

    The agent is in eval mode. args_class defaults to the Args of make_agent's module.
    """
    run_dir = Path(run_dir).expanduser()
    args_class = args_class or find_args_class(make_agent)
    args = args_class(**read_settings(run_dir, args_class))
    args.workers = 0  # workers would need a __main__ guard
    return load_agent(load_checkpoint(run_dir), make_agent, args), args


def find_args_class(make_agent: Any) -> type[Args]:
    """Return the Args beside make_agent, unless its constructor's annotation names an unrelated or narrower class."""
    annotated = typing.get_type_hints(make_agent.__init__).get("args")
    module_args = getattr(sys.modules[make_agent.__module__], "Args", None)
    if module_args and issubclass(module_args, annotated or object):
        return module_args
    return annotated or fail("common.load needs the script's Args as its third argument")


def build_agent(
    make_agent: MakeAgent, args: Args, actions: Actions, extras: dict[str, tuple[int, ...]], dtype: torch.dtype
) -> Agent:
    """Construct an agent that computes in dtype. If make_agent has an extras parameter, it gets the extras' shapes."""
    options = {"extras": extras} if "extras" in inspect.signature(make_agent).parameters else {}
    agent = make_agent(args, actions, **options)
    agent.dtype = dtype
    register_tensor_attributes(agent)
    return agent


def load_agent(checkpoint: Checkpoint, make_agent: MakeAgent, args: Args) -> Agent:
    agent = build_agent(make_agent, args, Actions(*checkpoint["actions"]), checkpoint.get("extras", {}), torch.float32)
    load_weights(agent, checkpoint["weights"], checkpoint.get("buffers"))
    apply_adjustments(agent, checkpoint.get("adjustments", {}))
    return agent.eval()


def apply_adjustments(agent: Agent, adjustments: dict[str, Any]) -> None:
    """Repeat on agent what a fork changed during the run: the result of Learner.get_adjustments."""
    for group, values in {"scales": agent.scales, "rates": agent.rates, "args": vars(agent.args)}.items():
        for name, value in adjustments.get(group, {}).items():
            values[name] = value
            if value is None:
                del values[name]
    for name, param in agent.named_parameters():
        param.requires_grad = adjustments.get("requires_grad", {}).get(name, param.requires_grad)


def load_weights(agent: Agent, weights: Terms, buffers: Terms | None = None) -> None:
    """Load the state dict weights, and the non-persistent buffers. A buffer that both lack keeps its value."""
    initial_buffers = {name: buffer for name, buffer in agent.named_buffers() if name in agent.state_dict()}
    weights = initial_buffers | migrate_parameter_names(weights, agent.state_dict())
    if mismatched := ", ".join(find_mismatched_modules(agent.state_dict(), weights)):
        fail(f"the checkpoint does not match this script's {mismatched}; the run's source/ has the code that wrote it")
    agent.load_state_dict(weights)
    for name, buffer in get_non_persistent_buffers(agent).items():
        if buffers and name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])


def get_non_persistent_buffers(agent: Agent) -> Terms:
    state = agent.state_dict()
    return {name: buffer for name, buffer in agent.named_buffers() if name not in state}


def find_mismatched_modules(model_state: Terms, checkpoint_state: Terms) -> list[str]:
    """Return the top-level modules with a tensor that only one of the state dicts has, or that differs in shape."""
    shared = model_state.keys() & checkpoint_state.keys()
    matching = {name for name in shared if model_state[name].shape == checkpoint_state[name].shape}
    return get_top_level_modules(name for name in model_state | checkpoint_state if name not in matching)


def init_from(agent: Agent, run_dir: Path, prefixes: Sequence[str]) -> tuple[str, str]:
    """Load the submodules in prefixes, or all, from run_dir. Return a summary and a digest of what was loaded."""
    read_config(run_dir)  # rejects a directory that is no run, or that has a later format
    checkpoint = load_checkpoint(run_dir)
    model_state = agent.state_dict()
    del model_state["update_count"]  # the new run counts from 0
    checkpoint_state = migrate_parameter_names(checkpoint["weights"], model_state)
    modules = get_top_level_modules(model_state)

    prefixes = prefixes or modules
    if "critic" in prefixes:
        prefixes = list(dict.fromkeys([*prefixes, *(name for name in CRITIC_STATE_KEYS if name in modules)]))
    expected = {name: model_state[name] for name in select_names(model_state, prefixes, "--init-parts")}
    loaded = {name: checkpoint_state[name] for name in expected if name in checkpoint_state}
    if mismatched := ", ".join(find_mismatched_modules(expected, loaded)):
        matching = [name for name in modules if name not in find_mismatched_modules(model_state, checkpoint_state)]
        fail(f"--init-from {run_dir} has no matching {mismatched}; try --init-parts {' '.join(matching)}")
    agent.load_state_dict(loaded, strict=False)

    summary = f"{', '.join(prefixes)} from {run_dir} at step {get_saved_step(checkpoint):,}"
    if untouched := [name for name in modules if name not in get_top_level_modules(loaded)]:
        summary += f"; new: {', '.join(untouched)}"
    return summary, hash_contents(tensor.float().numpy().tobytes() for tensor in loaded.values())
