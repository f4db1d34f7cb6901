"""StyleGAN2's building blocks (Karras et al., 2020): equalized learning rates and filtered resampling."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.kernels.convolution.dispatch import convolve_3x3

ACTIVATION_GAIN = math.sqrt(2)
NEGATIVE_SLOPE = 0.2


def apply_activation(x: Tensor, clamp: float | None = None) -> Tensor:
    """Leaky ReLU, in place. Callers fold `ACTIVATION_GAIN` into the weights, which saves a pass over `x`."""
    if clamp is not None and x.requires_grad:
        return _ClampedActivation.apply(x, clamp)
    return clamp_activations(F.leaky_relu(x, NEGATIVE_SLOPE, inplace=True), clamp)


class _ClampedActivation(torch.autograd.Function):
    """Saves only its output. Autograd would also save the unclamped values: 1 GB at 1024×1024."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, clamp: float) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(F.leaky_relu_(x, NEGATIVE_SLOPE).clamp_(-clamp, clamp))
        ctx.clamp = clamp
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        masked_gradient = torch.ops.aten.hardtanh_backward(gradient, y, -ctx.clamp, ctx.clamp)
        return torch.ops.aten.leaky_relu_backward(masked_gradient, y, NEGATIVE_SLOPE, True), None


def clamp_activations(x: Tensor, clamp: float | None) -> Tensor:
    return x if clamp is None else x.clamp(-clamp, clamp)


def to_channels_last(x: Tensor) -> Tensor:
    """Return `x` as NHWC on a CPU, for oneDNN. On CUDA it is NCHW, which the pruning kernel requires."""
    return x.contiguous(memory_format=torch.contiguous_format if x.is_cuda else torch.channels_last)


def _get_binomial_filter(channels: int, gain: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    # torch.export creates fake tensors, which must not enter the cache.
    create = _create_binomial_filter.__wrapped__ if torch.compiler.is_exporting() else _create_binomial_filter
    return create(channels, gain, device, dtype)


@cache
def _create_binomial_filter(channels: int, gain: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the `channels`×1×4×4 depthwise kernel of the [1, 3, 3, 1] filter, whose sum is `gain`."""
    # The cached tensor must not be an inference tensor, because autograd may save it later.
    with torch.inference_mode(False):
        taps = torch.tensor([1, 3, 3, 1], device=device, dtype=dtype) / 8
        return (gain * torch.outer(taps, taps)).repeat(channels, 1, 1, 1)


def _convolve_binomial(x: Tensor, padding: int, gain: float) -> Tensor:
    channels = int(x.shape[1])
    return F.conv2d(x, _get_binomial_filter(channels, gain, x.device, x.dtype), padding=padding, groups=channels)


class _Blur(torch.autograd.Function):
    """The gradient is also a blur. Autograd's second derivative of a depthwise convolution is slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: int, gain: float) -> Tensor:
        ctx.padding = padding
        ctx.gain = gain
        return _convolve_binomial(x, padding, gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return blur_features(gradient, 3 - ctx.padding, ctx.gain), None, None


def blur_features(x: Tensor, padding: int, gain: float = 1.0) -> Tensor:
    """Blur each channel of `x` with the [1, 3, 3, 1] filter. Height and width change by 2 × `padding` - 3."""
    return _Blur.apply(x, padding, gain) if x.requires_grad else _convolve_binomial(x, padding, gain)


def downsample_features(x: Tensor) -> Tensor:
    """Low-pass filter N×C×H×W features with a stride of 2, to N×C×H/2×W/2."""
    return _Downsample.apply(x, False)


class _Downsample(torch.autograd.Function):
    """Downsampling or, if `transposed`, its adjoint. Each is the gradient of the other, as in `_Blur`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, transposed: bool) -> Tensor:
        ctx.transposed = transposed
        channels = x.shape[1]
        convolve = F.conv_transpose2d if transposed else F.conv2d
        is_slow = transposed and x.is_cpu and x.dtype == torch.bfloat16  # 15 times slower in oneDNN
        dtype = torch.float32 if is_slow else x.dtype
        taps = _get_binomial_filter(channels, 1.0, x.device, dtype)
        return convolve(x.to(dtype), taps, stride=2, padding=1, groups=channels).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Downsample.apply(gradient, not ctx.transposed), None


def upsample_images(images: Tensor) -> Tensor:
    """Upsample N×3×H×W images to N×3×2H×2W with the low-pass filter."""
    # A dense 3×3-channel kernel is faster than three groups of one.
    taps = _get_binomial_filter(3, 4.0, images.device, images.dtype)
    kernel = taps * torch.eye(3, device=images.device, dtype=images.dtype)[:, :, None, None]
    return F.conv_transpose2d(images, kernel, stride=2, padding=1)


class EqualizedLinear(nn.Module):
    """A fully connected layer with an equalized learning rate: its weights are scaled at run time."""

    def __init__(
        self,
        input_width: int,
        output_width: int,
        *,
        initial_bias: float = 0.0,
        learning_rate_scale: float = 1.0,
        has_activation: bool = False,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(output_width, input_width) / learning_rate_scale)
        self.bias = nn.Parameter(torch.full((output_width,), initial_bias))
        self.has_activation = has_activation
        self.bias_gain = learning_rate_scale * (ACTIVATION_GAIN if has_activation else 1.0)
        self.weight_gain = self.bias_gain / math.sqrt(input_width)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addmm(self.bias, x, self.weight.t(), beta=self.bias_gain, alpha=self.weight_gain)
        return apply_activation(x) if self.has_activation else x


class EqualizedConv(nn.Module):
    """A 1×1 or 3×3 convolution with bias and activation. With `down`, a blur precedes a stride of 2."""

    def __init__(
        self, input_width: int, output_width: int, kernel_size: int, clamp: float | None, *, down: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(output_width, input_width, kernel_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(output_width))
        self.weight_gain = ACTIVATION_GAIN / math.sqrt(input_width * kernel_size**2)
        self.padding = kernel_size // 2
        self.clamp = clamp
        self.down = down

    def forward(self, x: Tensor) -> Tensor:
        bias = (self.bias * ACTIVATION_GAIN).to(x.dtype)
        if not self.padding:
            return apply_activation(F.conv2d(x, (self.weight * self.weight_gain).to(x.dtype), bias), self.clamp)
        if self.down:
            x = blur_features(x, padding=2)
        stride = 2 if self.down else 1
        return apply_activation(convolve_3x3(x, self.weight, bias, self.weight_gain, stride), self.clamp)
