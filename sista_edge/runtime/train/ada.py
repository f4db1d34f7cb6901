"""Adaptive discriminator augmentation, ADA (Karras et al., 2020), against overfitting on a small data set.

Real and generated images pass through the same transforms. Each is applied with a probability p < 1, so it
does not leak into the generator's distribution.
"""

import math

import torch
from torch import Tensor, nn

from sista_edge.runtime.data.image_ops import warp_affine

TARGET_MEAN_SIGN = 0.6  # of the real images' logits: the paper's overfitting heuristic r_t
MAX_PROBABILITY = 0.8  # above this, the transforms leak into the generator
RAMP_FRACTION = 0.1  # the fraction of the steps in which p can rise from 0 to 1
UPDATE_INTERVAL = 4
MIN_EPOCH_COUNT = 15  # with fewer epochs the discriminator cannot overfit, so p stays 0


class AdaptiveAugmentation(nn.Module):
    """The state is in buffers, whose names are checkpoint keys."""

    chance: Tensor  # the probability p
    signs: Tensor  # r_t, accumulated over the current `UPDATE_INTERVAL`

    def __init__(self, step_count: int, epoch_count: float) -> None:
        super().__init__()
        self.max_probability = MAX_PROBABILITY if epoch_count >= MIN_EPOCH_COUNT else 0.0
        self.probability_increment = UPDATE_INTERVAL / (RAMP_FRACTION * max(step_count, 1000))
        self.register_buffer("chance", torch.zeros(()))
        self.register_buffer("signs", torch.zeros(()))

    @property
    def probability(self) -> float:
        return float(self.chance)

    def update_probability(self, mean_sign: Tensor, step: int) -> None:
        """Accumulate `mean_sign`. Every `UPDATE_INTERVAL` steps, adjust p to bring r_t to its target."""
        self.signs += mean_sign.cpu() / UPDATE_INTERVAL
        if (step + 1) % UPDATE_INTERVAL == 0:
            direction = (self.signs - TARGET_MEAN_SIGN).sign()
            self.chance.add_(self.probability_increment * direction).clamp_(0, self.max_probability)
            self.signs.zero_()

    def forward(self, images: Tensor) -> Tensor:
        return self._transform_colors(self._transform_geometry(images)) if self.probability > 0 else images

    def _mask_rows(self, magnitudes: Tensor) -> Tensor:
        """Zero each row of the N×K `magnitudes` with probability 1 - p."""
        return magnitudes * (torch.rand_like(magnitudes[:, :1]) < self.probability)

    def _transform_geometry(self, images: Tensor) -> Tensor:
        """Apply x-flips, 90° rotations, integer translations and isotropic scaling."""
        size = images.shape[-1]
        uniform = torch.rand(len(images), 4, device=images.device)
        flip = 1 - 2 * self._mask_rows(uniform[:, :1].round())
        angle = self._mask_rows((4 * uniform[:, 1:2]).floor()) * math.pi / 2
        translation = self._mask_rows(((uniform[:, 2:] - 0.5) * size / 4).round()) * 2 / size
        scale = self._mask_rows(0.14 * torch.randn_like(flip)).exp()
        cos = scale * angle.cos()
        sin = scale * angle.sin()
        entries = [flip * cos, -sin, translation[:, :1], flip * sin, cos, translation[:, 1:]]
        return warp_affine(images, torch.cat(entries, 1).view(-1, 2, 3), "reflection")

    def _transform_colors(self, images: Tensor) -> Tensor:
        normal = torch.randn(3, len(images), 1, device=images.device)
        brightness, contrast, saturation = (self._mask_rows(values)[..., None, None] for values in normal)
        images = torch.lerp(images.mean(1, keepdim=True), images, (0.7 * saturation).exp())
        return (images + 0.2 * brightness) * (0.35 * contrast).exp()
