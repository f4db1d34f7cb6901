"""Statistics of predicted labels: agreement, entropy, confidence ranks and class weights."""

import math

import torch
from torch import Tensor

from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.models.classifier import Classifier

CONFIDENT_FRACTION = 0.75  # of each class's generated samples. The rest are too ambiguous to have a label
MAX_SAMPLE_WEIGHT = 5.0  # so that a few samples do not represent a whole class


def compute_kappa(actual: Tensor, expected: Tensor) -> float:
    """Return Cohen's kappa of two label vectors, clamped to 0 for agreement below the random baseline."""
    agreement = (actual == expected).float().mean()
    random_agreement = (actual[:, None] == expected).float().mean()
    return float(((agreement - random_agreement) / (1 - random_agreement + 1e-6)).clamp(min=0))


def compute_entropy(labels: Tensor) -> float:
    return float(torch.special.entr(labels.bincount() / len(labels)).sum())


def compute_prior_weights(labels: Tensor, spec: ClassifierSpec) -> Tensor:
    """Return one weight per label that restores the class prior of `spec`, or ones if it records none.

    A generator has its own class distribution, which a classifier would inherit from unweighted samples.
    """
    if spec.class_counts is None:
        return torch.ones_like(labels, dtype=torch.float32)
    prior = torch.tensor(spec.class_counts, device=labels.device) / sum(spec.class_counts)
    return (prior[labels] * len(labels) / labels.bincount()[labels]).clamp(max=MAX_SAMPLE_WEIGHT)


def compute_labels_and_log_odds(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the top class of each row of `logits` and its log odds. Probabilities would tie at 1."""
    max_logits, labels = logits.max(1)
    return labels, max_logits - logits.scatter(1, labels[:, None], -math.inf).logsumexp(1)


def rank_within_class(labels: Tensor, scores: Tensor) -> Tensor:
    """Return each sample's rank among those with its label, where 0 is the highest of `scores`."""
    score_order = scores.argsort(descending=True, stable=True)
    order = score_order[labels[score_order].argsort(stable=True)]
    counts = labels.bincount()
    return order.argsort() - (counts.cumsum(0) - counts)[labels]


def select_confident_samples(logits: Tensor, fraction: float) -> Tensor:
    """Return a mask of the most confident `fraction` of each predicted class, rounded up."""
    labels, log_odds = compute_labels_and_log_odds(logits)
    return rank_within_class(labels, log_odds) < fraction * labels.bincount()[labels]


def label_confident_images(classifier: Classifier, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the most confident `pixels` of each class, their predicted labels and their prior weights."""
    _, logits = classifier.compute_outputs(pixels)
    is_confident = select_confident_samples(logits, CONFIDENT_FRACTION)
    labels = logits[is_confident].argmax(1)
    return pixels[is_confident], labels, compute_prior_weights(labels, classifier.spec)
