"""DreamerV3's optimizer: LaProp with adaptive gradient clipping (AGC) and a linear warm-up."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from three_dreamers.console import fail
from three_dreamers.data import Terms
from three_dreamers.ops.compile import compiled
from three_dreamers.ops.math import copy_all
from three_dreamers.parameters import is_reparametrized, select_names

AGC_CLIP = 0.3  # maximum ratio of a tensor's gradient norm to its own norm
AGC_MIN_NORM = 1e-3  # lower bound on that own norm
BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-20
ROW_SIZE = 256  # values in a row of the flat tables


class LaProp:
    """Trains model's parameters that require gradients. dtype is the one that cast_parameters casts to.

    Gradients and moments are in flat tables, where each parameter has its own rows, so a step takes few kernels.
    """

    def __init__(
        self, model: nn.Module, learning_rate: float, dtype: torch.dtype = torch.float32, warmup: int = 1000
    ) -> None:
        self.model = model
        self.dtype = dtype
        self.warmup = warmup
        self.device = next(model.parameters()).device
        self.count = torch.zeros((), dtype=torch.int64, device=self.device)  # completed steps
        self.params: dict[str, nn.Parameter] = {}
        self.unused_parameters: list[str] = []  # those that the latest loss did not depend on
        self.unfrozen_parameters: list[str] = []  # those that have no moments yet, though others have
        self.step_in_progress = False
        self.learning_rates: tuple[float, Mapping[str, float]] = learning_rate, {}  # set_learning_rates's arguments
        self.bind_parameters()

    def bind_parameters(self) -> None:
        """Look up model's parameters again, after one was replaced, frozen or unfrozen. Moments are kept by name."""
        self.weights = {name: param.data for name, param in self.model.named_parameters(remove_duplicate=False)}
        trainable = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
        if not trainable:
            fail("no parameter requires gradients; to stop learning, skip run.update() instead")
        names_changed = list(trainable) != list(self.params)
        previous_state = self.state_dict() if self.params and names_changed else {}
        self.params = trainable
        if names_changed:
            self.allocate_tables()
            self.load_state_dict(previous_state)
            self.set_learning_rates(*self.learning_rates)

    def allocate_tables(self) -> None:
        self.row_counts = [math.ceil(param.numel() / ROW_SIZE) for param in self.params.values()]
        self.row_to_parameter = torch.repeat_interleave(torch.tensor(self.row_counts)).to(self.device)
        self.grad = torch.zeros(sum(self.row_counts), ROW_SIZE, device=self.device)
        self.delta = torch.zeros_like(self.grad)  # what a step subtracts
        self.exp_avg_sq = torch.zeros_like(self.grad)
        self.exp_avg = torch.zeros_like(self.grad)
        self.grads = self.split_table(self.grad)
        self.deltas = self.split_table(self.delta)
        self.rates = torch.zeros(len(self.params), device=self.device)  # the learning rate of each parameter
        self.casts: Terms = {}
        for name, param in self.params.items():
            module = self.model.get_submodule(name.rpartition(".")[0])
            if self.dtype != torch.float32 and param.ndim > 1 and not is_reparametrized(module):
                self.casts[name] = torch.empty(param.shape, dtype=self.dtype, device=self.device)

    def split_table(self, table: Tensor) -> Terms:
        """Return a view of table for each parameter, by name."""
        chunks = zip(self.params.items(), table.split(self.row_counts), strict=True)
        return {name: rows.view(-1)[: param.numel()].view(param.shape) for (name, param), rows in chunks}

    def set_learning_rates(self, default: float, by_submodule: Mapping[str, float]) -> None:
        self.learning_rates = default, by_submodule
        rates = dict.fromkeys(self.weights, default)
        for prefix, rate in sorted(by_submodule.items()):  # so that "rssm.mix" overrides "rssm"
            rates |= dict.fromkeys(select_names(self.weights, [prefix], "self.rates"), rate)
        self.rates.copy_(torch.tensor([rates[name] for name in self.params]), non_blocking=True)

    @contextlib.contextmanager
    def cast_parameters(self) -> Iterator[None]:
        """Under AMP, the matrices and kernels hold bfloat16 copies inside the block: one cast each, not one per use."""
        copy_all(list(self.casts.values()), [self.weights[name] for name in self.casts])
        try:
            for name, cast in self.casts.items():
                self.params[name].data = cast
            yield
        finally:
            for name in self.casts:
                self.params[name].data = self.weights[name]

    def compute_gradients(self, loss: Tensor) -> None:
        """The backward pass: write the gradient of loss to self.grads."""
        grads = torch.autograd.grad(loss, list(self.params.values()), allow_unused=True)
        used = {name: grad for name, grad in zip(self.params, grads, strict=True) if grad is not None}
        self.unused_parameters = [name for name in self.params if name not in used]
        copy_all([self.grads[name] for name in used], list(used.values()))
        for name in self.unused_parameters:
            self.grads[name].zero_()

    def step(self) -> Tensor:
        """Apply self.grads to the parameters, and return the gradient norm before clipping."""
        weights = [self.weights[name] for name in self.params]
        grad_norms = torch.stack(torch._foreach_norm(list(self.grads.values())))
        weight_norms = torch.stack(torch._foreach_norm(weights))
        self.step_in_progress = True
        while self.unfrozen_parameters:  # the bias correction assumes that a moment is as old as self.count
            name = self.unfrozen_parameters.pop()
            self.split_table(self.exp_avg_sq)[name].copy_(self.grads[name].square() * (1 - BETA2**self.count))
        self.compute_delta(grad_norms, weight_norms)
        torch._foreach_sub_(weights, list(self.deltas.values()))
        self.step_in_progress = False
        return grad_norms.norm()

    @compiled
    def compute_delta(self, grad_norms: Tensor, weight_norms: Tensor) -> None:
        rate = self.rates[self.row_to_parameter, None] * (self.count / self.warmup).clamp(max=1)
        count = self.count + 1
        clip_divisor = (grad_norms / (AGC_CLIP * weight_norms.clamp(min=AGC_MIN_NORM))).clamp(min=1)
        grad = self.grad / clip_divisor[self.row_to_parameter, None]
        self.exp_avg_sq.lerp_(grad.square(), 1 - BETA2)
        root_mean_square = (self.exp_avg_sq / (1 - BETA2**count)).sqrt()
        self.exp_avg.lerp_(grad / (root_mean_square + EPSILON), 1 - BETA1)  # unlike Adam, normalize before momentum
        self.delta.copy_(rate / (1 - BETA1**count) * self.exp_avg)
        self.count.copy_(count)

    def state_dict(self) -> Terms:
        tables = {"exp_avg_sq": self.exp_avg_sq, "exp_avg": self.exp_avg}
        moments = {f"{key}.{name}": x for key, table in tables.items() for name, x in self.split_table(table).items()}
        return moments | {"count": self.count}

    def load_state_dict(self, state: Terms) -> None:
        self.unfrozen_parameters = [name for name in self.params if state and f"exp_avg.{name}" not in state]
        for name, value in self.state_dict().items():
            if name in state:
                value.copy_(state[name])
