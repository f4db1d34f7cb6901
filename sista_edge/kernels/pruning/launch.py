"""The launch configuration and the parameters of the kernels in prune.cu. This module needs no GPU.

A row is one channel of one image, a tile is one thread block's part of a row, and a word is a float's bits.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    from torch import Tensor

SOURCE_PATH = Path(__file__).with_name("prune.cu")
KERNEL_NAMES = ("prune_rows", "reset_rows", "select_tiles", "prune_tiles")
PLUGIN_NAMESPACE = "sista_edge"
PLUGIN_NAME = "PercentilePrune"
PLUGIN_VERSION = "1"

WARP_SIZE = 32
ITEMS_PER_THREAD = 16
MAX_THREADS = 1024  # per block, where one block holds a whole row
TILE_THREADS = 512  # per block, where a row has several tiles
TILE_DIGIT_BITS = 11  # the radix bits that each launch of select_tiles resolves
ROW_STATE_BYTES = 4 * (3 + 2**TILE_DIGIT_BITS)  # sizeof(RowState): three integers and the histogram


def get_macro_options(word_bits: int) -> list[str]:
    """Return the compiler options that define the macros of prune.cu, for floats of `word_bits` bits."""
    options = [f"-DWORD_BITS={word_bits}", f"-DITEMS_PER_THREAD={ITEMS_PER_THREAD}", f"-DMAX_THREADS={MAX_THREADS}"]
    return [*options, f"-DTILE_THREADS={TILE_THREADS}", f"-DTILE_DIGIT_BITS={TILE_DIGIT_BITS}"]


class KernelParams(ctypes.Structure):
    """The only argument of every kernel. The layout must match `KernelParams` in prune.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "fill", "gate", "output", "row_states")),
        *((name, ctypes.c_uint) for name in ("row_length", "rank", "rows_per_image", "tiles_per_row")),
        ("remaining_bits", ctypes.c_uint),
    )


class BufferAddresses(NamedTuple):
    """Device pointers, in the order of `KernelParams`."""

    x: int  # N×C×H×W, contiguous
    fill: int  # N×C×H×W, or 0
    gate: int  # N int32 values, or 0
    output: int  # N×C×H×W; may equal `x`
    workspace: int  # `LaunchPlan.workspace_bytes` bytes, uninitialized

    @classmethod
    def from_tensors(cls, *tensors: "Tensor | None") -> Self:
        return cls(*(0 if tensor is None else tensor.data_ptr() for tensor in tensors))


class KernelLaunch(NamedTuple):
    kernel_name: str
    block_count: int
    threads_per_block: int
    params: KernelParams


class LaunchPlan:
    """The radix select of the value at `rank` in each sorted row of an input of `shape`, N×C×H×W."""

    def __init__(self, shape: Sequence[int], element_bytes: int, rank: int) -> None:
        batch_size, self.channel_count, height, width = shape
        self.row_count = batch_size * self.channel_count
        self.row_length = height * width
        self.word_bits = 8 * element_bytes
        self.rank = rank
        self.is_tiled = self.row_length > MAX_THREADS * ITEMS_PER_THREAD  # a row exceeds the registers of one block
        self.workspace_bytes = self.row_count * ROW_STATE_BYTES if self.is_tiled else 0

    def iter_launches(self, buffers: BufferAddresses) -> Iterator[KernelLaunch]:
        """Yield the launches in stream order. None needs a device-to-host copy or a synchronization."""
        warps_per_row = math.ceil(self.row_length / (WARP_SIZE * ITEMS_PER_THREAD))
        threads_per_block = TILE_THREADS if self.is_tiled else WARP_SIZE * warps_per_row
        tiles_per_row = math.ceil(self.row_length / (threads_per_block * ITEMS_PER_THREAD))
        shared_params = (*buffers, self.row_length, self.rank, self.channel_count, tiles_per_row)

        def create_launch(kernel_name: str, block_count: int, remaining_bits: int = 0) -> KernelLaunch:
            params = KernelParams(*shared_params, remaining_bits)
            return KernelLaunch(kernel_name, block_count, threads_per_block, params)

        if not self.is_tiled:
            yield create_launch("prune_rows", self.row_count)
            return
        yield create_launch("reset_rows", self.row_count)
        for remaining_bits in range(self.word_bits, 0, -TILE_DIGIT_BITS):  # most significant digit first
            yield create_launch("select_tiles", self.row_count * tiles_per_row, remaining_bits)
        yield create_launch("prune_tiles", self.row_count * tiles_per_row)
