"""Operators that copy from the shots themselves, for effects that no parametric operator has.

After the tensor from the shots, their arguments are those of the `operators` module.
"""

import cv2
import numpy as np
import torch
from torch import Tensor

from sista_edge.runtime.adapt.style.operators import interpolate_geometrically
from sista_edge.runtime.data.image_ops import blur_with_tensor_sigma, compute_luma
from sista_edge.runtime.data.tensors import to_array, to_pixels, to_tensor

PALETTE_SIZE = 12
PALETTE_SAMPLE_COUNT = 8192
QUANTILE_COUNT = 128
TEXTURE_SIGMA = 4.0  # in pixels: finer detail of a shot is its texture
MEDIAN_WINDOW_SIZE = 15  # an occluder is narrower than half of this
COVERAGE_RANGE = (0.02, 0.25)


def extract_palette(shots: Tensor) -> Tensor:
    """Return `PALETTE_SIZE`×3 colors, evenly spaced along the principal axis of the shots' colors."""
    colors = shots.movedim(1, -1).flatten(0, 2)
    colors = colors[torch.randint(len(colors), (PALETTE_SAMPLE_COUNT,))]
    scores = colors @ torch.linalg.eigh(colors.T.cov()).eigenvectors[:, -1]
    positions = (PALETTE_SIZE - 1) * (scores - scores.min()) / (scores.max() - scores.min() + 1e-6)
    distances = torch.arange(PALETTE_SIZE, device=shots.device)[:, None] - positions
    return (-4 * distances.square()).softmax(1) @ colors


def apply_color_map(palette: Tensor, images: Tensor, parameters: Tensor) -> Tensor:
    """Map luma to `palette`, as a thermal camera does. The parameters are its direction and gamma."""
    luma = compute_luma(images) ** interpolate_geometrically(parameters[1], 0.5, 2)
    positions = (PALETTE_SIZE - 1) * torch.where(parameters[0] < 0.5, luma, 1 - luma)[:, 0]
    lower_indices = positions.long().clamp(0, PALETTE_SIZE - 2)
    fractions = (positions - lower_indices)[..., None]
    return torch.lerp(palette[lower_indices], palette[lower_indices + 1], fractions).movedim(-1, 1)


def extract_luma_quantiles(shots: Tensor) -> Tensor:
    return compute_luma(shots).flatten(1).quantile(torch.linspace(0, 1, QUANTILE_COUNT, device=shots.device), 1).T


def match_histogram(quantiles: Tensor, images: Tensor, parameters: Tensor) -> Tensor:
    """Give the luma a shot's histogram, such as that of a drawing on white paper. The parameter is the blend."""
    luma = compute_luma(images)
    ranks = luma.flatten(1).argsort().argsort() * QUANTILE_COUNT // luma[0].numel()
    matched = quantiles[torch.randint(len(quantiles), (len(images),))].gather(1, ranks).view_as(luma)
    chroma = (images - luma) * (8 * matched * (1 - matched)).clamp(max=1)  # black and white have no color
    return torch.lerp(images, matched + chroma, (0.5 + parameters[0]).clamp(max=1))


def extract_textures(shots: Tensor) -> Tensor:
    return shots - blur_with_tensor_sigma(shots, shots.new_tensor(TEXTURE_SIGMA))


def overlay_texture(textures: Tensor, images: Tensor, parameters: Tensor) -> Tensor:
    """Add a random window of a shot's fine detail, for patterns such as interference."""
    return images + 1.2 * parameters[0] * _sample_windows(textures, images)


def extract_occluders(shots: Tensor) -> Tensor:
    """Return N×6×H×W: `shots`, then three ranks from 0 to 1 of each pixel's difference from the local median.

    Rank 0 is the darkest pixel in the first, the most different in the second, and the brightest in the third.
    """
    medians = np.stack([cv2.medianBlur(pixels, MEDIAN_WINDOW_SIZE) for pixels in to_array(to_pixels(2 * shots - 1))])
    differences = shots - to_tensor(medians, shots.device) / 255
    scores = torch.stack([differences.mean(1), -differences.abs().amax(1), -differences.mean(1)], 1)
    ranks = scores.flatten(2).argsort().argsort() / scores[0, 0].numel()
    return torch.cat([shots, ranks.view(scores.shape)], 1)


def paste_occluders(occluders: Tensor, images: Tensor, parameters: Tensor) -> Tensor:
    """Paste the thin structures of a shot, such as dirt or dropped lines, in their own colors.

    The parameters are the fraction of the image that they cover, and whether they are dark, either or bright.
    """
    colors, ranks = _sample_windows(occluders, images).chunk(2, 1)
    selected_ranks = ranks.take_along_dim((2.99 * parameters[1]).long(), 1)
    coverage = interpolate_geometrically(parameters[0], *COVERAGE_RANGE)
    return torch.lerp(images, colors, (2.5 - 2 * selected_ranks / coverage).clamp(0, 1))


def _sample_windows(layers: Tensor, images: Tensor) -> Tensor:
    """Return a random window of one of `layers` for each of `images`. A window wraps around the border."""
    positions = torch.arange(images.shape[-1], device=layers.device)
    offsets = torch.randint(layers.shape[-1], (2, len(images), 1), device=layers.device)
    rows, columns = (offsets + positions) % layers.shape[-1]
    indices = torch.randint(len(layers), (len(images), 1, 1), device=layers.device)
    return layers[indices, :, rows[:, :, None], columns[:, None]].movedim(-1, 1)
