"""Running a recurrent step over a batch of sequences."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from three_dreamers.console import fail
from three_dreamers.parameters import freeze_parameters
from three_dreamers.rng import get_rng_snapshot

Step = Callable[..., tuple[Tensor, ...]]  # (state, *inputs at t) to (next state, *other outputs)
Outputs = list[tuple[Tensor, ...]]  # for each output of a step, its T values

CHECKED_STEPS = 3
MAX_OUTPUT_ERROR = 1e-3  # relative, between the two passes in float32
MAX_GRADIENT_ERROR = 2e-2  # larger, as rounding can change the argmax of a max pool

checks_enabled = False  # set by enable_scan_checks


def loop(step: Step, state: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Run state, *others = step(state, *inputs at t) over inputs (B, T, ...). Return each output as (B, T, ...)."""
    return stack_outputs(run_steps(step, state, *inputs))


def scan(model: nn.Module, step: Step, state: Tensor, *inputs: Tensor, two_pass: bool = True) -> list[Tensor]:
    """Equals loop, in values and in gradients, for a step with no state or noise of its own and independent rows.

    Only the state's gradient has to be propagated step by step. So the loop runs with model's parameters
    frozen, and parameters and inputs get their gradients from a second pass over all B * T steps as one batch.
    """
    if checks_enabled:
        check_passes_agree(model, step, state.detach(), *(x[:, :CHECKED_STEPS].detach() for x in inputs))
        outputs = loop(step, state, *inputs)
        for output in filter(lambda output: output.grad_fn, outputs):
            output.grad_fn.register_hook(reject_create_graph)  # type: ignore[union-attr]
        return outputs
    if not two_pass or state.requires_grad:  # the second pass does not reach the initial state
        return loop(step, state, *inputs)
    step_outputs, batched = run_two_passes(model, step, state, *inputs)
    return list(JoinPasses.apply(step_outputs, *batched))


def run_two_passes(model: nn.Module, step: Step, state: Tensor, *inputs: Tensor) -> tuple[Outputs, tuple[Tensor, ...]]:
    with freeze_parameters(model.parameters()):
        outputs = run_steps(step, state, *(x.detach() for x in inputs))
    previous = torch.stack([state, *outputs[0][:-1]], 1).detach()  # (B, T, S): the state before each step
    return outputs, step(previous.flatten(0, 1), *(x.flatten(0, 1) for x in inputs))


def run_steps(step: Step, state: Tensor, *inputs: Tensor) -> Outputs:
    if not state.requires_grad:
        state = state.detach().requires_grad_().view_as(state)  # like later states, so that the step compiles once
    steps = []
    for inputs_t in zip(*(x.transpose(0, 1).contiguous() for x in inputs), strict=True):
        state, *others = step(state, *inputs_t)
        state = state.view_as(state)  # a new node, whose gradient excludes the paths through others
        steps.append((state, *others))
    return list(zip(*steps, strict=True))


def stack_outputs(outputs: Outputs) -> list[Tensor]:
    return [torch.stack(output, 1) for output in outputs]


class JoinPasses(torch.autograd.Function):
    """Returns the loop's values. Gradients flow back through the loop, and from there into the batched pass."""

    @staticmethod
    def forward(ctx: Any, outputs: Outputs, *batched: Tensor) -> tuple[Tensor, ...]:
        ctx.outputs = outputs
        return tuple(stack_outputs(outputs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        reject_create_graph()
        roots: list[Tensor] = []
        root_grads: list[Tensor] = []
        for output, grad in zip(ctx.outputs, grads, strict=True):
            if output[0].requires_grad:
                roots += output
                root_grads += grad.transpose(0, 1).contiguous()
        states = ctx.outputs[0]
        retain_graph = torch._C._autograd._get_current_graph_task_keep_graph()  # as the outer backward pass does
        state_grads = torch.stack(torch.autograd.grad(roots, states, root_grads, retain_graph), 1)
        return None, *(grad.flatten(0, 1) for grad in (state_grads, *grads[1:]))


@contextlib.contextmanager
def enable_scan_checks() -> Iterator[None]:
    """Make scan check its step, whether or not two_pass is set, since that often depends on the device."""
    global checks_enabled
    checks_enabled = True
    try:
        yield
    finally:
        checks_enabled = False


@torch.enable_grad()
def check_passes_agree(model: nn.Module, step: Step, state: Tensor, *inputs: Tensor) -> None:
    """Raise UserError unless two passes of step give the outputs and the parameter gradients of a plain loop."""
    rng_snapshot = get_rng_snapshot(state.device)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    expected = loop(step, state, *inputs)
    if rng_snapshot != get_rng_snapshot(state.device):
        reject_step("samples random numbers", "pass the noise as an input (common.uniform samples it)")
    for name, buffer in model.named_buffers():
        if not torch.allclose(buffer, buffers.get(name, buffer), rtol=0, atol=0, equal_nan=True):
            reject_step(f"modifies the buffer {name}", "move that layer out of the step")

    outputs, batched = run_two_passes(model, step, state, *inputs)
    remedy = "keep its rows independent of each other, unlike BatchNorm's"
    for loop_output, batched_output in zip(expected, batched, strict=True):
        rows = [x.detach().float().reshape(len(batched_output), -1) for x in (batched_output, loop_output)]
        if compute_relative_error(*rows).median() > MAX_OUTPUT_ERROR:  # rounding can change a rare discrete sample
            reject_step("has outputs that depend on the batch", remedy)
    expected_gradient = compute_projected_gradient(model, expected)
    gradient = compute_projected_gradient(model, JoinPasses.apply(outputs, *batched))
    if compute_relative_error(gradient, expected_gradient) > MAX_GRADIENT_ERROR:
        reject_step("has gradients that depend on the batch", remedy)


def compute_projected_gradient(model: nn.Module, outputs: Sequence[Tensor]) -> Tensor:
    """Return the flat gradient, at model's parameters, of a fixed projection of outputs."""
    projections = [x.flatten() @ torch.arange(x.numel()).to(x).sin() for x in outputs if x.requires_grad]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not projections or not parameters:
        return torch.zeros(1)
    grads = torch.autograd.grad(projections, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)


def reject_create_graph(*_: object) -> None:
    if torch.is_grad_enabled():  # within a backward pass, that means create_graph=True
        fail("scan has no second derivative, as a gradient penalty through it needs; use common.loop")


def reject_step(fault: str, remedy: str) -> NoReturn:
    fail(f"a step given to scan {fault}, so its two passes disagree; {remedy}, or use common.loop")
