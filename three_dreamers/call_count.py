"""Counts the kernels and library calls in one update, without running its compiled parts.

Each compiled function goes through Inductor as far as fusion, by Triton's rules on a CPU too, and returns zeros.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import ir, scheduler
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.exc import InductorError
from torch.utils._python_dispatch import TorchDispatchMode

import common
from three_dreamers.ops import compile, scan
from three_dreamers.ops.prebuild import get_example_outputs, make_zeros

REGIONS = "recurrence forward", "recurrence backward", "imagination", "rest"
NO_KERNEL_OPERATORS = ("empty", "new_empty", "_unsafe_view", "_record_function")  # prefixes; views launch none either


class CallCounter(TorchDispatchMode):
    """Counts by region each eager operator, and the kernels of each graph that compile_graph has made."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()
        self.region: str | None = "rest"  # None pauses counting
        self.recurrence_nodes: list[range] = []  # autograd's sequence numbers

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operator.is_view and not operator.__name__.startswith(NO_KERNEL_OPERATORS):
            self.add_calls(1)
        return operator(*args, **(kwargs or {}))

    def add_calls(self, count: int) -> None:
        node = torch._C._current_autograd_node()
        is_recurrence = node is not None and any(node._sequence_nr() in numbers for numbers in self.recurrence_nodes)
        if self.region:
            self.counts["recurrence backward" if is_recurrence else self.region] += count

    @contextlib.contextmanager
    def enter_region(self, region: str | None) -> Iterator[None]:
        first_node = torch.autograd._get_sequence_nr()
        with mock.patch.object(self, "region", region):
            yield
        if region == "recurrence forward":
            self.recurrence_nodes.append(range(first_node, torch.autograd._get_sequence_nr()))

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Callable[..., Any]:
        examples = get_example_outputs(graph)
        strides = [x.stride() if isinstance(x, torch.Tensor) else None for x in examples]
        kernel_count = count_kernels(graph, inputs, options)

        def run_graph(_: Any) -> list[Any]:
            self.add_calls(kernel_count)
            with self.enter_region(None):
                return make_zeros(examples, strides)

        run_graph._boxed_call = True  # type: ignore[attr-defined]
        return run_graph


def count_kernels(graph: torch.fx.GraphModule, inputs: Any, options: dict[str, Any]) -> int:
    """Return the number of fused kernels and library calls that Inductor schedules for graph."""
    nodes: list[Any] = []

    def stop_compiling(fused_nodes: list[Any]) -> None:
        nodes.extend(fused_nodes)
        raise StopIteration

    with torch._inductor.config.patch(_post_fusion_custom_pass=stop_compiling):
        try:
            compile_fx_inner(graph, inputs, **options)
        except InductorError as error:
            if not isinstance(error.inner_exception, StopIteration):
                raise
    kernels = [node for node in nodes if not isinstance(node, scheduler.NopKernelSchedulerNode)]
    return sum(not isinstance(node.node, ir.MultiOutput) for node in kernels)


def count_calls(learner: common.Learner) -> dict[str, float]:
    """Return the calls in each of REGIONS, with scan's two passes. This invalidates learner's parameters."""
    counter = CallCounter()
    agent = learner.agent
    options = compile.OPTIONS | {"cpu_backend": "triton", "cpp.vec_isa_ok": True, "fx_graph_cache": False}
    compile_graph: Any = counter.compile_graph
    backend = functools.partial(compile_fx, inner_compile=compile_graph, config_patches=options)
    with (
        mock.patch.object(compile, "compile_function", lambda f, _: torch.compile(f, backend=backend, dynamic=False)),
        mock.patch.object(common, "scan", lambda *args, two_pass=True: scan.scan(*args)),
        mock.patch.object(scan, "run_steps", counter.enter_region("recurrence forward")(scan.run_steps)),
        mock.patch.object(agent, "imagine", counter.enter_region("imagination")(agent.imagine)),
        torch._functorch.config.patch(enable_autograd_cache=False),
        compile.enable_compile(True, "count"),
        learner.substitute_scales(),
    ):
        agent.update(learner.replay, learner.optimizer)  # compiles
        counter.counts.clear()
        with counter:
            agent.update(learner.replay, learner.optimizer)
    return {region: counter.counts[region] for region in REGIONS}
