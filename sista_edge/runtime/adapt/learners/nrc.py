"""Neighborhood Reciprocity Clustering (Yang et al., 2021) on unlabeled images."""

import copy
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.errors import SistaError
from sista_edge.progress import Stage
from sista_edge.runtime.adapt.learners import EpochLearner, LearnerContext, LearnerOutput
from sista_edge.runtime.models.classifier import MIN_BATCH_NORM_BATCH_SIZE, Classifier
from sista_edge.runtime.optim.steps import run_step

NEIGHBOR_COUNT = 5  # the paper's K and M
NONRECIPROCAL_AFFINITY = 0.1  # also the affinity of expanded neighbors
BATCH_SIZE = 64
MIN_IMAGE_COUNT = 8


@dataclass(frozen=True)
class Nrc(EpochLearner):
    uses_batch_statistics = True
    stored_names: ClassVar = {"learning_rate": "rate"}

    learning_rate: float

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        pixels = context.content.sample_target(context.inputs, context.sample_count, context.progress)
        if len(pixels) < MIN_IMAGE_COUNT:
            raise SistaError(f"NRC needs {MIN_IMAGE_COUNT} images or more, not {len(pixels)}. Leave out `method`.")
        classifier = copy.deepcopy(start).requires_grad_(True).train()
        # The loss is not a sum over images, so low memory means smaller batches and no accumulation.
        batch_count = math.ceil(len(pixels) / start.choose_batch_size(BATCH_SIZE, MIN_BATCH_NORM_BATCH_SIZE))
        with torch.no_grad():
            initial_batches = torch.arange(len(pixels)).tensor_split(batch_count)
            outputs = [_compute_bank_entries(classifier, pixels[batch]) for batch in initial_batches]
        feature_bank, score_bank = map(torch.cat, zip(*outputs, strict=True))

        optimizer = torch.optim.SGD(classifier.parameters(), self.learning_rate, momentum=0.9)
        for step in context.progress.track_range(Stage.ADAPT_CLASSIFIER, self.epochs * batch_count):
            if step % batch_count == 0:
                batches = torch.randperm(len(pixels)).to(feature_bank.device).tensor_split(batch_count)
            batch = batches[step % batch_count]
            features, scores = _compute_bank_entries(classifier, pixels[batch])
            feature_bank[batch] = features.detach()
            score_bank[batch] = scores.detach()
            loss = compute_nrc_loss(scores, compute_neighborhood_scores(batch, feature_bank, score_bank))
            context.progress.report_loss(Stage.ADAPT_CLASSIFIER, run_step(optimizer, loss))
        optimizer.zero_grad()
        return LearnerOutput(classifier.requires_grad_(False).eval())


def _compute_bank_entries(classifier: Classifier, pixels: Tensor) -> tuple[Tensor, Tensor]:
    features, logits = classifier.compute_features_and_logits(pixels)
    return F.normalize(features), logits.softmax(1)


def compute_neighborhood_scores(batch: Tensor, feature_bank: Tensor, score_bank: Tensor) -> Tensor:
    """Return B×C: the scores of the bank rows in `batch`, plus their neighbors' and expanded neighbors'."""
    neighbors = _find_neighbors(batch, feature_bank)  # B×K
    expanded_neighbors = _find_neighbors(neighbors, feature_bank)  # B×K×M
    is_self = expanded_neighbors == batch[:, None, None]
    affinity = torch.where(is_self.any(2), 1.0, NONRECIPROCAL_AFFINITY)
    neighbor_scores = (affinity[..., None] * score_bank[neighbors]).sum(1)
    expanded_scores = (~is_self[..., None] * score_bank[expanded_neighbors]).sum((1, 2))
    return score_bank[batch] + neighbor_scores + NONRECIPROCAL_AFFINITY * expanded_scores


def _find_neighbors(indices: Tensor, feature_bank: Tensor) -> Tensor:
    similarity = (feature_bank[indices] @ feature_bank.T).scatter_(-1, indices[..., None], -math.inf)
    return similarity.topk(NEIGHBOR_COUNT).indices


def compute_nrc_loss(scores: Tensor, neighborhood_scores: Tensor) -> Tensor:
    """Return the neighborhood term for B×C `scores`, plus the diversity term on their mean."""
    mean = scores.mean(0)
    return -(scores * neighborhood_scores).sum(1).mean() + (mean * (mean + 1e-6).log()).sum()
