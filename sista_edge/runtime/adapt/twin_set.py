"""A fixed set of content crops and their restyled twins."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.data.image_ops import crop_randomly
from sista_edge.runtime.data.image_store import ImageSet
from sista_edge.runtime.data.tensors import to_pixels, to_signed

BATCH_SIZE = 16
VARIATION = 0.5


@dataclass(frozen=True)
class TwinSet:
    originals: Tensor  # N×3×H×W bytes
    styled: Tensor

    @classmethod
    def create(cls, content: ImageSet, style: MixedStyle, count: int, max_size: int) -> Self:
        """Restyle `count` crops of `content`."""
        originals = sample_crops(content, count, max_size)
        batches = map(to_signed, originals.split(BATCH_SIZE))
        styled = (style.apply_style(batch, VARIATION) for batch in batches)
        return cls(originals, torch.cat([to_pixels(batch) for batch in styled]))


def sample_crops(images: ImageSet, count: int, max_size: int) -> Tensor:
    """Return `count` random windows. They are not resampled, which would blur their finest detail."""
    indices = torch.randperm(max(count, len(images)))[:count] % len(images)
    batches = (images[batch] for batch in indices.split(BATCH_SIZE))
    return torch.cat([crop_randomly(batch, min(max_size, batch.shape[-1])) for batch in batches])
