"""Detecting what a fork has changed on its agent or its replay.

An in-place change to a tensor needs no action. Replacing a tensor requires rebinding the optimizer and recapturing the
CUDA graphs. A change to a Python value can't be applied: graphs treat it as a constant, and checkpoints omit it.
"""

import collections
import functools
import logging
import numbers
import pickle
import random
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions.utils import lazy_property

from three_dreamers.data import Terms
from three_dreamers.parameters import is_reparametrized

MODULE_INTERNALS = vars(nn.Module()).keys() - {"training", "_forward_hooks", "_forward_pre_hooks"}
GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
SCALARS = int, float, str, bytes, type(None), type, torch.dtype, logging.Logger, types.ModuleType, numbers.Real
CAPTURED_MODULE = "a module that a function refers to"


class Snapshot(NamedTuple):
    tensors: Terms  # by path. Holding them keeps their addresses from being reused
    attributes: dict[str, object]  # every other value, by path
    constants: tuple[Tensor, ...] = ()  # the tensors among those values, held for the same reason

    def get_bindings(self) -> list[tuple[int, int, bool]]:
        """Return a value that changes when a tensor is replaced, moved, frozen or unfrozen."""
        return [(id(tensor), tensor.data_ptr(), tensor.requires_grad) for tensor in self.tensors.values()]

    def get_shapes(self) -> dict[str, object]:
        return {path: (tuple(tensor.shape), tensor.dtype) for path, tensor in self.tensors.items()}


def snapshot_agent(agent: nn.Module) -> Snapshot:
    """Return agent's parameters and buffers as tensors. Any other tensor, as in a list, counts as an attribute."""
    tensors: dict[str, Tensor] = {}
    values = dict(flatten(get_class_attributes(agent), "type(agent)"))
    for path, module in agent.named_modules(prefix="agent", remove_duplicate=False):
        values[path] = type(module)
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                tensors[f"{path}.{name}"] = tensor
                if tensor._backward_hooks:
                    values[f"the number of hooks on {path}.{name}"] = len(tensor._backward_hooks)
        for name in vars(module).keys() - MODULE_INTERNALS:
            value = vars(module)[name]
            if type(value) is bool:  # most are the training flag or an empty dict of hooks, so those take a shortcut
                values[f"{path}.{name}"] = value
            elif not (type(value) is collections.OrderedDict and not value) and not is_cache(module, name):
                values.update(flatten(value, f"{path}.{name}"))
    values["the number of distinct parameters"] = len({id(x) for x in tensors.values() if type(x) is nn.Parameter})
    registered = set(map(id, tensors.values()))
    constants = {path: value for path, value in values.items() if isinstance(value, Tensor)}
    for path, value in constants.items():
        values[path] = "a buffer" if id(value) in registered else f"tensor {id(value):#x}, version {value._version}"
    return Snapshot(tensors, values, tuple(constants.values()))


def snapshot_replay(replay: object) -> Snapshot:
    """Return replay's tensors, including those nested in containers, and its other values."""
    values = dict(flatten(get_class_attributes(replay), "type(replay)"))
    for name in vars(replay).keys() - {"args", "core", "oldest_row", "row_count"}:
        values.update(flatten(vars(replay)[name], f"replay.{name}"))
    tensors = {path: value for path, value in sorted(values.items()) if isinstance(value, Tensor)}
    return Snapshot(tensors, {path: value for path, value in values.items() if path not in tensors})


def get_class_attributes(instance: object) -> dict[str, object]:
    """Return the data attributes of instance's class and its bases, other than torch's."""
    classes = [cls for cls in type(instance).__mro__[:-1] if not cls.__module__.startswith("torch.")]
    attributes = {name: value for cls in reversed(classes) for name, value in vars(cls).items()}
    return {name: x for name, x in attributes.items() if not name.startswith("__") and not hasattr(x, "__get__")}


def is_cache(owner: object, name: str) -> bool:
    """Return whether the attribute name of owner is computed from the others."""
    if isinstance(owner, nn.Module) and isinstance(vars(owner)[name], Tensor):
        return is_reparametrized(owner)
    is_lazy = isinstance(getattr(type(owner), name, None), functools.cached_property | lazy_property)
    return is_lazy or (isinstance(owner, nn.RNNBase) and name.startswith("_flat"))


def flatten(value: object, path: str, parents: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """Yield the path of each leaf in value, with the leaf if it is a tensor and else with a comparable copy."""
    if isinstance(value, SCALARS):
        yield path, value if value == value else "nan"
    elif isinstance(value, Tensor):
        yield path, value
    elif id(value) in parents:
        yield path, "a cycle"
    elif isinstance(value, nn.Module):
        yield from flatten(value.state_dict(keep_vars=True), path)
    elif isinstance(value, Mapping | list | tuple | collections.deque):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(item, f"{path}[{key!r}]", (*parents, id(value)))
    elif isinstance(value, (np.ndarray, *GENERATORS)):
        yield path, f"a {type(value).__name__} with hash {hash(pickle.dumps(value))}"
    elif isinstance(value, set):
        yield path, frozenset(value)
    elif isinstance(value, types.FunctionType):
        yield path, repr(value)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if isinstance(cell.cell_contents, nn.Module):
                yield f"{path}.{name}", CAPTURED_MODULE
            else:
                yield from flatten(cell.cell_contents, f"{path}.{name}", (*parents, id(value)))
    elif isinstance(value, types.MethodType):
        yield path, value.__func__
    elif isinstance(value, functools.partial):
        yield from flatten((value.func, value.args, value.keywords), path, parents)
    elif hasattr(value, "__dict__") and type(value).__module__ != "builtins":
        yield path, type(value)
        for name, item in vars(value).items():
            if not is_cache(value, name):
                yield from flatten(item, f"{path}.{name}", (*parents, id(value)))
    else:
        yield path, repr(value)


def describe_change(before: Mapping[str, object], after: Mapping[str, object]) -> str | None:
    """Describe the first entry that differs between before and after, or return None."""
    if before == after:
        return None
    path = next(path for path in [*after, *before] if before.get(path, "unset") != after.get(path, "unset"))
    return f"{path} changed from {before.get(path, 'unset')} to {after.get(path, 'unset')}"
