"""Selecting, freezing and soft-updating parameters by submodule name, such as "encoder" or "rssm.prior_net"."""

import contextlib
import copy
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from three_dreamers.console import fail
from three_dreamers.data import Terms


def get_top_level_modules(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.split(".")[0] for name in names))


def select_names(names: Collection[str], prefixes: Collection[str], caller: str) -> list[str]:
    """Return the names under any of prefixes. Raise UserError, naming caller, for a prefix that matches none."""
    selected = set()
    for prefix in prefixes:
        start = prefix + "." if prefix else ""
        matches = [name for name in names if name == prefix or name.startswith(start)]
        if not matches:
            modules = ", ".join(get_top_level_modules(names))
            fail(f"{caller} names {prefix}, which is no submodule of the agent; it has {modules}")
        selected.update(matches)
    return [name for name in names if name in selected]


@contextlib.contextmanager
def freeze_parameters(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Set requires_grad to False on parameters inside the block. Gradients still flow through them to the inputs."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def freeze_modules(model: nn.Module, prefixes: Collection[str]) -> contextlib.AbstractContextManager[None]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return freeze_parameters(parameters[name] for name in select_names(parameters, prefixes, "self.world_loss_spares"))


def freeze_all_except(model: nn.Module, prefixes: Collection[str]) -> contextlib.AbstractContextManager[None]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = select_names(parameters, prefixes, "self.actor_loss_trains or self.critic_loss_trains")
    trained = {parameters[name] for name in names}
    return freeze_parameters(parameter for parameter in model.parameters() if parameter not in trained)


@contextlib.contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Call model.eval() for the block. Afterward each submodule has its previous mode, which may be eval too."""
    training_modules = [module for module in model.modules() if module.training]
    if training_modules:
        model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def move_to_device[Model: nn.Module](model: Model, device: torch.device) -> Model:
    """Equals model.to(device), but each buffer keeps its identity, so that other references to it stay valid."""
    if all(tensor.device == device for tensor in (*model.parameters(), *model.buffers())):
        return model  # model.to would still reallocate an RNN's weights
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    return model.to(device)


def copy_model[Model: nn.Module](model: Model) -> Model:
    """Equals copy.deepcopy(model), which fails on a reparametrized module's computed weight."""
    values = [value for module in model.modules() for value in vars(module).values()]
    memo = {id(x): x.detach().clone() for x in values if isinstance(x, torch.Tensor) and not x.is_leaf}
    return copy.deepcopy(model, memo)


def is_reparametrized(module: nn.Module) -> bool:
    """Return whether module computes its weight from other parameters, as with spectral_norm and weight_norm."""
    hook_modules = [type(hook).__module__ for hook in module._forward_pre_hooks.values()]
    return isinstance(module, ParametrizationList) or any(name.startswith("torch.nn.utils") for name in hook_modules)


def register_tensor_attributes(model: nn.Module) -> None:
    """Turn plain tensor attributes into buffers, so that they are moved and saved with model."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, torch.Tensor) and not value.requires_grad and not is_reparametrized(module):
                delattr(module, name)
                module.register_buffer(name, value)


def follow(target: nn.Module, weights: Terms, part: str, rate: float) -> None:
    """Soft-update (Polyak average) the target network: move it by rate toward the submodule named part in weights."""
    targets = dict(target.named_parameters())
    sources = [weights[f"{part}.{name}"] for name in targets]
    torch._foreach_lerp_(list(targets.values()), sources, rate)
