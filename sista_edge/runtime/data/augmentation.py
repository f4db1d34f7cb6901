"""Random augmentations of N×3×H×W batches, with independent parameters for each image.

Images are floats from about -1 to 1 unless stated otherwise. No augmentation flips an image, because that
can change its label. Seeded results depend on the order of the random draws.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.data.image_ops import blur_with_constant_sigma, warp_affine

RANDOM_CONVOLUTION_CHANNELS = 4


def apply_affine_jitter(pixels: Tensor) -> Tensor:
    """Rotate by up to 10°, scale by up to 12% and translate by about 6% of the side, for source training.

    `pixels` are bytes. The result holds floats on the same scale, in channels-last layout.
    """
    angle, zoom, dx, dy = 2 * torch.rand(4, len(pixels), device=pixels.device) - 1
    scale = 1 + 0.12 * zoom
    cos = scale * (0.17 * angle).cos()
    sin = scale * (0.17 * angle).sin()
    matrices = torch.stack([cos, -sin, 0.125 * dx, sin, cos, 0.125 * dy], dim=1).view(-1, 2, 3)
    return warp_affine(pixels.float(), matrices).contiguous(memory_format=torch.channels_last)


def apply_random_affine(images: Tensor, strength: float, log_zoom: float = 0.0) -> Tensor:
    """Scale, rotate, stretch, shear and translate, for adaptation, with magnitudes uniform from 0 to 2 × `strength`.

    Each image's log scale is offset by 0 to 1.5 × `log_zoom`. A positive value shrinks the content.
    """
    magnitude, zoom_weight = images.new_empty(2, len(images)).uniform_(0, 2)
    magnitude *= strength
    angle, log_aspect, shear, dx, dy = magnitude * images.new_empty(5, len(images)).uniform_(-0.1, 0.1)
    log_scale_noise = magnitude * (0.2 * torch.randn_like(magnitude).clamp(-2, 2) - 0.07)
    scale = (log_scale_noise + 0.75 * zoom_weight * log_zoom).exp()
    x_scale = scale * log_aspect.exp()
    y_scale = scale * (-log_aspect).exp()
    x_row = [x_scale * angle.cos(), x_scale * (shear - angle.sin()), dx]
    y_row = [y_scale * angle.sin(), y_scale * angle.cos(), dy]
    return warp_affine(images, torch.stack([*x_row, *y_row], 1).view(-1, 2, 3))


def randomize_tone(images: Tensor) -> Tensor:
    """Jitter brightness, tint and contrast, which vary more within a domain than a shot shows."""
    mean = images.mean((2, 3), keepdim=True)
    new_mean = mean + 0.12 * _sample_normal(images) + 0.04 * _sample_normal(images, channel_count=3)
    contrast = (0.25 * _sample_normal(images)).exp()
    return (images - mean) * contrast + new_mean


def randomize_palette(images: Tensor) -> Tensor:
    """Apply a random orthogonal color transform of either sign, a random mean color, and clutter."""
    orthogonal = torch.linalg.qr(images.new_empty(len(images), 3, 3).normal_()).Q
    color_matrices = orthogonal * _sample_normal(images)[:, 0].sign()
    centered = images - images.mean((2, 3), keepdim=True)
    recolored = (color_matrices @ centered.flatten(2)).view(images.shape)
    return recolored + _sample_mean_color(images) + generate_clutter(recolored) + _generate_regions(recolored)


def randomize_colors(images: Tensor, palette_probability: float) -> Tensor:
    """Apply `randomize_palette` to each image with `palette_probability`, and otherwise `randomize_tone`."""
    uses_palette = _sample_uniform(images, 0, 1) < palette_probability
    return torch.where(uses_palette, randomize_palette(images), randomize_tone(images))


def apply_random_convolution(images: Tensor) -> Tensor:
    """Change color, contrast and texture, but not shape, with two random layers per image.

    After RandConv (Xu et al., 2021). The sine between the layers also yields non-monotonic mappings.
    """
    image_count, _, height, width = images.shape
    device = images.device
    kernel_count = image_count * RANDOM_CONVOLUTION_CHANNELS
    kernels = torch.randn(kernel_count, 3, 3, 3, device=device) / 3
    off_center_gains = torch.rand(image_count, device=device).square()
    off_center_gains = off_center_gains.repeat_interleave(RANDOM_CONVOLUTION_CHANNELS).view(-1, 1, 1, 1)
    center_mask = F.pad(torch.ones(1, 1, device=device), (1, 1, 1, 1))
    kernels *= 2 * center_mask + off_center_gains * (1 - center_mask)
    # One group per image, so that the batch is a single convolution.
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate").reshape(1, -1, height + 2, width + 2)
    biases = torch.randn(kernel_count, device=device)
    hidden = F.conv2d(padded, kernels, biases, groups=image_count).sin()
    projections = torch.randn(image_count, 3, RANDOM_CONVOLUTION_CHANNELS, device=device)
    return (projections @ hidden.reshape(image_count, RANDOM_CONVOLUTION_CHANNELS, -1) / 2).view_as(images)


def apply_random_style(images: Tensor) -> Tensor:
    """Apply a random convolution, clutter, contrast and mean color. The style is independent of any shot."""
    styled = F.group_norm(apply_random_convolution(images), 1)
    styled += generate_clutter(styled)
    return _sample_uniform(images, 0.1, 0.6) * styled + _sample_mean_color(images)


def randomize_sharpness(images: Tensor) -> Tensor:
    """Blur or, more often, apply an unsharp mask: camera images are sharper than generated ones."""
    sharpness = (1.4 + 0.7 * _sample_normal(images)).clamp(min=0)  # 1 is the identity
    return torch.lerp(blur_with_constant_sigma(images.contiguous(), 1.0), images, sharpness)


def add_grain(images: Tensor) -> Tensor:
    """Add monochrome Gaussian noise with a standard deviation of up to 0.1."""
    return images + _sample_uniform(images, 0, 0.1) * torch.randn_like(images[:, :1])


def generate_clutter(images: Tensor) -> Tensor:
    """Return low-frequency and white noise to add to `images`, of up to about their standard deviation."""
    smooth_noise = F.interpolate(images.new_empty(len(images), 3, 6, 6).normal_(), images.shape[2:], mode="bilinear")
    gains = images.new_empty(2, len(images), 1, 1, 1).uniform_().square()
    smooth_amplitude, white_amplitude = gains * images.std((2, 3), keepdim=True)
    return smooth_amplitude * smooth_noise + 0.3 * white_amplitude * torch.randn_like(images)


def _generate_regions(images: Tensor) -> Tensor:
    """Return colored regions with soft or sharp edges to add to `images`, to simulate background objects."""
    fields = F.interpolate(images.new_empty(len(images), 2, 5, 5).normal_(), images.shape[2:], mode="bicubic")
    masks = (fields * _sample_uniform(images, 0, 12, channel_count=2)).tanh()
    tints = 0.5 * masks.new_empty(len(images), 3, 2).normal_()
    colors = tints + 0.7 * _sample_normal(images, channel_count=2).view(-1, 1, 2)
    contrast = images.std((2, 3), keepdim=True).mean(1, keepdim=True)
    return _sample_uniform(images, 0, 0.3) * contrast * (colors @ masks.flatten(2)).view(images.shape)


def _sample_normal(images: Tensor, channel_count: int = 1) -> Tensor:
    return images.new_empty(len(images), channel_count, 1, 1).normal_()


def _sample_uniform(images: Tensor, low: float, high: float, channel_count: int = 1) -> Tensor:
    # The normal values are overwritten, but drawing them advances the generator, as seeded results require.
    return _sample_normal(images, channel_count).uniform_(low, high)


def _sample_mean_color(images: Tensor) -> Tensor:
    return 0.3 * _sample_normal(images) + 0.2 * _sample_normal(images, channel_count=3)
