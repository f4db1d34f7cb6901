"""DAPL's supervision schedule and its three filters, which select the target images to train on."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.adapt.label_statistics import compute_labels_and_log_odds, rank_within_class
from sista_edge.runtime.models.mixture import GaussianMixture, bound_logits

FILTERS = ("confident", "conforming", "consistent")
BATCH_SIZE = 256
KNN_BLOCK_SIZE = 12_000  # the maximum number of images in one neighbor search, whose cost is quadratic
FINAL_CONFIDENCE_THRESHOLD = 0.99  # τ rises to this from 1 / class count


@dataclass(frozen=True)
class Selection:
    """The pseudo labels of one epoch."""

    window: range  # of the target set
    labels: Tensor
    masks: dict[str, Tensor]  # the images that remain after the schedule, then after each filter

    @property
    def final_mask(self) -> Tensor:
        return [*self.masks.values()][-1]

    def count_images(self) -> dict[str, int]:
        return {"seen": len(self.window)} | {name: int(mask.sum()) for name, mask in self.masks.items()}

    def __str__(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in self.count_images().items())


def compute_supervision(epoch: int, epoch_count: int) -> float:
    """Return the paper's s(t), from 0 to 1. `epoch` counts from 1."""
    return (1 - math.cos(math.pi * epoch / epoch_count)) / 2


@torch.no_grad()
def select_pseudo_labels(
    mixture: GaussianMixture,
    features: Tensor,
    window: range,
    previous_labels: Tensor,
    supervision: float,
    *,
    balanced: bool = False,
    filters: tuple[str, ...] = FILTERS,
    neighbor_count: int = 1,
) -> Selection:
    """Label the N×D `features` of the target set's `window`, and apply the schedule and `filters`.

    `previous_labels` cover the whole set. The schedule keeps the fraction `supervision` of each predicted
    class or, if `balanced`, of the mean class size. Labels are smoothed over `neighbor_count` images.
    """
    logits = torch.cat([mixture(batch) for batch in features.split(BATCH_SIZE)])
    if neighbor_count > 1:
        block_count = math.ceil(len(window) / KNN_BLOCK_SIZE)
        blocks = zip(logits.tensor_split(block_count), features.tensor_split(block_count), strict=True)
        logits = torch.cat([_average_neighbor_logits(*block, neighbor_count) for block in blocks])
    labels, log_odds = compute_labels_and_log_odds(logits)
    class_sizes = labels.bincount(minlength=logits.shape[1]).float()
    quotas = supervision * (class_sizes.mean().expand_as(class_sizes) if balanced else class_sizes)
    uniform_probability = 1 / logits.shape[1]
    threshold = uniform_probability + supervision * (FINAL_CONFIDENCE_THRESHOLD - uniform_probability)
    passes_filter = {
        "confident": log_odds.sigmoid() >= threshold,
        "conforming": mixture.is_conforming(features, labels),
        "consistent": labels == previous_labels[window.start : window.stop],
    }
    mask = rank_within_class(labels, log_odds) < quotas.floor().clamp(min=1)[labels]
    masks = {"scheduled": mask}
    for name in filters:
        mask = mask & passes_filter[name]
        masks[name] = mask
    return Selection(window, labels, masks)


def _average_neighbor_logits(logits: Tensor, features: Tensor, neighbor_count: int) -> Tensor:
    """Average over each image's nearest neighbors, or a confident error would reinforce itself."""
    directions = F.normalize(features - features.mean(0))
    bounded_logits = bound_logits(logits)
    neighbors = ((batch @ directions.T).topk(neighbor_count).indices for batch in directions.split(BATCH_SIZE))
    means = torch.cat([bounded_logits[indices].mean(1) for indices in neighbors])
    labels = logits.argmax(1)
    is_rare = labels.bincount()[labels] < neighbor_count  # averaging would erase such a class
    return torch.where(is_rare[:, None], bounded_logits, means)
