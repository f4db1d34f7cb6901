"""Selection of the fastest implementation for each 3×3 convolution. Weights are O×I×3×3."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight
from torch.overrides import TorchFunctionMode

from sista_edge.kernels.convolution.matmul import MatmulTransposedConvolution, get_cached_transform, is_eager_cpu
from sista_edge.kernels.convolution.winograd import F4X4_3X3, F4X4_3X3_STRIDED, F6X6_3X3, WinogradAlgorithm
from sista_edge.kernels.hardware.cpu import has_slow_matmul

# Below these sizes, Winograd's transforms cost more than they save.
MIN_CHANNELS = 64
MIN_PIXELS = 2**9  # per batch
MIN_ELEMENTS = 2**18  # pixels × channels
# Stride 2 requires both of these, as does stride 1 if `has_slow_matmul`. F(6×6, 3×3) requires the height.
WIDE_LAYER_CHANNELS = 128
LARGE_OUTPUT_HEIGHT = 64
SAME_PADDING_ARGUMENTS = ((1, 1), (1, 1), (1, 1), 1)  # nn.Conv2d's stride, padding, dilation and groups


def convolve_3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, gain: float = 1.0, stride: int = 1) -> Tensor:
    """Convolve `x` with `gain * weight`. The padding is 1 if `stride` is 1, and 0 if `stride` is 2."""
    if algorithm := _select_winograd_algorithm(x, weight, stride, output_height=x.shape[2] // stride):
        y = _WinogradConvolution.apply(x, weight, gain, algorithm, False)
        return y if bias is None else y.add_(bias[:, None, None])
    return F.conv2d(x, _prepare_weight(weight, x, gain, is_transposed=False), bias, stride, 2 - stride)


def convolve_transposed_3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Apply a transposed convolution with stride 2: N×I×H×W to N×O×(2H + 1)×(2W + 1)."""
    if algorithm := _select_winograd_algorithm(x, weight, stride=2, output_height=x.shape[2]):
        return _WinogradConvolution.apply(x, weight, 1.0, algorithm, True)
    if _can_use_matmul(x) and not has_slow_matmul() and weight.shape[1] >= WIDE_LAYER_CHANNELS:
        return MatmulTransposedConvolution.apply(x, weight)
    return F.conv_transpose2d(x, _prepare_weight(weight, x, gain=1.0, is_transposed=True), stride=2)


class FastConvolutionMode(TorchFunctionMode):
    """Runs any network's 3×3 `nn.Conv2d` with stride 1 and padding 1 by Winograd, where that is faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and args[3:] == SAME_PADDING_ARGUMENTS:
            x, weight, bias = args[:3]
            if weight.shape[2:] == (3, 3) and _select_winograd_algorithm(x, weight, stride=1, output_height=x.shape[2]):
                # `weight[:]` is a temporary cache key, so its transform is freed. The caller may need a dense result.
                return convolve_3x3(x, weight[:], bias).contiguous(memory_format=torch.channels_last)
        return func(*args, **kwargs or {})


def _prepare_weight(weight: Tensor, x: Tensor, gain: float, is_transposed: bool) -> Tensor:
    """Return `gain * weight` in the dtype of `x`, for PyTorch's own convolution."""
    if x.is_cpu and x.dtype == torch.bfloat16:  # PyTorch would convert to channels-last in each call
        return get_cached_transform(weight, _to_channels_last_bf16, gain, is_transposed)
    return _convert_weight(weight, gain, x.dtype, is_transposed)


def _convert_weight(weight: Tensor, gain: float, dtype: torch.dtype, is_transposed: bool) -> Tensor:
    weight = (weight if gain == 1 else weight * gain).to(dtype)
    return weight.transpose(0, 1) if is_transposed else weight


def _to_channels_last_bf16(weight: Tensor, gain: float, is_transposed: bool) -> Tensor:
    return _convert_weight(weight, gain, torch.bfloat16, is_transposed).contiguous(memory_format=torch.channels_last)


def _can_use_matmul(x: Tensor) -> bool:
    return is_eager_cpu(x) and x.dtype == torch.float32  # bfloat16 is too imprecise for the transforms


def _select_winograd_algorithm(x: Tensor, weight: Tensor, stride: int, output_height: int) -> WinogradAlgorithm | None:
    """Return None if Winograd is unsuitable. `output_height` is that of the forward convolution."""
    if not _can_use_matmul(x) or (channel_count := min(weight.shape[:2])) < MIN_CHANNELS:
        return None
    is_large_layer = channel_count >= WIDE_LAYER_CHANNELS and output_height >= LARGE_OUTPUT_HEIGHT
    if has_slow_matmul() and (stride == 2 or not is_large_layer):
        return None
    if stride == 2:
        return F4X4_3X3_STRIDED if is_large_layer else None
    if x[:, 0].numel() < max(MIN_PIXELS, MIN_ELEMENTS // channel_count):
        return None
    return F6X6_3X3 if output_height >= LARGE_OUTPUT_HEIGHT else F4X4_3X3


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gain: float, algorithm: WinogradAlgorithm, is_transposed: bool
    ) -> Tensor:
        filters = get_cached_transform(weight, algorithm.transform_filters)  # α²×O×I
        ctx.save_for_backward(x if weight.requires_grad else None, weight, filters)
        ctx.settings = (x.shape, gain, algorithm, is_transposed)
        convolve = algorithm.convolve_transposed if is_transposed else algorithm.convolve_forward
        # Autograd forbids in-place changes to a view that a custom function returns, unless it is detached.
        return convolve(x, filters.mT, gain).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, filters = ctx.saved_tensors
        input_shape, gain, algorithm, is_transposed = ctx.settings
        needs_grad_x, needs_grad_weight = ctx.needs_input_grad[:2]
        grad_x = None
        grad_weight = None
        if torch.is_grad_enabled():  # double backward, for the discriminator's R1 penalty
            assert not is_transposed, "double backward is not implemented for the transposed convolution"
            grad_output = gain * grad_output
            if needs_grad_x:
                grad_x = conv2d_input(input_shape, weight, grad_output, algorithm.stride, algorithm.padding)
            if needs_grad_weight:
                grad_weight = conv2d_weight(x, weight.shape, grad_output, algorithm.stride, algorithm.padding)
            return grad_x, grad_weight, None, None, None
        if needs_grad_x:
            convolve = algorithm.convolve_forward if is_transposed else algorithm.convolve_transposed
            grad_x = convolve(grad_output, filters, gain)
        if needs_grad_weight and is_transposed:
            grad_weight = algorithm.compute_weight_gradient(grad_output, x, gain).transpose(0, 1)
        elif needs_grad_weight:
            grad_weight = algorithm.compute_weight_gradient(x, grad_output, gain)
        return grad_x, grad_weight, None, None, None
