"""Appearance statistics of an image: its tone, and the strength, sparsity and orientation of its detail.

They need no classifier, most are logarithmic, and they export to ONNX. Images are N×3×H×W from 0 to 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.data.image_ops import crop_center, to_opponent_colors

MIN_LEVEL_SIZE = 4
MAX_DETAIL_SIZE = 112  # of the window that is measured at each level, which bounds the cost
# Every threshold lies between two 8-bit levels, so that rounding cannot change a comparison.
FLATNESS_THRESHOLDS = (0.5 / 255, 7.5 / 255)
CLIPPING_MARGIN = 7.5 / 255
CURVATURE_FLOOR = 5e-4
GRID_SIZE = 16  # cells per side, over which `measure_structure` averages sensor noise away
MIN_CELL_SIZE = 4


def measure_structure(pixels: Tensor) -> Tensor:
    """Return the largest difference of a grid cell from its neighbors in each image, in the units of `pixels`.

    It is near 0 for a blank frame, even one with noise or a gradient.
    """
    size = int(pixels.shape[-1])
    cells = F.avg_pool2d(pixels.float(), max(size // GRID_SIZE, min(MIN_CELL_SIZE, size // 4)))
    return (cells[:, :, 1:-1, 1:-1] - F.avg_pool2d(cells, 3, 1)).abs().amax((1, 2, 3))


def count_statistics(level_count: int) -> int:
    return 10 + len(FLATNESS_THRESHOLDS) + 11 * level_count


def compute_statistics(images: Tensor, level_count: int = 4) -> Tensor:
    """Return N×`count_statistics(level_count)` values. In a small image, the last pyramid level repeats."""
    images = images.contiguous()
    opponents = to_opponent_colors(images)
    columns = _compute_tone_statistics(images, opponents)
    differences = (images[:, :, 1:] - images[:, :, :-1]).abs()
    columns += [1.5 * _compute_log_mean(differences < threshold, 0.02) for threshold in FLATNESS_THRESHOLDS]
    for _ in range(level_count):
        columns += _compute_detail_statistics(crop_center(opponents, MAX_DETAIL_SIZE))
        if int(opponents.shape[-1]) >= 2 * MIN_LEVEL_SIZE:
            opponents = F.avg_pool2d(opponents, 2)
    return torch.stack(columns, 1)


def _compute_tone_statistics(images: Tensor, opponents: Tensor) -> list[Tensor]:
    """Return the mean color, the shape of the luma histogram, the clipped fractions and the saturation."""
    luma = opponents[:, :1]
    centered = luma - luma.mean((2, 3), keepdim=True)
    deviation = _compute_mean(centered.square()).sqrt() + 1e-3
    mean_color = 3 * opponents.mean((2, 3))
    return [
        *(mean_color[:, channel] for channel in range(3)),
        _compute_log_mean(luma, 0.01),
        deviation.log(),
        _compress_range(_compute_mean(centered.square() * centered) / deviation**3),
        _compute_log_mean(centered.abs(), 1e-3) - deviation.log(),
        _compute_log_mean(images > 1 - CLIPPING_MARGIN, 0.03),
        _compute_log_mean(images < CLIPPING_MARGIN, 0.03),
        _compute_log_mean(opponents[:, 1:].abs(), 2e-3),
    ]


def _compute_detail_statistics(opponents: Tensor) -> list[Tensor]:
    """Return statistics of the second differences. Ratios between their norms measure sparsity."""
    doubled_center = 2 * opponents[..., 1:-1, 1:-1]
    horizontal = opponents[..., 1:-1, 2:] + opponents[..., 1:-1, :-2] - doubled_center
    vertical = opponents[..., 2:, 1:-1] + opponents[..., :-2, 1:-1] - doubled_center
    luma = opponents[:, :1]
    falling = luma[..., 2:, 2:] + luma[..., :-2, :-2] - doubled_center[:, :1]
    rising = luma[..., 2:, :-2] + luma[..., :-2, 2:] - doubled_center[:, :1]
    curvature = horizontal.abs() + vertical.abs()
    energy = curvature[:, :1].square()
    log_norm = _compute_log_mean(energy, CURVATURE_FLOOR**2) / 2
    laplacian = horizontal[:, :1] + vertical[:, :1]
    directions = (horizontal[:, :1], vertical[:, :1], falling, rising)
    x, y, u, v = (_compute_log_mean(direction.square(), 4 * CURVATURE_FLOOR**2) / 2 for direction in directions)
    return [
        _compute_log_mean(curvature[:, :1], CURVATURE_FLOOR),
        log_norm,
        _compute_log_mean(energy.square(), CURVATURE_FLOOR**4) / 4,
        _compute_mean((curvature[:, :1] + 8 * CURVATURE_FLOOR).log()),
        _compute_log_mean(curvature[:, 1:], 4 * CURVATURE_FLOOR),
        _compress_range(_compute_mean(laplacian.square() * laplacian) / (3 * log_norm).exp()),
        x - y,
        u - v,
        x + y - u - v,
        *map(_compute_edge_asymmetry, (luma, luma.mT)),
    ]


def _compute_edge_asymmetry(luma: Tensor) -> Tensor:
    """Return how much more abruptly edges begin than end along a row, as they do in a trail or an echo."""
    slopes = (luma[..., 1:] - luma[..., :-1]).abs()
    changes = slopes[..., 1:] - slopes[..., :-1]
    energy = changes.square()
    return 3 * _compute_mean(energy * changes) / (_compute_mean(energy * changes.abs()) + (8 * CURVATURE_FLOOR) ** 3)


def _compress_range(values: Tensor) -> Tensor:
    """Return the signed logarithm of 1 + |`values`|."""
    return values.sign() * (1 + values.abs()).log()


def _compute_mean(values: Tensor) -> Tensor:
    return values.float().mean((1, 2, 3))


def _compute_log_mean(values: Tensor, offset: float) -> Tensor:
    return (_compute_mean(values) + offset).log()
