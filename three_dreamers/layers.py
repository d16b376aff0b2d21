"""The layers that DreamerV3's networks are made of, with its initialization."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from three_dreamers.ops.conv import conv_pool, upsample_conv
from three_dreamers.ops.math import matmul

BLOCKS = 8  # of a block-diagonal matrix
KERNEL_SIZE = 5
NORM_EPSILON = 1e-4
TRUNCATION_GAIN = 1.1368  # restores the variance of a normal that is truncated at two standard deviations


def init_weight(shape: tuple[int, ...], fan_in: int, scale: float = 1.0) -> nn.Parameter:
    truncated = nn.init.trunc_normal_(torch.empty(shape), a=-2, b=2)
    return nn.Parameter(truncated * TRUNCATION_GAIN * scale / math.sqrt(fan_in))


class Linear(nn.Module):
    """scale multiplies the initial weight, (inputs, outputs). Under AMP, the bias makes the output float32."""

    def __init__(self, inputs: int, outputs: int, scale: float = 1.0, bias: bool = True) -> None:
        super().__init__()
        self.weight = init_weight((inputs, outputs), inputs, scale)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = matmul(x, self.weight)
        return y if self.bias is None else y + self.bias


class BlockLinear(nn.Module):
    """(N, BLOCKS, inputs / BLOCKS) to (N, BLOCKS, outputs / BLOCKS), each block by its own matrix."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = init_weight((BLOCKS, inputs // BLOCKS, outputs // BLOCKS), inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, shared: Tensor | None = None) -> Tensor:
        """With shared (N, width), each block's input is its slice of x followed by all of shared."""
        if shared is None:
            y = x.transpose(0, 1) @ self.weight
        else:  # in two products, so that shared is not copied for each block
            own_weight, shared_weight = self.weight.split([x.shape[-1], shared.shape[-1]], 1)
            y = torch.baddbmm(x.transpose(0, 1) @ own_weight, shared.expand(BLOCKS, -1, -1), shared_weight)
        return y.transpose(0, 1) + self.bias.view(BLOCKS, -1)


class NormSiLU(nn.Module):
    """RMSNorm over the last dimension, in float32, then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()  # the next line equals F.rms_norm, which is slower on a CPU's images
        return F.silu(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + NORM_EPSILON) * self.scale)


def layers(inputs: int, units: int, hidden_layers: int = 1) -> nn.Sequential:
    """Return an MLP with no output layer: hidden_layers times Linear, RMSNorm and SiLU, each of width units."""
    stack = nn.Sequential()
    for _ in range(hidden_layers):
        stack.extend([Linear(inputs, units), NormSiLU(units)])
        inputs = units
    return stack


def mlp(inputs: int, units: int, hidden_layers: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
    """Return hidden layers followed by a Linear to outputs, whose initial weights are multiplied by scale."""
    return layers(inputs, units, hidden_layers).append(Linear(units, outputs, scale))


def upsample(x: Tensor, factor: int) -> Tensor:
    """Upsample x (..., H, W, C) by factor, with nearest neighbors."""
    return x.repeat_interleave(factor, -3).repeat_interleave(factor, -2)


class Conv(nn.Module):
    """The parameters of a 5x5 convolution; the subclasses apply them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = init_weight((outputs, KERNEL_SIZE, KERNEL_SIZE, inputs), KERNEL_SIZE**2 * inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))


class ConvPool(Conv):
    """A convolution, then 2x2 max pooling: (N, H, W, inputs) to (N, H/2, W/2, outputs)."""

    def forward(self, x: Tensor) -> Tensor:
        return conv_pool(x, self.weight, self.bias)


class UpsampleConv(Conv):
    """2x nearest-neighbor upsampling, then a convolution: (N, H, W, inputs) to (N, 2H, 2W, outputs)."""

    def forward(self, x: Tensor) -> Tensor:
        return upsample_conv(x, self.weight, self.bias)
