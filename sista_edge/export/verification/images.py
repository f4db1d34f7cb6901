"""The images and batch sizes that a classifier is verified on."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.options import DeviceType
from sista_edge.progress import SILENT
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.style.chain import create_random_style
from sista_edge.runtime.data.augmentation import apply_random_style
from sista_edge.runtime.data.tensors import to_pixels
from sista_edge.runtime.infer.runner import Runner, get_default_batch_size
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.sampler import Sampler, generate_random_images

IMAGE_COUNT = 28
MAX_GENERATOR_BATCH_COUNT = 8
EXTREME_COUNT = 2
STYLES_PER_IMAGE = 64
FULL_BATCH_SIZE = 32
BATCH_SIZES = (1, 2, 7, FULL_BATCH_SIZE)


@dataclass(frozen=True)
class VerificationImages:
    pixels: Tensor
    # Whether they follow the classifier's input distribution. Int8 labels are checked only if they do.
    are_representative: bool = True

    @classmethod
    def from_sampler(cls, sampler: Sampler | None, classifier: Classifier) -> Self:
        """Return samples of `sampler` or, if it is None, low-frequency color noise."""
        size = classifier.spec.preprocessing.size
        if sampler:
            count = min(IMAGE_COUNT, MAX_GENERATOR_BATCH_COUNT * sampler.target.spec.batch_size)
            return cls(generate_random_images(sampler, count, size, SILENT))
        noise = F.interpolate(torch.randn(IMAGE_COUNT, 3, 8, 8), size, mode="bicubic")
        return cls(to_pixels(apply_random_style(noise)), are_representative=False)


@torch.no_grad()
def add_gate_extremes(pixels: Tensor, classifier: Classifier) -> Tensor:
    """Append the randomly styled images that the gate of `classifier` most takes for each domain, if it has one.

    Without them, every image could take the same branch of the graph.
    """
    if classifier.gate is None:
        return pixels
    originals = to_pixels(generate_dead_leaves(EXTREME_COUNT, pixels.shape[-1], classifier.mean.device))
    styled = create_random_style().apply_to_pixels(originals.repeat(STYLES_PER_IMAGE, 1, 1, 1))
    candidates = torch.cat([originals, styled])
    order = torch.cat([classifier.gate.compute_log_odds(batch) for batch in candidates.split(16)])[:, 0].argsort()
    extremes = candidates[torch.cat([order[:EXTREME_COUNT], order[-EXTREME_COUNT:]])]
    return torch.cat([pixels, extremes.to(pixels.device)])


def list_batch_sizes(runner: Runner) -> tuple[int, ...]:
    """A GPU runner also gets a batch that exceeds its buffers."""
    if runner.device == DeviceType.CPU:
        return BATCH_SIZES
    return (*BATCH_SIZES, get_default_batch_size(runner.spec.preprocessing.size) + 1)
