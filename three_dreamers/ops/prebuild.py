"""Compiling every graph of an update at once.

torch.compile builds a graph at its first call, and the caller waits. So a first update alternates between tracing in
Python and the C++ compiler, on one core. In a dry run, the C++ compiler works on the other cores while tracing goes on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._inductor.codecache import CppWrapperCodeCache

from three_dreamers.hardware import get_cpu_count


@contextlib.contextmanager
def build_in_background() -> Iterator[None]:
    """Inside the block, a CPU graph that is not in the cache returns zeros. The block's end waits for its build."""
    compile_graph = compile_fx.fx_codegen_and_compile
    builds: list[Future[None]] = []

    def submit_build(build: Callable[[], None]) -> Future[None]:
        builds.append(pool.submit(build))
        return builds[-1]

    def load_lazily(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        kwargs["submit_fn"] = submit_build
        load = functools.cache(CppWrapperCodeCache.load_pybinding_async(*args, **kwargs))
        return lambda *inputs: load()(*inputs)

    def compile_with_placeholder(graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        examples = get_example_outputs(graph)
        build_count = len(builds)
        compiled: Any = compile_graph(graph, *args, **kwargs)
        if len(builds) > build_count:
            run_graph = compiled.current_callable
            strides = compiled.output_strides  # which a cached backward graph expects
            compiled.current_callable = lambda inputs: make_zeros(examples, strides) if builds else run_graph(inputs)
        return compiled

    try:
        with (
            ThreadPoolExecutor(get_cpu_count()) as pool,
            mock.patch.object(CppWrapperCodeCache, "load_pybinding", load_lazily),
            mock.patch.object(compile_fx, "fx_codegen_and_compile", compile_with_placeholder),
        ):
            yield
        for build in builds:
            build.result()  # raises the C++ compiler's error
    finally:
        builds.clear()


def get_example_outputs(graph: torch.fx.GraphModule) -> list[Any]:
    """Return graph's outputs, with tensors that have no data."""
    outputs: Any = graph.graph.output_node().args[0]
    return [output.meta["val"] if isinstance(output, torch.fx.Node) else output for output in outputs]


def make_zeros(examples: list[Any], strides: list[Any]) -> list[Any]:
    """Return examples, with each tensor replaced by zeros that have its entry of strides."""
    outputs = list(examples)
    for index, (x, stride) in enumerate(zip(examples, strides, strict=True)):
        if isinstance(x, torch.Tensor):
            empty = torch.empty_strided(x.shape, list(map(int, stride)), dtype=x.dtype, device=x.device)
            outputs[index] = empty.zero_()
    return outputs
