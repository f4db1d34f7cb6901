"""Batched image primitives for square N×C×H×W float tensors."""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
OPPONENT_AXES = ((1 / 3, 1 / 3, 1 / 3), (0.5, 0.0, -0.5), (-0.25, 0.5, -0.25))
OPPONENT_INVERSE = ((1.0, 1.0, -2 / 3), (1.0, 0.0, 4 / 3), (1.0, -1.0, -2 / 3))


def compute_luma(images: Tensor) -> Tensor:
    """Convert N×3×H×W RGB to N×1×H×W."""
    return (images * images.new_tensor(LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)


def to_opponent_colors(images: Tensor) -> Tensor:
    """Convert RGB to three nearly uncorrelated channels: gray, red minus blue, and green minus magenta."""
    return (images.new_tensor(OPPONENT_AXES) @ images.flatten(2)).view(images.shape)


def from_opponent_colors(opponents: Tensor) -> Tensor:
    return (opponents.new_tensor(OPPONENT_INVERSE) @ opponents.flatten(2)).view(opponents.shape)


def build_dct_matrix(size: int, device: torch.device) -> Tensor:
    """Return the orthonormal DCT-II matrix, whose row k has a frequency of k / (2 `size`) cycles per pixel."""
    return torch.tensor(_compute_dct_matrix(size), device=device)


@cache
def _compute_dct_matrix(size: int) -> NDArray[np.float32]:
    """An array, unlike a tensor, can be cached during an export, and becomes one constant of the graph."""
    indices = np.arange(size)
    scales = np.sqrt(np.where(indices, 2, 1) / size)
    return (scales[:, None] * np.cos(np.pi / size * indices[:, None] * (indices + 0.5))).astype(np.float32)


def convolve_images(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each image with its own kernel, with mirrored borders. `kernels` is N×1×K×K, where K is odd."""
    size = images.shape[-1]
    radius = kernels.shape[-1] // 2
    positions = torch.arange(-radius, size + radius, device=images.device) % (2 * size)
    indices = torch.minimum(positions, 2 * size - 1 - positions)  # unlike F.pad, this allows any radius
    padded = images.index_select(2, indices).index_select(3, indices)
    shape = [16 * math.ceil(len(indices) / 16)] * 2  # a size with small factors transforms faster
    product = torch.fft.rfft2(padded, shape) * torch.fft.rfft2(kernels, shape)
    return torch.fft.irfft2(product, shape).narrow(2, 2 * radius, size).narrow(3, 2 * radius, size)


def blur_with_tensor_sigma(images: Tensor, sigmas: Tensor) -> Tensor:
    """Apply a Gaussian blur that is differentiable in `sigmas`: one standard deviation in pixels, or one per image.

    This rounds differently from `blur_with_constant_sigma`, so exchanging the two changes seeded results.
    """
    positions = torch.arange(images.shape[-1], device=images.device)
    distances = (positions[:, None] - positions) / sigmas.view(-1, 1, 1, 1).clamp(min=0.05)
    exponents = -distances.square() / 2
    # Subnormal weights would make a CPU's matrix products slow.
    matrices = exponents.masked_fill(exponents < -30, -torch.inf).softmax(-1)
    return matrices @ images @ matrices.mT


def blur_with_constant_sigma(images: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur with one positive standard deviation `sigma`, in pixels, to all images."""
    matrix = _build_gaussian_matrix(images.shape[-1], sigma, images.device)
    return matrix @ (images @ matrix.T)  # faster than a wide convolution


@cache
def _build_gaussian_matrix(size: int, sigma: float, device: torch.device) -> Tensor:
    """Return a `size`×`size` matrix whose row i is a Gaussian centered on i, normalized to sum to 1."""
    positions = torch.arange(size, device=device)
    return (-((positions[:, None] - positions) / sigma).square() / 2).softmax(1)


def generate_noise_field(shape: tuple[int, int, int], exponent: float, device: torch.device) -> Tensor:
    """Return standardized noise of `shape` (N, C, side) whose amplitude spectrum is 1 / frequency ** `exponent`."""
    image_count, channel_count, size = shape
    frequencies = torch.fft.fftfreq(size, device=device)
    radii = torch.hypot(frequencies[:, None], frequencies[: size // 2 + 1]).clamp(min=1 / size)
    white_noise = torch.randn(image_count, channel_count, size, size, device=device)
    field = torch.fft.irfft2(torch.fft.rfft2(white_noise) * radii**-exponent, s=(size, size))
    return F.instance_norm(field)


def crop_center(images: Tensor, max_size: int) -> Tensor:
    """Return the central window of `max_size`×`max_size`, or `images` if they are no larger."""
    excess = int(images.shape[-1]) - max_size
    return images if excess <= 0 else images.narrow(2, excess // 2, max_size).narrow(3, excess // 2, max_size)


def crop_randomly(images: Tensor, size: int) -> Tensor:
    """Cut one `size`×`size` window from each image at a random offset, without resampling."""
    offsets = torch.randint(images.shape[-1] - size + 1, (len(images), 2)).tolist()
    windows = zip(images, offsets, strict=True)
    return torch.stack([image[:, top : top + size, left : left + size] for image, (top, left) in windows])


def rotate_images(images: Tensor, first_variant: int = 0) -> Tensor:
    """Turn each square image on its side or upside down, in four variants that alternate from `first_variant`.

    The result keeps its domain and loses much of its class.
    """
    variants = (lambda x: x.rot90(1, (1, 2)), lambda x: x.flip(1), lambda x: x.rot90(3, (1, 2)), lambda x: x.flip(1, 2))
    return torch.stack([variants[index % len(variants)](image) for index, image in enumerate(images, first_variant)])


def shuffle_quadrants(images: Tensor) -> Tensor:
    """Return mosaics of turned quadrants of random `images`. An odd size loses a row and a column."""
    size = images.shape[-1] // 2
    quadrants = images.unfold(2, size, size).unfold(3, size, size).movedim(1, 3).flatten(0, 2)
    shuffled = rotate_images(quadrants[torch.randperm(len(quadrants))])
    return shuffled.view(-1, 2, 2, 3, size, size).permute(0, 3, 1, 4, 2, 5).reshape(-1, 3, 2 * size, 2 * size)


def sample_views(images: Tensor, size: int, max_log_zoom: float = 0.25) -> Tensor:
    """Return a random crop of each image, zoomed by up to exp(`max_log_zoom`) and mirrored half the time."""
    log_zooms = images.new_empty(len(images)).uniform_(-max_log_zoom, max_log_zoom)
    scales = (size / images.shape[-1] * log_zooms.exp()).clamp(max=1)
    x_offsets, y_offsets = images.new_empty(2, len(images)).uniform_(-1, 1) * (1 - scales)
    signs = torch.where(torch.rand_like(scales) < 0.5, -1, 1)
    zeros = torch.zeros_like(scales)
    matrices = torch.stack([signs * scales, zeros, x_offsets, zeros, scales, y_offsets], 1)
    return warp_affine(images, matrices.view(-1, 2, 3), size=size)


def warp_affine(images: Tensor, matrices: Tensor, padding: str = "border", size: int | None = None) -> Tensor:
    """Resample `images` to `size`, if given. The N×2×3 `matrices` map output to input coordinates from -1 to 1."""
    shape = [*images.shape[:2], size, size] if size else list(images.shape)
    grid = F.affine_grid(matrices, shape, align_corners=False)
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)
