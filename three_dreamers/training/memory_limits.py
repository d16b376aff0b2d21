"""Estimating the memory of an update and of replay, to choose replay's device and to reject what can't fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from three_dreamers.console import fail
from three_dreamers.data import Obs
from three_dreamers.hardware import get_host_memory

if TYPE_CHECKING:
    from common import Agent, Args, Replay

# In bytes. These estimates are 2 to 3 times what was measured.
BASE_MEMORY = 1e9
MEMORY_PER_IMAGE = 1e5  # of 64x64 pixels, for each unit of Size.depth and each byte of the dtype
MEMORY_PER_IMAGINED_FEATURE = 10  # for each byte of the dtype
HOST_MEMORY_WITH_GPU = 2e9
MAX_OVERESTIMATE = 4


def estimate_update_memory(args: Args, dtype: torch.dtype) -> float:
    size = args.model_size
    per_image = MEMORY_PER_IMAGE * size.depth * (size.image / 64) ** 2 if args.uses_pixels else 0
    per_rollout = MEMORY_PER_IMAGINED_FEATURE * size.features * args.horizon
    return BASE_MEMORY + args.batch_size * args.batch_length * (per_image + per_rollout) * dtype.itemsize


def check_update_fits(args: Args, device: torch.device, dtype: torch.dtype) -> None:
    total = torch.cuda.mem_get_info()[1] if device.type == "cuda" else get_host_memory()
    required = estimate_update_memory(args, dtype) / MAX_OVERESTIMATE
    if required > total:
        flags = f"--batch-size {args.batch_size}, --batch-length {args.batch_length} or --horizon {args.horizon}"
        fail(f"an update needs over {required / 1e9:.0f} GB, and {device} has {total / 1e9:.0f}; lower {flags}")


def get_replay_bytes(replay: Replay) -> int:
    return sum(field.nbytes for field in replay.data.values())


def allocate_replay(replay_class: type[Replay], args: Args, agent: Agent, obs: Obs, state: Tensor) -> Replay:
    """Return a replay for rows like obs and state: on agent's GPU if it fits beside an update, else on the host."""
    required = get_replay_bytes(replay_class(args, agent.rssm, obs, state, "meta"))
    update_memory = estimate_update_memory(args, agent.dtype)
    if state.is_cuda and not args.replay_on_host and required + update_memory < torch.cuda.mem_get_info()[0]:
        return replay_class(args, agent.rssm, obs, state, agent.device)
    reserved = HOST_MEMORY_WITH_GPU if state.is_cuda else update_memory
    free = max(get_host_memory() - reserved, get_host_memory() / 10)  # the estimate is too rough to reject a small one
    if required > free:
        fail(f"replay needs {required / 1e9:.1f} GB of {free / 1e9:.1f} free; lower --buffer-size or --total-timesteps")
    return replay_class(args, agent.rssm, obs, state, "cpu")
