"""The frames of a target set that show no object. A learner would gather them into one class, at the others' cost."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.data.image_statistics import GRID_SIZE, measure_structure
from sista_edge.runtime.data.image_store import ImageSet

BATCH_SIZE = 32
SAMPLE_COUNT = 512  # of the frames determine the thresholds and the backgrounds
MAX_BACKGROUND_COUNT = 4
MIN_BACKGROUND_FRACTION = 0.1
MIN_BACKGROUND_FRAMES = 8
MAX_TOLERANCE = 16.0  # in gray levels
TOLERANCE_RATIO = 0.15  # of the structure of the most detailed frames, so that a dim domain is not all empty


def find_informative_frames(images: ImageSet) -> Tensor:
    """Return the ascending indices of the frames that are neither blank nor repeats of a static background.

    `images` are in random order. The first frame of each background is kept, because it may show a class.
    """
    structures, thumbnails = _describe_frames(images, range(min(len(images), SAMPLE_COUNT)))
    tolerance = min(MAX_TOLERANCE, TOLERANCE_RATIO * float(structures.quantile(0.98)))
    is_neighbor = torch.cdist(thumbnails, thumbnails, p=torch.inf) < tolerance
    min_count = max(MIN_BACKGROUND_FRAMES, MIN_BACKGROUND_FRACTION * len(thumbnails))
    background_indices: list[int] = []
    while len(background_indices) < MAX_BACKGROUND_COUNT and is_neighbor.sum(1).max() >= min_count:
        background_indices.append(int(is_neighbor.sum(1).argmax()))
        is_neighbor &= ~is_neighbor[background_indices[-1]]
    backgrounds = thumbnails[background_indices]

    masks = []
    for start in range(0, len(images), SAMPLE_COUNT):
        structures, thumbnails = _describe_frames(images, range(start, min(len(images), start + SAMPLE_COUNT)))
        is_informative = (torch.cdist(thumbnails, backgrounds, p=torch.inf) >= tolerance).all(1)
        is_informative[background_indices if start == 0 else []] = True
        masks.append(is_informative & (structures >= tolerance / 4))
    return torch.cat(masks).nonzero()[:, 0]


def _describe_frames(images: ImageSet, indices: range) -> tuple[Tensor, Tensor]:
    """Return each frame's structure, and its flat thumbnail less its mean color, which follows the lighting."""
    structures = []
    thumbnails = []
    for batch in torch.as_tensor(indices).split(BATCH_SIZE):
        pixels = images[batch].float()
        structures.append(measure_structure(pixels).cpu())
        cells = F.adaptive_avg_pool2d(pixels, GRID_SIZE).cpu()
        thumbnails.append((cells - cells.mean((2, 3), keepdim=True)).flatten(1))
    return torch.cat(structures), torch.cat(thumbnails)
