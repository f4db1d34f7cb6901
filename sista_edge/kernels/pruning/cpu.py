"""Percentile pruning on a CPU: NumPy's SIMD `partition`, then a masked write, on cache-sized blocks."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ELEMENTS_PER_BLOCK = 1 << 17
CHANNELS_PER_CACHE_LINE = 16
INNER_LOOP_LENGTH = 4096  # NumPy's ufuncs are slow if the last axis is much shorter

_ParallelRegion = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Symbols resolve to the OpenMP runtime that PyTorch links. GNU's, LLVM's and Intel's export GOMP_parallel.
_openmp = ctypes.CDLL(torch._C.__file__)

type Array = NDArray[Any]
type Block = tuple[int, slice]  # an image, and a range of its channels or segments


def select_thresholds(x: Tensor, rank: int, image_indices: Sequence[int]) -> Array:
    """Return the value at `rank` in each sorted channel, N×C. Images outside `image_indices` are uninitialized."""
    rows = x.flatten(2).numpy()  # N×C×HW
    batch_size, channel_count, row_length = rows.shape
    is_channels_last = not x.is_contiguous()
    thresholds = np.empty((batch_size, channel_count), rows.dtype)
    min_channels = CHANNELS_PER_CACHE_LINE if is_channels_last else 1
    channels_per_block = max(min_channels, ELEMENTS_PER_BLOCK // row_length)

    def select_block(block: Block) -> None:
        # `partition` reorders its input, so it needs a copy. For channels-last, the transpose is that copy.
        scratch: Array = cv2.transpose(_to_integer_view(rows[block].T)) if is_channels_last else rows[block].copy()
        scratch = scratch.view(rows.dtype).astype(np.float32, copy=False)  # `partition` is slow in float16
        scratch.partition(rank)  # channels_per_block×HW
        thresholds[block] = scratch[:, rank]

    run_in_parallel(select_block, _list_blocks(image_indices, channel_count, channels_per_block))
    return thresholds


def apply_thresholds(x: Tensor, thresholds: Array, fill: Tensor | None, image_indices: Sequence[int]) -> None:
    """Overwrite `x` below `thresholds`, N×C, with zeros or with `fill`, which has the memory format of `x`."""
    channel_count = x.shape[1]
    pixel_count = x.shape[2] * x.shape[3]
    # A segment is contiguous in memory: one channel or, for channels-last, all channels of several pixels.
    if x.is_contiguous():
        segment_length = pixel_count
        thresholds = thresholds[:, :, None]  # N×C×1
    else:
        pixels_per_segment = math.gcd(pixel_count, 1 << (INNER_LOOP_LENGTH // channel_count).bit_length())
        segment_length = pixels_per_segment * channel_count
        thresholds = np.tile(thresholds, pixels_per_segment)[:, None]  # N×1×segment_length
    values = _to_segment_view(x, segment_length)
    fill_values = None if fill is None else _to_segment_view(fill, segment_length)
    thresholds = np.broadcast_to(thresholds, values.shape)
    segments_per_block = max(1, ELEMENTS_PER_BLOCK // segment_length)

    def replace_block(block: Block) -> None:
        with np.errstate(invalid="ignore"):
            mask = values[block] < thresholds[block]
        words = _to_integer_view(values[block])
        if fill_values is None:
            np.multiply(words, np.logical_not(mask, out=mask), out=words)
        else:  # OpenCV's masked copy is vectorized; NumPy's and PyTorch's branch on every element
            cv2.copyTo(_to_integer_view(fill_values[block]), mask.view(np.uint8), words)

    run_in_parallel(replace_block, _list_blocks(image_indices, values.shape[1], segments_per_block))


def _list_blocks(image_indices: Sequence[int], length: int, step: int) -> list[Block]:
    return [(image, slice(start, start + step)) for image in image_indices for start in range(0, length, step)]


def _to_segment_view(x: Tensor, segment_length: int) -> Array:
    """View `x` in memory order, as N×segments×`segment_length`."""
    return (x if x.is_contiguous() else x.permute(0, 2, 3, 1)).view(len(x), -1, segment_length).numpy()


def _to_integer_view(values: Array) -> Array:
    """Reinterpret floats as integers, which a multiplication by 0 clears and by 1 preserves, even for NaN."""
    return values.view(f"i{values.itemsize}")


def run_in_parallel[Item](function: Callable[[Item], None], items: Sequence[Item]) -> None:
    """Call `function` once per item on PyTorch's OpenMP threads, and re-raise the first exception of any thread.

    `function` runs in parallel only while it releases the GIL, as NumPy and OpenCV do.
    OpenMP threads busy-wait after each operator, so a separate pool would compete with them for the cores.
    """
    pending_items = iter(items)
    errors = []

    def run_worker(_: object) -> None:
        try:
            for item in pending_items:
                function(item)
        except BaseException as error:  # ctypes would print and discard it
            errors.append(error)

    _openmp.GOMP_parallel(_ParallelRegion(run_worker), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
