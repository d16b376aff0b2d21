"""torch.compile behind one switch, and CUDA graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from three_dreamers.console import get_first_line, print_message
from three_dreamers.data import Terms
from three_dreamers.rng import CPU, get_rng_snapshot

Options = dict[str, str | int | bool | Callable[..., object]]

OPTIONS: Options = {"layout_optimization": False}  # it would treat channels-last images as channels-first
CPU_OPTIONS: Options = {
    "cpp_wrapper": True,  # one library for each graph, not one for each kernel
    "cpp_wrapper_build_separate": True,  # so that the code between the kernels can be built without optimization,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.enable_line_tables": False,  # and without debug information; together, in half the time
    "cpp.vec_isa_ok": True,  # no trial builds
    "cpp.use_decompose_tanh": True,  # through exp, which is much faster
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
    "size_asserts": False,
}
WARMUP_CALLS = 2  # before a CUDA graph is captured; compilation and cuDNN's tuning can't be captured
RESET_WARNING_COUNT = 20  # consecutive calls

compile_device_type: str | None = None  # set by enable_compile


def compile_function(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    options = OPTIONS | CPU_OPTIONS if device_type == "cpu" else OPTIONS
    known_names = torch._inductor.list_options()  # torch 2.11 lacks one
    known_options = {name: value for name, value in options.items() if name in known_names}
    return torch.compile(function, dynamic=False, options=known_options)


def compiled[**Inputs, Output](function: Callable[Inputs, Output]) -> Callable[Inputs, Output]:
    """A decorator: inside enable_compile, function runs under torch.compile with static shapes, and else eagerly."""
    get_compiled = functools.cache(lambda device_type: compile_function(function, device_type))

    @functools.wraps(function)
    def call(*args: Inputs.args, **kwargs: Inputs.kwargs) -> Output:
        if torch.compiler.is_compiling() or not compile_device_type:
            return function(*args, **kwargs)
        return get_compiled(compile_device_type)(*args, **kwargs)

    return call


@contextlib.contextmanager
def enable_compile(enabled: bool, device_type: str = "cpu") -> Iterator[None]:
    global compile_device_type
    previous = compile_device_type
    compile_device_type = device_type if enabled else None
    if enabled:
        from torch._functorch import config

        config.backward_pass_autocast = "off"  # as in eager mode; else float32 losses get bfloat16 gradients
        config.autograd_cache_allow_custom_autograd_functions = True  # for PatchMax
    try:
        yield
    finally:
        compile_device_type = previous


def dry_run(function: Callable[[], object], device: torch.device) -> bool:
    """Compile what function calls, and return whether the compiler works. function gets placeholder results."""
    from torch._dynamo.exc import ShortenTraceback  # the base class of a backend's errors
    from torch._inductor.exc import CppCompileError

    from three_dreamers.ops.prebuild import build_in_background

    try:
        with enable_compile(True, device.type), build_in_background():
            function()
    except (ShortenTraceback, CppCompileError) as error:
        print_message(f"torch.compile does not work here, so this runs eagerly and slower: {get_first_line(error)}")
        return False
    except Exception:  # the placeholders may be its cause; if they are not, the real call raises it too
        pass
    return True


class CudaGraphRunner[Output]:
    """Calls function on named tensors, moved to device. On CUDA, the third call is captured and later ones replay it.

    Each call has function's side effects exactly once. The next call overwrites the output.
    """

    def __init__(self, function: Callable[[Terms], Output], device: torch.device, capture: bool) -> None:
        self.function = function
        self.device = device
        self.enabled = capture and device.type == "cuda"
        self.graph: torch.cuda.CUDAGraph | None = None
        self.call_count = 0  # since the last reset
        self.consecutive_resets = 0

    def reset(self) -> None:
        """Discard the graph, after a change to the tensors or the constants that function uses."""
        self.consecutive_resets = self.consecutive_resets + 1 if self.call_count <= WARMUP_CALLS else 0
        if self.enabled and self.consecutive_resets == RESET_WARNING_COUNT:
            print_message("A value is reassigned at every step, so no CUDA graph is used; modify a tensor in place.")
        self.graph = None
        self.call_count = 0

    def __call__(self, inputs: Terms) -> Output:
        if self.enabled and self.call_count == WARMUP_CALLS:
            self.capture({name: x.to(self.device, copy=True) for name, x in inputs.items()})
        self.call_count += 1
        if self.graph is None:
            return self.call_uncaptured({name: x.to(self.device) for name, x in inputs.items()})
        for name, static_input in self.static_inputs.items():
            static_input.copy_(inputs[name])
        self.graph.replay()
        return self.static_output

    def call_uncaptured(self, inputs: Terms) -> Output:
        host_rng = get_rng_snapshot(CPU) if self.enabled and self.call_count == WARMUP_CALLS else None
        output = self.function(inputs)
        if host_rng and host_rng != get_rng_snapshot(CPU):  # a graph would repeat the same numbers
            print_message("Random numbers are sampled on the host, so no CUDA graph is used; sample on the device.")
            self.enabled = False
        return output

    def capture(self, inputs: Terms) -> None:
        graph = torch.cuda.CUDAGraph()
        self.static_inputs = inputs
        try:
            # Capturing executes no kernel, so a failure leaves the parameters unchanged.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
                self.static_output = self.function(inputs)
            self.graph = graph
        except RuntimeError as error:
            cause = get_first_line(error.__context__ or error)
            print_message(f"CUDA graph capture failed, so this runs without it: {cause}")
            with torch.cuda.graph(torch.cuda.CUDAGraph()):  # only a completed capture releases the CUDA generator
                torch.rand(1, device=self.device)
