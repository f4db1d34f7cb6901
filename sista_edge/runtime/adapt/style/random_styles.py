"""Styles that depend on no shot. They supply the variation within a domain that one image cannot show."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.adapt.style import StyleModel, operators
from sista_edge.runtime.adapt.style.chain import BATCH_SIZE, create_random_style
from sista_edge.runtime.data.augmentation import apply_random_style
from sista_edge.runtime.data.image_ops import blur_with_tensor_sigma
from sista_edge.runtime.data.tensors import to_pixels, to_signed

SALIENCY_SIZE = 32  # of the map from which `estimate_subject_mask` selects
BORDER_NEIGHBOR_COUNT = 12


def apply_mixed_styles(images: Tensor) -> Tensor:
    """Restyle N×3×H×W `images` from -1 to 1: half as drawings, and the rest by random convolutions and chains."""
    kinds = (torch.arange(len(images)) + torch.randint(4, ())) % 4
    styled = images.clone()
    functions = (apply_random_style, create_random_style().apply_style, apply_random_drawing)
    for kind, function in enumerate(functions):
        indices = (kinds.clamp(max=2) == kind).nonzero()[:, 0].to(images.device)
        if len(indices):
            styled[indices] = function(images[indices]).clamp(-1, 1)
    return styled


@dataclass(frozen=True)
class MixedStyle:
    """Gives `random_fraction` of each batch random styles, or all of it if `fitted` is None or the identity."""

    fitted: StyleModel | None
    random_fraction: float = 0.0
    apply_random: Callable[[Tensor], Tensor] = apply_mixed_styles

    @property
    def is_random(self) -> bool:
        return self.fitted is None or self.fitted.is_identity

    def apply_style(self, images: Tensor, variation: float = 0.0) -> Tensor:
        """Restyle N×3×H×W `images` from -1 to 1."""
        if self.fitted is None or self.is_random:
            return self.apply_random(images)
        random_count = int(self.random_fraction * len(images))
        styled = self.fitted.apply_style(images[random_count:], variation)
        return torch.cat([self.apply_random(images[:random_count]), styled]) if random_count else styled

    def apply_to_pixels(self, pixels: Tensor) -> Tensor:
        """Restyle any number of N×3×H×W byte images, without variation."""
        if self.fitted and not (self.is_random or self.random_fraction):
            return self.fitted.apply_to_pixels(pixels)
        return torch.cat([to_pixels(self.apply_style(to_signed(batch))) for batch in pixels.split(BATCH_SIZE)])


def apply_random_drawing(images: Tensor) -> Tensor:
    """Redraw `images`, from -1 to 1, with a random subset of flat colors, outlines and a white background."""
    originals = (images + 1) / 2
    white = torch.ones_like(originals)

    def draw_parameters(low: float, high: float) -> Tensor:
        return images.new_empty(operators.PARAMETER_COUNT, len(images), 1, 1, 1).uniform_(low, high)

    def select_randomly(probability: float, selected: Tensor, other: Tensor) -> Tensor:
        return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < probability, selected, other)

    fill = select_randomly(0.7, operators.remove_texture(originals, draw_parameters(0.4, 1)), originals)
    vivid = operators.scale_saturation(fill, draw_parameters(0.5, 1)) * draw_parameters(1, 1.6)[0]
    fill = select_randomly(0.5, vivid, fill).clamp(0, 1)
    fill = select_randomly(0.3, fill[:, torch.randperm(3)], fill)
    fill = select_randomly(0.4, (3 * fill).round() / 3, fill)
    is_unfilled = select_randomly(0.25, white, 0 * white)
    lines = operators.draw_lines(originals, draw_parameters(0, 0.85))
    drawing = torch.lerp(fill * select_randomly(0.75, lines, white), lines, is_unfilled)
    mask = select_randomly(0.6, estimate_subject_mask(originals), white)
    return 2 * torch.lerp(white, drawing, mask) - 1


def estimate_subject_mask(images: Tensor) -> Tensor:
    """Return N×1×H×W weights for about half of each image: central regions whose colors the border lacks."""
    cells = F.adaptive_avg_pool2d(images, SALIENCY_SIZE)
    border = torch.cat([cells[..., 0, :], cells[..., -1, :], cells[..., 0], cells[..., -1]], 2)
    distances = torch.cdist(cells.flatten(2).mT, border.mT).topk(BORDER_NEIGHBOR_COUNT, largest=False).values
    contrast = distances.mean(2).view(-1, 1, SALIENCY_SIZE, SALIENCY_SIZE)
    positions = torch.linspace(-1, 1, SALIENCY_SIZE, device=images.device)
    centrality = (-1.5 * (positions**2 + positions[:, None] ** 2)).exp()
    saliency = blur_with_tensor_sigma((contrast + 0.02) * centrality, images.new_tensor(1.5))
    thresholds = saliency.flatten(1).quantile(0.45, 1).view(-1, 1, 1, 1)
    is_subject = F.interpolate(saliency, images.shape[2:], mode="bilinear") > thresholds
    return blur_with_tensor_sigma(is_subject.to(images.dtype), images.new_tensor(1.0))
