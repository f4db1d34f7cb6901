"""Winograd's minimal filtering F(m×m, 3×3) (Lavin and Gray, 2016). PyTorch has none for float32 on a CPU.

An input tile d and a filter g give the m×m output tile

    Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A.

Summed over the channels, each of the α² elementwise products becomes one matrix multiplication.
"Input" and "output" refer to the forward convolution, also where its transpose is computed.
In shapes, I and O count the input and output channels, and P counts the tiles of one block.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from sista_edge.kernels.convolution.matmul import from_tap_major, iter_blocks, to_tap_major

TILES_PER_BLOCK = 256  # large enough for an efficient multiplication, and small enough for the CPU cache


def _compute_toom_cook_matrices(points: Sequence[float], filter_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return Bᵀ (α×α), G (α×r) and A (α×m) of F(m, r), where r is `filter_size` and α = m + r - 1.

    The α interpolation points are `points` and infinity.
    """

    def build_vandermonde(column_count: int) -> Tensor:
        finite_rows = torch.tensor(points, dtype=torch.float64)[:, None] ** torch.arange(column_count)
        return torch.cat([finite_rows, torch.eye(column_count)[-1:]])

    alpha = len(points) + 1
    b_transposed = build_vandermonde(alpha).inverse().T.float()
    return b_transposed, build_vandermonde(filter_size).float(), build_vandermonde(alpha - filter_size + 1).float()


