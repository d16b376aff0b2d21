"""This machine's CPU count, memory, devices and supported dtypes."""

import contextlib
import ctypes
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch

from three_dreamers.console import fail, get_first_line

# glibc's mallopt options M_MMAP_MAX, M_TRIM_THRESHOLD and M_MXFAST, with values that make it reuse freed memory.
MALLOPT_OPTIONS = {-4: 0, -1: 2**31 - 1, 1: 0}
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def get_cpu_count() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_host_memory() -> int:
    """Return the physical memory in bytes, or the cgroup's limit if a container or a Slurm job sets a lower one."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or version 2
        for level in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((CGROUPS / controllers / level.relative_to("/") / name).read_text()))
    return min(limits)


def list_devices() -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # select_device reports a GPU that does not work
        if not torch.cuda.is_available():
            return ["cpu"]
    return ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]


def has_gpu() -> bool:
    """Return whether this process is assigned an NVIDIA GPU, even one that torch can't use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return visible.strip() not in ("", "-1", "NoDevFiles")  # the last is Slurm's value for no GPU
    if "cuda" in list_devices() or torch.cuda.device_count():
        return True
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.startswith("GPU ") or "version mismatch" in listing


def check_gpu(device: str) -> None:
    """Run a kernel on device, since a torch build can detect a GPU for which it has no kernels."""
    try:
        with warnings.catch_warnings(action="ignore"):
            (torch.ones(1, device=device) + 1).item()
    except (RuntimeError, AssertionError) as error:
        remedy = "install the build for your driver and GPU from pytorch.org, or pass --device cpu"
        fail(f"torch {torch.__version__} can't use the GPU ({get_first_line(error)}); {remedy}")


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory. Page faults on new memory would take a third of each CPU update."""
    if sys.platform == "linux":
        for option, value in MALLOPT_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def select_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if has_gpu() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name in list_devices() or (name.startswith("cuda") and "cuda" not in list_devices() and has_gpu()):
        check_gpu(name)
    if name not in list_devices():
        fail(f"--device {name} is not available; this machine has {', '.join(list_devices())}")
    torch.cuda.set_device(torch.device(name).index or 0)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {torch.get_num_threads()} threads"


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu = torch.cpu.get_capabilities()
    if "AMD" in cpu.get("cpu_name", ""):
        return cpu.get("avx512_bf16", False)
    return cpu.get("amx_bf16", False)  # Intel's AVX512-BF16 is slower than its float32


def select_dtype(device: torch.device, amp: bool) -> torch.dtype:
    return torch.bfloat16 if amp and has_fast_bfloat16(device) else torch.float32
