"""Small formulas, in forms that compile to few kernels and never synchronize with the host."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MIN_MATMUL_INPUTS = 12  # a matrix with fewer rows, such as an action's, is applied elementwise
CPU_CHUNK_SIZE = 128  # images


def matmul(x: Tensor, matrix: Tensor) -> Tensor:
    """Equals x @ matrix. A narrow product is written as a sum, which the compiler fuses into the layer's norm."""
    if len(matrix) < MIN_MATMUL_INPUTS:
        if torch.is_autocast_enabled(x.device.type):  # round as autocast would
            matrix = matrix.bfloat16()
        return (x[..., None] * matrix.float()).sum(-2)
    return x @ matrix


def compute_percentiles(x: Tensor, *percents: float) -> Tensor:
    """Equals x.quantile(percents / 100), which synchronizes with the host."""
    x = x.flatten().sort().values
    indices = [percent / 100 * (len(x) - 1) for percent in percents]
    return torch.stack([x[int(index)].lerp(x[math.ceil(index)], index % 1) for index in indices])


def discounted_cumsum(x: Tensor, decay: Tensor, last: Tensor) -> Tensor:
    """Equals the loop R_t = x_t + decay_t R_t+1 from R_T = last (N,), for x and decay (T, N). Return R (T, N)."""
    x = torch.cat([x[:-1], x[-1:] + decay[-1:] * last])
    steps = torch.arange(len(x), device=x.device)
    t = steps[:, None, None]
    k = steps[None, :, None]
    discounts = torch.where(k > t, decay.roll(1, 0), 1).cumprod(1) * (k >= t)  # (T, T, N): decay_t ... decay_k-1
    return (discounts * x).sum(1)


def in_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Equals function(x) for images x (B, T, ...). A CPU processes the batch in chunks, to lower its peak memory."""
    max_size = len(x) if x.is_cuda else max(1, CPU_CHUNK_SIZE // x.shape[1])
    chunk_size = max(size for size in range(1, max_size + 1) if len(x) % size == 0)  # equal chunks compile once
    return torch.cat([function(chunk) for chunk in x.split(chunk_size)])


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Equals target.copy_(source) for each pair, in one kernel launch for each pair of dtypes."""
    groups: dict[tuple[torch.dtype, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        groups.setdefault((target.dtype, source.dtype), []).append((target.view(-1), source.reshape(-1)))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