class WinogradAlgorithm:
    """F(m×m, 3×3) from its interpolation `points`. The padding is 1 if `stride` is 1, and 0 if `stride` is 2."""

    def __init__(self, points: Sequence[float], stride: int) -> None:
        b_transposed, g, a = _compute_toom_cook_matrices(points, filter_size=3 if stride == 1 else 2)
        if stride == 2:
            # Polyphase decomposition: F(m, 2) filters the even pixels with taps 0 and 2, and tap 1 scales the odd ones.
            even_count, odd_count = a.shape
            pixel_indices = torch.arange(even_count + odd_count)
            interleaved_columns = pixel_indices // 2 + even_count * (pixel_indices % 2)
            b_transposed = torch.block_diag(b_transposed, torch.eye(odd_count))[:, interleaved_columns]
            g = torch.block_diag(g, torch.ones(odd_count, 1))[:, [0, 2, 1]]
            a = torch.cat([a, torch.eye(odd_count)])
        self.input_transform = b_transposed.contiguous()  # Bᵀ: α×input_tile_size, applied along both axes
        self.output_transform = a  # A: α×m, applied along both axes
        self.filter_transform = torch.kron(g, g)  # G ⊗ G: α²×9
        self.stride = stride
        self.padding = 2 - stride
        self.input_tile_size = b_transposed.shape[1]
        self.output_tile_size = a.shape[1]
        self.input_tile_stride = stride * self.output_tile_size

    def transform_filters(self, weight: Tensor) -> Tensor:
        """Return G g Gᵀ, α²×O×I, for `weight`, O×I×3×3."""
        return (self.filter_transform @ to_tap_major(weight).flatten(1)).view(-1, *weight.shape[:2])

    def convolve_forward(self, x: Tensor, filters: Tensor, gain: float) -> Tensor:
        """Convolve `x`, N×I×H×W, with the transformed `filters`, α²×I×O, and scale by `gain`."""
        input_tiles = self._view_input_tiles(x)
        tile_size = self.output_tile_size
        padded_size = (tile_size * tile_count for tile_count in input_tiles.shape[3:5])
        y = torch.empty((len(x), filters.shape[2], *padded_size), memory_format=torch.channels_last)
        output_tiles = _view_tiles(y, tile_size, tile_size)  # m×m×N×rows×columns×O
        inverse_transform = (gain**0.5 * self.output_transform.T).contiguous()  # Aᵀ, applied twice
        for block in _iter_tile_blocks(input_tiles):
            products = torch.bmm(_transform_tiles(self.input_transform, input_tiles[block]), filters)  # α²×P×O
            output_tiles[block] = _transform_tiles(inverse_transform, products).view(output_tiles[block].shape)
        height, width = (self._compute_output_size(size) for size in x.shape[2:])
        return y[..., :height, :width]

    def convolve_transposed(self, y: Tensor, filters: Tensor, gain: float) -> Tensor:
        """Apply the transpose of `convolve_forward` to `y`, N×O×H×W, with `filters` of α²×O×I."""
        output_tiles = self._view_output_tiles(y)
        tile_size = self.input_tile_size
        tile_stride = self.input_tile_stride
        padded_size = (tile_stride * (tile_count - 1) + tile_size for tile_count in output_tiles.shape[3:5])
        x = torch.empty((len(y), filters.shape[2], *padded_size), memory_format=torch.channels_last).zero_()
        input_tiles = _view_tiles(x, tile_size, tile_stride)  # tile_size×tile_size×N×rows×columns×I
        inverse_transform = (gain**0.5 * self.input_transform.T).contiguous()  # B, applied twice
        for block in _iter_tile_blocks(output_tiles):
            products = torch.bmm(_transform_tiles(self.output_transform, output_tiles[block]), filters)
            results = _transform_tiles(inverse_transform, products).view(input_tiles[block].shape)
            # Overlap-add. Within each of the four regions, the tiles do not overlap.
            for region in product((slice(tile_stride), slice(tile_stride, None)), repeat=2):
                input_tiles[block][region].add_(results[region])
        bottom, right = (self.stride * (size - 1) + 3 - self.padding for size in y.shape[2:])
        return x[..., self.padding : bottom, self.padding : right]

    def compute_weight_gradient(self, x: Tensor, grad_y: Tensor, gain: float) -> Tensor:
        """Return Gᵀ [Σ (A ∂Y Aᵀ) ⊙ (Bᵀ d B)] G times `gain`, O×I×3×3. The sum is over all tiles."""
        input_tiles = self._view_input_tiles(x)
        grad_tiles = self._view_output_tiles(grad_y)
        grad_filters = x.new_empty(len(self.filter_transform), grad_y.shape[1], x.shape[1])  # α²×O×I
        for index, block in enumerate(_iter_tile_blocks(input_tiles)):
            grad_filters.baddbmm_(
                _transform_tiles(self.output_transform, grad_tiles[block]).mT,  # α²×O×P
                _transform_tiles(self.input_transform, input_tiles[block]),  # α²×P×I
                beta=index > 0,  # the first block overwrites the uninitialized values
            )
        taps = gain * self.filter_transform.T @ grad_filters.flatten(1)
        return from_tap_major(taps, grad_y.shape[1], x.shape[1])

    def _compute_output_size(self, input_size: int) -> int:
        return (input_size + 2 * self.padding - 3) // self.stride + 1

    def _view_input_tiles(self, x: Tensor) -> Tensor:
        """Zero-pad `x` to a whole number of overlapping tiles, and return `_view_tiles` of it."""
        last_tile_indices = ((self._compute_output_size(size) - 1) // self.output_tile_size for size in x.shape[2:])
        height, width = (index * self.input_tile_stride + self.input_tile_size for index in last_tile_indices)
        padded = _pad_to_size(x, self.padding, height, width)
        return _view_tiles(padded, self.input_tile_size, self.input_tile_stride)

    def _view_output_tiles(self, y: Tensor) -> Tensor:
        """Zero-pad `y` to a whole number of m×m tiles, and return `_view_tiles` of it."""
        tile_size = self.output_tile_size
        height, width = (size + -size % tile_size for size in y.shape[2:])
        return _view_tiles(_pad_to_size(y, 0, height, width), tile_size, tile_size)


# The comments give α²/m², the multiplications per output pixel and channel pair. Direct convolution has 9.
# For F(4×4, 3×3), these points have a smaller rounding error than the usual 0, ±1 and ±2.
F4X4_3X3 = WinogradAlgorithm((0, 0.625, -0.625, 1.5, -1.5), stride=1)  # 2.25
F6X6_3X3 = WinogradAlgorithm((0, 0.5, -0.5, 1, -1, 2, -2), stride=1)  # 1.78
F4X4_3X3_STRIDED = WinogradAlgorithm((0, 1, -1, 0.5), stride=2)  # 5.06


def _pad_to_size(x: Tensor, padding: int, height: int, width: int) -> Tensor:
    """Zero-pad `x` to `height`×`width`, with `padding` at the top and left. `F.pad` would write twice."""
    if (height, width) == x.shape[2:]:
        return x
    padded = torch.empty((len(x), x.shape[1], height, width), memory_format=torch.channels_last)
    bottom = padding + x.shape[2]
    right = padding + x.shape[3]
    padded[..., :padding, :] = 0
    padded[..., bottom:, :] = 0
    padded[..., :padding] = 0
    padded[..., right:] = 0
    padded[..., padding:bottom, padding:right] = x
    return padded


def _view_tiles(x: Tensor, tile_size: int, tile_stride: int) -> Tensor:
    """View `x`, N×C×H×W, as tile_size×tile_size×N×rows×columns×C, where rows and columns count tiles."""
    return x.unfold(2, tile_size, tile_stride).unfold(3, tile_size, tile_stride).permute(4, 5, 0, 2, 3, 1)


def _iter_tile_blocks(tiles: Tensor) -> Iterator[tuple[slice, ...]]:
    """Yield the index of each block of `tiles`, which has the layout of `_view_tiles`."""
    return ((slice(None), slice(None), *block) for block in iter_blocks(tiles.shape[2:5], TILES_PER_BLOCK))


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Return M d Mᵀ, k²×P×C, for M = `matrix`, k×n, and each tile d of `tiles`, n×n×…×C or n²×P×C."""
    k, n = matrix.shape
    left_product = torch.bmm(matrix.expand(n, -1, -1), tiles.reshape(n, n, -1).transpose(0, 1))  # n×k×PC
    return torch.bmm(matrix.expand(k, -1, -1), left_product.transpose(0, 1)).view(k**2, -1, tiles.shape[-1])
