"""The optimized convolutions against torch's. In float64, so that rounding can't change a max pool's argmax."""

import pytest
import torch
import torch.nn.functional as F

import common
from helpers import compute_relative_error
from three_dreamers.layers import ConvPool, NormSiLU, UpsampleConv
from three_dreamers.ops import conv


@pytest.fixture(params=["gpu", "cpu"])
def code_path(request, monkeypatch, float64):
    if request.param == "gpu":
        monkeypatch.setattr(conv, "is_float32_on_cpu", lambda x, kernel: False)
    return request.param


def apply_reference_conv(layer, x):
    return F.conv2d(x.permute(0, 3, 1, 2), layer.weight.permute(0, 3, 1, 2), layer.bias, padding=2)


def apply_reference_norm(norm, x):
    return F.silu(F.rms_norm(x.permute(0, 2, 3, 1), norm.scale.shape, norm.scale, eps=1e-4))


def assert_equal_with_gradients(actual, expected, *inputs):
    results = [[y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in (actual, expected)]
    assert max(compute_relative_error(a, b) for a, b in zip(*results, strict=True)) < 1e-10


def perturb_parameters(*modules):
    parameters = [weight for module in modules for weight in module.parameters()]
    for weight in parameters:
        weight.data += torch.randn_like(weight) / 10
    return parameters


@pytest.mark.parametrize("seed", range(12))
def test_encoder_and_decoder_stages_match_the_reference_on_random_shapes(seed, code_path):
    torch.manual_seed(seed)
    frame_count, height, width = (int(torch.randint(1, limit, ())) for limit in (11, 8, 8))
    in_channels, out_channels = (3, 4, 8, 17)[seed % 4], (3, 8, 16)[seed % 3]
    downsample, upsample, norm = (
        ConvPool(in_channels, out_channels),
        UpsampleConv(in_channels, out_channels),
        NormSiLU(out_channels),
    )

    x = torch.randn(frame_count, 2 * height, 2 * width, in_channels, requires_grad=seed % 2 == 0)
    leaves = [*perturb_parameters(downsample, norm), *[x] * x.requires_grad]
    assert_equal_with_gradients(
        norm(downsample(x)), apply_reference_norm(norm, F.max_pool2d(apply_reference_conv(downsample, x), 2)), *leaves
    )

    x = torch.randn(frame_count, height, width, in_channels, requires_grad=True)
    leaves = [*perturb_parameters(upsample, norm), x]
    assert_equal_with_gradients(
        norm(upsample(x)), apply_reference_norm(norm, apply_reference_conv(upsample, common.upsample(x, 2))), *leaves
    )


def test_a_max_pool_tie_sends_its_gradient_to_one_element(code_path):
    kernel = torch.zeros(1, 5, 5, 1, requires_grad=True)
    conv.conv_pool(torch.ones(2, 16, 16, 1), kernel, torch.zeros(1)).sum().backward()
    assert kernel.grad[0, 2, 2, 0].item() == pytest.approx(2 * 8 * 8)


def test_the_custom_max_pool_operator_equals_max_pool(float64):
    x = torch.randn(3, 4, 6, 5, requires_grad=True)
    assert_equal_with_gradients(conv.max_pool_op(x)[0], conv.max_pool(x), x)
