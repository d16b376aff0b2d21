"""The encoder's and the decoder's 5x5 convolutions. Images are (N, H, W, C), and kernels (out, height, width, in)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TENSOR_CORE_CHANNELS = 8  # tensor cores take channels in groups of this many
MAX_IMAGE_CHANNELS = 4  # RGB, and perhaps a mask
POOL_SIZE = [2, 2]


def conv(x: Tensor, kernel: Tensor) -> Tensor:
    """Convolve x with kernel, with same padding."""
    outputs, kernel_size, _, inputs = kernel.shape
    if x.is_cuda:  # padding here is fused by the compiler, while cuDNN's own padding is a copy
        input_padding = -inputs % TENSOR_CORE_CHANNELS
        output_padding = -outputs % TENSOR_CORE_CHANNELS
        x = F.pad(x, (0, input_padding))
        kernel = F.pad(kernel, (0, input_padding, 0, 0, 0, 0, 0, output_padding))
    y = F.conv2d(x.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), padding=kernel_size // 2)
    return y.permute(0, 2, 3, 1)[..., :outputs]


def to_patches(x: Tensor) -> Tensor:
    """View x (N, H, W, C) as 2x2 patches, (N, H/2, W/2, 2, 2, C)."""
    return x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)


def to_patch_kernel(kernel: Tensor) -> Tensor:
    """Convert a 5x5 kernel to one between 2x2 patches, (4 * out, 3, 3, 2, 2, in): a copy for each output position."""
    shifted = [F.pad(kernel, (0, 0, column, 1 - column, row, 1 - row)) for row in (0, 1) for column in (0, 1)]
    return to_patches(torch.cat(shifted))


def patch_conv(x: Tensor, kernel: Tensor) -> Tensor:
    """Equals to_patches(conv(x, kernel)). With four times the channels, tensor cores are used better."""
    return conv(to_patches(x).flatten(3), to_patch_kernel(kernel).flatten(3)).unflatten(3, (2, 2, -1))


class PatchMax(torch.autograd.Function):
    """Equals 2x2 max pooling of patches. Its backward pass is elementwise, where the built-in one scatters."""

    @staticmethod
    def forward(ctx: torch.autograd.Function, x: Tensor) -> Tensor:
        a, b, c, d = (x[:, :, :, row, column] for row in (0, 1) for column in (0, 1))
        top = torch.maximum(a, b)
        bottom = torch.maximum(c, d)
        argmax = torch.where(bottom > top, 2.0 + (d > c), 0.0 + (b > a))  # the position in the patch, 0 to 3
        ctx.save_for_backward(argmax.to(x.dtype))
        return torch.maximum(top, bottom)

    @staticmethod
    def backward(ctx: torch.autograd.Function, grad: Tensor) -> Tensor:  # type: ignore[override]
        (argmax,) = ctx.saved_tensors
        return torch.stack([grad * (argmax == position) for position in range(4)], 3).unflatten(3, (2, 2))


# Equals F.max_pool2d_with_indices. As a custom operator, it is not replaced by the compiler's slower CPU version.
@torch.library.custom_op("three_dreamers::max_pool", mutates_args=())
def max_pool_op(x: Tensor) -> tuple[Tensor, Tensor]:
    pooled, indices = F.max_pool2d_with_indices(x.permute(0, 3, 1, 2), POOL_SIZE)
    return pooled.permute(0, 2, 3, 1).contiguous(), indices.permute(0, 2, 3, 1).contiguous()


@torch.library.custom_op("three_dreamers::max_pool_backward", mutates_args=())
def max_pool_backward_op(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    grad, x, indices = (image.permute(0, 3, 1, 2) for image in (grad, x, indices))
    x_grad = torch.ops.aten.max_pool2d_with_indices_backward(grad, x, POOL_SIZE, POOL_SIZE, 0, 1, False, indices)
    return x_grad.permute(0, 2, 3, 1).contiguous()


@max_pool_op.register_fake
def allocate_pool_outputs(x: Tensor) -> tuple[Tensor, Tensor]:
    shape = x[:, ::2, ::2].shape
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def save_pool_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    _, indices = output
    ctx.save_for_backward(*inputs, indices)


max_pool_backward_op.register_fake(lambda grad, x, indices: x.new_empty(x.shape))
max_pool_op.register_autograd(
    lambda ctx, grad, _: max_pool_backward_op(grad, *ctx.saved_tensors), setup_context=save_pool_context
)


def max_pool(x: Tensor) -> Tensor:
    """Equals F.max_pool2d, for x (N, H, W, C)."""
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting():  # an export has ATen operators only
        return F.max_pool2d(x.permute(0, 3, 1, 2), POOL_SIZE).permute(0, 2, 3, 1)
    pooled, _ = max_pool_op(x)
    return pooled


def is_float32_on_cpu(x: Tensor, kernel: Tensor) -> bool:
    return x.is_cpu and x.dtype == kernel.dtype != torch.bfloat16 and not torch.is_autocast_enabled("cpu")


def conv_pool(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Equals conv(x, kernel) + bias, then 2x2 max pooling."""
    if is_float32_on_cpu(x, kernel):
        return max_pool(conv(x, kernel)) + bias
    if x.shape[-1] <= MAX_IMAGE_CHANNELS:
        return PatchMax.apply(patch_conv(x, kernel)) + bias
    return PatchMax.apply(to_patches(conv(x, kernel))) + bias


def upsample_conv(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Equals conv(upsample(x, 2), kernel) + bias in 9/25 of the arithmetic: taps on the same pixel are summed."""
    folded = to_patch_kernel(kernel.float()).sum((3, 4))  # (4 * out, 3, 3, in)
    count, height, width, _ = x.shape
    upper_and_lower = conv(x, folded).chunk(2, -1)  # each patch's two rows
    rows = torch.stack(upper_and_lower, 2).reshape(count, 2 * height, -1)
    rows = rows + bias.repeat(2 * width)  # a whole row vectorizes, unlike three channels
    return rows.unflatten(2, (2 * width, -1))
