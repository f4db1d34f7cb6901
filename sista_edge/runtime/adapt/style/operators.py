"""Image operators that change appearance and cannot move content: depiction, weather, optics, sensor and codec.

Each takes N×3×H×W images from 0 to 1, and `PARAMETER_COUNT`×N×1×1×1 parameters from 0 to 1. The first parameter
is its strength.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.data import image_ops
from sista_edge.runtime.data.image_ops import blur_with_tensor_sigma, compute_luma, generate_noise_field

PARAMETER_COUNT = 4
HYSTERESIS_STEPS = 10  # pixels by which a strong edge extends along a weak one
MAX_DEFOCUS_RADIUS = 13  # in pixels
MAX_MOTION_LENGTH = 40
BLOCK_SIZE = 8  # of the codec's transform


def interpolate_geometrically(fraction: Tensor, low: float, high: float) -> Tensor:
    return low * (high / low) ** fraction


def draw_lines(images: Tensor, parameters: Tensor) -> Tensor:
    """Draw black strokes on white along the local maxima of the gradient, as Canny's detector finds them.

    The parameters are the detector's scale and threshold, and the stroke width.
    """
    smoothed = blur_with_tensor_sigma(images, interpolate_geometrically(parameters[0], 0.8, 3))
    y_energy, x_energy = (slope.square().sum(1, keepdim=True) for slope in torch.gradient(smoothed, dim=(2, 3)))
    magnitude = (x_energy + y_energy).sqrt()
    padded = F.pad(magnitude, (1, 1, 1, 1), mode="replicate")
    x_neighbors = torch.maximum(padded[..., 1:-1, 2:], padded[..., 1:-1, :-2])
    y_neighbors = torch.maximum(padded[..., 2:, 1:-1], padded[..., :-2, 1:-1])
    is_maximum = magnitude >= torch.where(x_energy > y_energy, x_neighbors, y_neighbors)
    typical_magnitude = magnitude.square().mean((2, 3), keepdim=True).sqrt()
    threshold = interpolate_geometrically(parameters[1], 0.8, 4) * typical_magnitude + 2e-3
    edges = (is_maximum & (magnitude > threshold)).float()
    weak_edges = is_maximum & (magnitude > threshold / 2)
    for _ in range(HYSTERESIS_STEPS):
        edges = weak_edges * _dilate_mask(edges)
    stroke_width = interpolate_geometrically(parameters[2], 0.2, 1.6)
    ink = (6 * stroke_width * blur_with_tensor_sigma(edges, stroke_width) - 0.7).clamp(0, 1)
    return (1 - ink).expand_as(images)


def _dilate_mask(mask: Tensor) -> Tensor:
    """Return the maximum of each 3×3 window. On one channel, this is faster than `max_pool2d`."""
    padded = F.pad(mask, (1, 1, 1, 1))
    rows = torch.maximum(padded[..., :-2], padded[..., 2:]).maximum(padded[..., 1:-1])
    return torch.maximum(rows[..., :-2, :], rows[..., 2:, :]).maximum(rows[..., 1:-1, :])


def add_outlines(images: Tensor, parameters: Tensor) -> Tensor:
    return images * draw_lines(images, parameters)


def remove_texture(images: Tensor, parameters: Tensor) -> Tensor:
    """Smooth all but the edges with a guided filter (He et al., 2010), as paint or noise reduction does."""
    sigma = interpolate_geometrically(parameters[1], 1, 6)
    threshold = interpolate_geometrically(parameters[0], 0.02, 0.25)
    mean = blur_with_tensor_sigma(images, sigma)
    variance = blur_with_tensor_sigma((images - mean).square().mean(1, keepdim=True), sigma)
    return torch.lerp(mean, images, variance.square() / (variance.square() + threshold**4))


def apply_high_pass(images: Tensor, parameters: Tensor) -> Tensor:
    """Divide the luma by its local mean, as a flat-field correction or a pencil filter does."""
    luma = compute_luma(images) + 0.01
    local_mean = blur_with_tensor_sigma(luma, interpolate_geometrically(parameters[0], 1, 12))
    return (luma / local_mean).clamp(max=1).expand_as(images)


def add_haze(images: Tensor, parameters: Tensor) -> Tensor:
    """The parameters are the opacity, and the brightness and unevenness of the haze."""
    field = generate_noise_field((len(images), 1, images.shape[-1]), 2.2, images.device)
    airlight = 0.4 + 0.6 * parameters[1] + 0.2 * parameters[2] * field
    return torch.lerp(images, airlight, 0.85 * parameters[0])


def add_precipitation(images: Tensor, parameters: Tensor) -> Tensor:
    """Add bright streaks, as of rain or snow. The parameters are their density, angle, length and width."""
    length = interpolate_geometrically(parameters[2], 2, MAX_MOTION_LENGTH)
    width = interpolate_geometrically(parameters[3], 1, 5)
    coverage = interpolate_geometrically(parameters[0], 0.02, 0.7)
    luma = images[:, :1]
    # One shot does not show how opaque, soft and bright the streaks are, so each image has its own.
    softness, brightness = torch.rand(2, len(images), 1, 1, 1, device=images.device)
    density = coverage * (1 + softness) / (length * width)
    particles = (torch.rand_like(luma) < density) * torch.rand_like(luma) ** softness
    kernels = _draw_line_kernels(length * (1 + softness), math.pi * parameters[1], width)
    distances = torch.hypot(*_create_kernel_grid(MAX_MOTION_LENGTH // 2, images.device))
    opacity = image_ops.convolve_images(particles, kernels * (1 - softness * distances / length).clamp(min=0))
    return torch.lerp(images, 1 - 0.45 * brightness.square(), (opacity * (1 - 0.6 * softness)).clamp(max=1))


def _draw_line_kernels(length: Tensor, angle: Tensor, width: Tensor | float) -> Tensor:
    """Return N×1×K×K antialiased segments with a peak of 1. `angle` is 0 for a vertical one."""
    y, x = _create_kernel_grid(MAX_MOTION_LENGTH // 2, length.device)
    along = x * angle.sin() + y * angle.cos()
    across = x * angle.cos() - y * angle.sin()
    return ((length + 1) / 2 - along.abs()).clamp(0, 1) * ((width + 1) / 2 - across.abs()).clamp(0, 1)


def _create_kernel_grid(radius: int, device: torch.device) -> tuple[Tensor, Tensor]:
    offsets = torch.arange(-radius, radius + 1.0, device=device)
    return offsets[:, None], offsets


def add_turbulence(images: Tensor, parameters: Tensor) -> Tensor:
    """Displace pixels by a random field, as hot air or wet glass does. The parameters are its size and grain."""
    size = images.shape[-1]
    field = blur_with_tensor_sigma(torch.randn_like(images[:, :2]), interpolate_geometrically(parameters[1], 0.3, 6))
    offsets = F.instance_norm(field) * interpolate_geometrically(parameters[0], 0.5, 5) * 2 / size
    grid = F.affine_grid(torch.eye(2, 3, device=images.device)[None], [1, 1, size, size], align_corners=False)
    return F.grid_sample(images, grid + offsets.movedim(1, -1), padding_mode="reflection", align_corners=False)


def apply_blur(images: Tensor, parameters: Tensor) -> Tensor:
    return blur_with_tensor_sigma(images, interpolate_geometrically(parameters[0], 0.5, 8))


def apply_defocus(images: Tensor, parameters: Tensor) -> Tensor:
    distances = torch.hypot(*_create_kernel_grid(MAX_DEFOCUS_RADIUS, images.device))
    disks = (2 + (MAX_DEFOCUS_RADIUS - 2) * parameters[0] - distances).clamp(0, 1)
    return image_ops.convolve_images(images, F.normalize(disks, p=1, dim=(2, 3)))


def apply_motion_blur(images: Tensor, parameters: Tensor) -> Tensor:
    """The parameters are the length and angle of the path, and how much its trail fades."""
    length = interpolate_geometrically(parameters[0], 4, MAX_MOTION_LENGTH)
    angle = math.pi * parameters[1]
    y, x = _create_kernel_grid(MAX_MOTION_LENGTH // 2, images.device)
    positions = 2 * (x * angle.sin() + y * angle.cos()) / length
    kernels = _draw_line_kernels(length, angle, 1.0) * (1 + (3 * parameters[2] - 1.5).clamp(-1, 1) * positions).clamp(
        min=0
    )
    return image_ops.convolve_images(images, F.normalize(kernels, p=1, dim=(2, 3)))


def scale_saturation(images: Tensor, parameters: Tensor) -> Tensor:
    return torch.lerp(compute_luma(images), images, (2.6 * parameters[0] - 0.3).clamp(min=0))


def apply_gamma(images: Tensor, parameters: Tensor) -> Tensor:
    return images.clamp(1e-4, 1) ** interpolate_geometrically(parameters[0], 0.3, 3.3)


def scale_contrast(images: Tensor, parameters: Tensor) -> Tensor:
    gain = interpolate_geometrically(parameters[0], 0.025, 1.6)
    return torch.lerp(images.mean((2, 3), keepdim=True), images, gain)


def scale_exposure(images: Tensor, parameters: Tensor) -> Tensor:
    """The second parameter steepens the tone curve, which loses the shadows first."""
    gamma = 1 + (3 * parameters[1] - 1.5).clamp(min=0)
    return images.clamp(min=1e-4) ** gamma * interpolate_geometrically(parameters[0], 0.05, 3)


def shift_brightness(images: Tensor, parameters: Tensor) -> Tensor:
    return images + 1.2 * (parameters[0] - 0.5)


def apply_color_cast(images: Tensor, parameters: Tensor) -> Tensor:
    """Scale each channel by up to 2. The lowest values turn it off."""
    return images * (2.4 * parameters[:3] - 0.2).clamp(0, 2).squeeze(2).transpose(0, 1)


def add_noise(images: Tensor, parameters: Tensor) -> Tensor:
    """The parameters are the strength, the fraction that is per channel, the grain, and the photon noise fraction."""
    color_fraction = (1.5 * parameters[1]).clamp(max=1)
    noise = color_fraction.sqrt() * torch.randn_like(images)
    noise += (1 - color_fraction).sqrt() * torch.randn_like(images[:, :1])
    photon_fraction = (2 * parameters[3] - 0.5).clamp(0, 1)
    noise *= (1 - photon_fraction + 2 * photon_fraction * images.clamp(min=0)).sqrt()
    deviation = interpolate_geometrically(parameters[0], 0.01, 0.6)
    grain_size = interpolate_geometrically(parameters[2], 0.15, 1.5)
    # A sensor clips its noise before the image is resized, which correlates neighboring pixels.
    noisy = (images + deviation * (2 * grain_size).clamp(min=1) * noise).clamp(0, 1)
    return images + blur_with_tensor_sigma(noisy - images, grain_size)


def add_impulse_noise(images: Tensor, parameters: Tensor) -> Tensor:
    is_replaced = torch.rand_like(images) < interpolate_geometrically(parameters[0], 0.005, 0.4)
    return torch.where(is_replaced, torch.rand_like(images).round(), images)


def apply_pixelation(images: Tensor, parameters: Tensor) -> Tensor:
    cell_size = interpolate_geometrically(parameters[0], 1.5, 8)
    positions = torch.arange(images.shape[-1], device=images.device) + cell_size * torch.rand_like(cell_size)
    cells = (positions / cell_size).floor()
    averaging = F.normalize((cells == cells.mT).float(), p=1, dim=-1)
    return averaging @ images @ averaging


def reduce_bit_depth(images: Tensor, parameters: Tensor) -> Tensor:
    """The parameters set the number of levels, and whether values are rounded or truncated."""
    level_count = interpolate_geometrically(parameters[0], 16, 2).round()
    levels = (level_count * images.clamp(0, 0.999)).floor()
    return levels / (level_count - parameters[1])


def compress_blocks(images: Tensor, parameters: Tensor) -> Tensor:
    """Quantize the cosine transform of each block, more coarsely at high frequencies and in color, as JPEG does."""
    size = images.shape[-1]
    block_count = math.ceil(size / BLOCK_SIZE)
    padding = block_count * BLOCK_SIZE - size
    transform = torch.block_diag(*[image_ops.build_dct_matrix(BLOCK_SIZE, images.device)] * block_count)
    opponents = image_ops.to_opponent_colors(F.pad(images - 0.5, (0, padding, 0, padding), mode="replicate"))
    frequencies = torch.arange(len(transform), device=images.device) % BLOCK_SIZE
    slopes = images.new_tensor([0.008, 0.04, 0.04]).view(3, 1, 1) * (frequencies[:, None] + frequencies) ** 1.5
    steps = interpolate_geometrically(parameters[0], 1, 14) * (0.05 + slopes)
    coefficients = steps * (transform @ opponents @ transform.T / steps).round()
    return 0.5 + image_ops.from_opponent_colors(transform.T @ coefficients @ transform)[..., :size, :size]


def soften_pixels(images: Tensor, parameters: Tensor) -> Tensor:
    """Blur slightly, as the resize to the classifier's input does to the artifacts of a sensor or a codec."""
    return blur_with_tensor_sigma(images, interpolate_geometrically(parameters[0], 0.35, 1.2))
