"""Convolution as matrix multiplication: blocking, cached weight layouts, and the transposed convolution."""

from collections.abc import Callable, Hashable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

PIXELS_PER_BLOCK = 1024  # input pixels per multiplication, so that its result stays in the CPU cache
_transform_cache = WeakIdKeyDictionary()  # weight -> {(transform, arguments): (weight state, result)}


def is_eager_cpu(x: Tensor) -> bool:
    """Return whether `x` is on the CPU, outside autocast, compilation and export, as the CPU fast paths require."""
    return x.is_cpu and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))


def iter_blocks(shape: torch.Size, block_size: int) -> Iterator[tuple[slice, slice]]:
    """Yield (image, row) slices that split `shape`, N×rows×columns, into blocks of about `block_size` cells.

    A block is either several whole images or consecutive rows of one image.
    """
    image_count, row_count, column_count = shape
    images_per_block = max(1, block_size // (row_count * column_count))
    rows_per_block = max(1, block_size // column_count)
    for image in range(0, image_count, images_per_block):
        for row in range(0, row_count, rows_per_block):
            yield slice(image, image + images_per_block), slice(row, row + rows_per_block)


def to_tap_major(weight: Tensor) -> Tensor:
    """Copy `weight`, O×I×3×3, to 9×O×I. This is several times faster if `weight` is channels-last."""
    return weight.permute(2, 3, 0, 1).clone(memory_format=torch.contiguous_format).flatten(0, 1)


def from_tap_major(taps: Tensor, out_channels: int, in_channels: int) -> Tensor:
    """Copy `taps`, 9×O×I or a flattened form of it, to a channels-last O×I×3×3."""
    weight = taps.view(3, 3, out_channels, in_channels).permute(2, 3, 0, 1)
    return weight.contiguous(memory_format=torch.channels_last)


def get_cached_transform(weight: Tensor, transform: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    """Return `transform(weight, *arguments)`, which is cached while `weight` is frozen and unmodified.

    `transform` must not return a view of `weight`: the cache entry would keep its own weak key alive.
    """
    if torch.compiler.is_compiling():  # the transform belongs in the graph, and a fake tensor has no data pointer
        return transform(weight, *arguments)
    if weight.requires_grad or weight.is_inference():
        _transform_cache.pop(weight, None)  # a fused optimizer step does not increment `_version`
        return transform(weight, *arguments)
    key = (transform, arguments)
    state = (weight._version, weight.data_ptr())
    entries = _transform_cache.setdefault(weight, {})
    if key not in entries or entries[key][0] != state:
        with torch.inference_mode(False):  # a later call may save the result for a backward pass
            entries[key] = (state, transform(weight, *arguments))
    return entries[key][1]


class MatmulTransposedConvolution(torch.autograd.Function):
    """Maps `x`, N×I×H×W, and `weight`, O×I×3×3, to N×O×(2H + 1)×(2W + 1), by a multiplication and col2im.

    It serves small inputs, for which oneDNN's weight gradient is slow with AVX2.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        matrix = get_cached_transform(weight, to_tap_major).flatten(0, 1)  # 9O×I
        ctx.save_for_backward(x, matrix)
        output_shape = (batch_size, len(weight), 2 * height + 1, 2 * width + 1)
        output = torch.empty(output_shape, memory_format=torch.channels_last).zero_()
        pixels = x.permute(0, 2, 3, 1)  # N×H×W×I
        patches = _view_patches(output)  # N×H×W×3×3×O
        for block in iter_blocks(pixels.shape[:3], PIXELS_PER_BLOCK):
            products = (pixels[block] @ matrix.T).view(patches[block].shape)
            # col2im. Adjacent patches overlap, so each tap needs a separate addition.
            for row, column in product(range(3), repeat=2):
                patches[block][..., row, column, :].add_(products[..., row, column, :])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, matrix = ctx.saved_tensors
        needs_grad_x, needs_grad_weight = ctx.needs_input_grad
        pixels = x.permute(0, 2, 3, 1)  # N×H×W×I
        grad_patches = _view_patches(grad_output)  # N×H×W×3×3×O
        grad_pixels = x.new_empty(pixels.shape)
        grad_matrix = torch.zeros_like(matrix)  # 9O×I
        for block in iter_blocks(pixels.shape[:3], PIXELS_PER_BLOCK):
            grad_products = grad_patches[block].reshape(-1, len(matrix))  # im2col: pixels×9O
            if needs_grad_x:
                torch.mm(grad_products, matrix, out=grad_pixels[block].flatten(0, 2))
            if needs_grad_weight:
                grad_matrix.addmm_(grad_products.T, pixels[block].flatten(0, 2))
        grad_x = grad_pixels.permute(0, 3, 1, 2) if needs_grad_x else None
        grad_weight = from_tap_major(grad_matrix, grad_output.shape[1], x.shape[1]) if needs_grad_weight else None
        return grad_x, grad_weight


def _view_patches(output: Tensor) -> Tensor:
    """View `output` as N×H×W×3×3×O: the 3×3 patch to which each input pixel contributes."""
    return output.unfold(2, 3, 2).unfold(3, 3, 2).permute(0, 2, 3, 4, 5, 1)
