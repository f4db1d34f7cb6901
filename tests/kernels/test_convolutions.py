import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from sista_edge.kernels.convolution import dispatch
from sista_edge.kernels.convolution.dispatch import FastConvolutionMode, convolve_3x3, convolve_transposed_3x3
from sista_edge.kernels.convolution.matmul import get_cached_transform

LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture(autouse=True)
def fast_matmul(monkeypatch):
    monkeypatch.setattr(dispatch, "has_slow_matmul", lambda: False)


def assert_close(actual, expected, tolerance=1e-4):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (
            actual_tensor.shape == expected_tensor.shape
            and (actual_tensor - expected_tensor).abs().max() < tolerance * expected_tensor.std()
        )


def compute_output_and_gradients(convolve, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    y = convolve(*inputs)
    grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad(y, inputs, grad_output)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "stride"), [((1, 64, 100, 113), 1), ((45, 64, 9, 14), 1), ((2, 128, 141, 21), 2)])
def test_winograd_output_and_gradients_match_pytorch(shape, stride, layout):
    inputs = (torch.randn(shape).contiguous(memory_format=layout), torch.randn(130, shape[1], 3, 3), torch.randn(130))
    assert "Winograd" in convolve_3x3(inputs[0], inputs[1].clone().requires_grad_(), stride=stride).grad_fn.name()
    actual = compute_output_and_gradients(lambda x, w, b: convolve_3x3(x, w, b, 0.3, stride), *inputs)
    assert_close(
        actual, compute_output_and_gradients(lambda x, w, b: F.conv2d(x, 0.3 * w, b, stride, 2 - stride), *inputs)
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_double_backward_matches_pytorch(stride):
    def differentiate_twice(convolve):
        def compute_input_gradient(x, weight):
            return torch.autograd.grad(convolve(x, weight).square().sum(), x, create_graph=True)[0]

        return compute_output_and_gradients(compute_input_gradient, x, weight)

    x = torch.randn(1, 128, 129, 17)
    weight = torch.randn(128, 128, 3, 3)
    actual = differentiate_twice(lambda x, w: convolve_3x3(x, w, None, 0.1, stride))
    assert_close(actual, differentiate_twice(lambda x, w: F.conv2d(x, 0.1 * w, None, stride, 2 - stride)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "implementation"),
    [((1, 128, 40, 33), "Matmul"), ((70, 128, 4, 4), "Matmul"), ((1, 128, 70, 65), "Winograd")],
)
def test_transposed_output_and_gradients_match_pytorch(shape, implementation, layout):
    inputs = torch.randn(shape).contiguous(memory_format=layout), torch.randn(130, 128, 3, 3)
    actual = compute_output_and_gradients(convolve_transposed_3x3, *inputs)
    assert implementation in actual[0].grad_fn.name()
    assert_close(
        actual, compute_output_and_gradients(lambda x, w: F.conv_transpose2d(x, w.transpose(0, 1), stride=2), *inputs)
    )


@pytest.mark.parametrize(
    ("settings", "uses_winograd"),
    [
        ({}, True),
        ({"bias": False}, True),
        ({"stride": 2}, False),
        ({"padding": 0}, False),
        ({"padding_mode": "reflect"}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"kernel_size": 5}, False),
    ],
)
def test_fast_convolution_mode_preserves_output_and_gradients(settings, uses_winograd):
    layer = torch.nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1} | settings)
    x = torch.randn(12, 128, 14, 14).contiguous(memory_format=torch.channels_last).requires_grad_()

    def run_layer():
        y = layer(x).relu_().view(12, 128, -1)
        return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    with FastConvolutionMode():
        actual = run_layer()
    expected = run_layer()
    assert_close(actual, expected, 1e-3)
    assert torch.equal(actual[0], expected[0]) != uses_winograd


@pytest.mark.parametrize(
    "convolve", [convolve_transposed_3x3, convolve_3x3, lambda x, weight: convolve_3x3(x, weight, None, 0.3, 2)]
)
def test_bfloat16_approximates_float32_with_frozen_and_trainable_weights(convolve):
    x = torch.randn(2, 16, 9, 9)
    weight = torch.randn(24, 16, 3, 3)
    expected = compute_output_and_gradients(convolve, x, weight)
    actual = compute_output_and_gradients(lambda x, weight: convolve(x.bfloat16(), weight).float(), x, weight)
    assert_close(actual, expected, 0.05)
    assert torch.equal(convolve(x.bfloat16(), weight).float(), actual[0])


def test_cached_transform_is_recomputed_after_weight_update():
    weight = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    assert get_cached_transform(weight, torch.sum) is get_cached_transform(weight, torch.sum)
    weight.mul_(2)
    assert get_cached_transform(weight, torch.sum) == 6
    optimizer = torch.optim.Adam([weight.requires_grad_()], lr=1, fused=True)
    get_cached_transform(weight, torch.sum).backward()
    optimizer.step()
    assert get_cached_transform(weight.requires_grad_(False), torch.sum) == pytest.approx(3)


def test_cached_transform_is_freed_with_its_weight():
    weight = torch.ones(3)
    value = weakref.ref(get_cached_transform(weight, torch.sum))
    del weight
    gc.collect()
    assert value() is None
