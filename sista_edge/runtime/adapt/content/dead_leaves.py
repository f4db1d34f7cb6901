"""The dead leaves model: occluding textured shapes, whose edges and spectrum resemble those of photographs.

The constants were fitted to the mean and spread of `compute_statistics` on ImageNet photographs. Texture matters
most: an adapter that trains on flat shapes erases the detail of real images.
"""

import math

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.data.image_ops import blur_with_tensor_sigma, from_opponent_colors, generate_noise_field
from sista_edge.runtime.system.torch_config import CPU

OVERSAMPLING = 2  # lengths below are in pixels of the oversampled canvas
LARGEST_RADIUS = 130
TEXTURE_COUNT = 24
TEXTURE_SIZE = 192
PALETTE_SIZE = 5
LEAF_DENSITY = 1 / 350  # per pixel, in the most cluttered images


def generate_dead_leaves(count: int, size: int, device: torch.device) -> Tensor:
    """Return `count`×3×`size`×`size` images from -1 to 1."""
    textures = torch.stack(
        [_generate_texture(is_granular=index % 2 == 0) for index in range(min(count, TEXTURE_COUNT))]
    )
    return 2 * torch.stack([_generate_image(size, textures) for _ in range(count)]).to(device) - 1


def _draw_leaves(size: int, radii: Tensor, elongations: Tensor, angles: Tensor) -> Tensor:
    """Return the index of the leaf that covers each pixel. Leaf 0 is the background, and later ones are on top."""
    indices = np.zeros((size, size), np.int32)
    centers = size * torch.rand(len(radii), 2)
    axes = 2 * torch.stack([radii * elongations, radii / elongations], 1)
    shapes = zip(centers.tolist(), axes.tolist(), angles.rad2deg().tolist(), strict=True)
    for index, (box, is_rectangle) in enumerate(zip(shapes, (torch.rand(len(radii)) < 0.35).tolist(), strict=True)):
        if is_rectangle:
            cv2.fillConvexPoly(indices, cv2.boxPoints(box).astype(np.int32), (index,))
        else:
            cv2.ellipse(indices, box, (index,), cv2.FILLED)
    return torch.from_numpy(indices).long()


def _generate_texture(is_granular: bool) -> Tensor:
    """Return a standardized texture: small aligned leaves, as in gravel or fur, or oriented fractal noise."""
    elongation = 1 + 3 * torch.rand(()).square()
    if is_granular:
        radius = 1.5 + 4 * torch.rand(()).square()
        count = int(0.5 * TEXTURE_SIZE**2 / radius**2)
        radii = radius * (0.4 * torch.randn(count)).exp()
        indices = _draw_leaves(TEXTURE_SIZE, radii, elongation.expand(count), torch.rand(()) * torch.randn(count))
        texture = torch.randn(count)[indices]
    else:
        frequencies = torch.fft.fftfreq(TEXTURE_SIZE)
        radii = torch.hypot(frequencies[:, None], elongation * frequencies).clamp(min=0.02)
        texture = torch.fft.ifft2(torch.randn(radii.shape, dtype=torch.cfloat) * radii ** -(0.9 + torch.rand(()))).real
    contrast = 0.4 * generate_noise_field((1, 1, TEXTURE_SIZE), 2.0, CPU)[0, 0]
    texture = (texture - texture.mean()) * contrast.exp()
    return texture / texture.std()


def _generate_image(size: int, textures: Tensor) -> Tensor:
    """Return 3×`size`×`size` values from 0 to 1."""
    side = OVERSAMPLING * size
    count = 4 + int(LEAF_DENSITY * side**2 * 0.01 ** torch.rand(()))
    radii = (
        LARGEST_RADIUS * torch.arange(1, count + 1) ** -0.7 * (0.7 * torch.rand(()) + 0.4 * torch.randn(count)).exp()
    )
    angles = math.pi * torch.where(torch.rand(count) < torch.rand(()), torch.randint(2, ()) / 2, torch.rand(count))
    indices = _draw_leaves(side, radii, (0.5 * torch.randn(()) + 0.7 * torch.randn(count)).exp(), angles)

    # A smooth distortion curves the outlines and the textures.
    field = F.interpolate(generate_noise_field((1, 2, size), 2.2, CPU), side, mode="bilinear")[0]
    positions = torch.arange(side)
    y = positions[:, None] + 12 * torch.rand(()).square() * field[0]
    x = positions + 12 * torch.rand(()).square() * field[1]
    indices = indices[y.long().clamp(0, side - 1), x.long().clamp(0, side - 1)]

    materials = torch.randint(PALETTE_SIZE, (count,))
    shading = _shade_leaves(indices, y, x, materials, textures) + 0.1 * field[0]
    colors = _sample_palette()[materials] + torch.tensor([0.1, 0.012, 0.006]) * torch.randn(count, 3)
    tint = torch.tensor([0.5, 0.04, 0.015]) * torch.randn(count, 3).index_fill(1, torch.tensor(0), 1)
    colors, tint = (values.T[:, indices] for values in (colors, tint))
    opponents = F.avg_pool2d((colors + shading * (0.5 * tint + 0.6 * colors))[None], OVERSAMPLING)
    image = from_opponent_colors(opponents)
    image = torch.lerp(image.mean((2, 3), keepdim=True), image, (0.3 * torch.randn(()) - 0.08).exp())

    is_background = F.avg_pool2d((indices < 6 * torch.rand(())).float()[None], OVERSAMPLING)
    image = torch.lerp(image, blur_with_tensor_sigma(image, 4 * torch.rand(1) ** 3), is_background)
    image = blur_with_tensor_sigma(image, 0.75 * torch.rand(1))[0]
    return (image + 0.008 * torch.rand(()) * torch.randn(size, size)).clamp(0, 1)


def _shade_leaves(indices: Tensor, y: Tensor, x: Tensor, materials: Tensor, textures: Tensor) -> Tensor:
    """Return each pixel's relative change of brightness: a rotated texture of its leaf's material, and a gradient."""
    count = len(materials)
    strengths = 0.11 * (0.5 * torch.randn(()) + 0.6 * torch.randn(PALETTE_SIZE)).exp()
    angles = math.pi / 2 * torch.randint(2, ()) + 0.5 * torch.randn(PALETTE_SIZE)[materials] + 0.2 * torch.randn(count)
    texture_indices = torch.randint(len(textures), (PALETTE_SIZE,))
    properties = [angles.cos(), angles.sin(), strengths[materials], torch.rand(count), texture_indices[materials]]
    cos, sin, strength, phase, texture_index = torch.stack(properties)[:, indices]
    u = x * cos + y * sin + TEXTURE_SIZE * phase
    v = y * cos - x * sin
    texture = textures[texture_index.long(), v.long() % TEXTURE_SIZE, u.long() % TEXTURE_SIZE]
    return strength * texture + 0.2 * (v / 25 + math.tau * phase).sin()


def _sample_palette() -> Tensor:
    """Return `PALETTE_SIZE`×3 opponent colors. They vary most in brightness, then from orange to blue."""
    saturation = (0.6 * torch.randn(())).exp()
    deviations = torch.stack([torch.tensor(0.18), 0.06 * saturation, 0.022 * saturation])
    return torch.tensor([0.46, 0.04, 0.0]) + deviations * (torch.randn(PALETTE_SIZE, 3) + 0.6 * torch.randn(3))
