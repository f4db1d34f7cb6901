"""Estimates, from 0 to 1, of how well a classifier does on the target domain. Each uses one kind of evidence."""

import copy
import math
from abc import ABC, abstractmethod
from functools import cache
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from sista_edge.options import Choice
from sista_edge.runtime.data.augmentation import apply_random_affine
from sista_edge.runtime.data.image_ops import shuffle_quadrants
from sista_edge.runtime.data.image_store import ImageSet
from sista_edge.runtime.data.tensors import to_pixels, to_signed
from sista_edge.runtime.models.classifier import Classifier, compute_channel_distances, observe_norm_layers
from sista_edge.runtime.models.profile import capture_outputs, compute_feature_similarities, profile_classifier

AUGMENTATION_STRENGTH = 0.5
IMAGES_PER_SCRAMBLED = 3
MAX_SHOT_COUNT = 16
SKIPPED_LAYER_FRACTION = 0.2  # the first layers mostly measure exposure and contrast, which later ones ignore
AUGMENTATION_BATCH_SIZE = 16
MARGIN_PER_INCONSISTENCY = 0.1
MIN_UNGATED_WEIGHT = 0.25  # the mean weight of a target set, from which a gate is left out of its label consistency
# Added to the denominator of kappa, which is otherwise noise for a classifier that has nearly collapsed.
KAPPA_SMOOTHING = 0.1


class Evidence(Choice):
    """What an estimate was measured on."""

    LABELS = "labels"
    TARGET = "target"
    TWINS = "twins"
    FEATURES = "features"
    SHOT = "shot"

    @property
    def description(self) -> str:
        return {
            Evidence.LABELS: "accuracy on the validation images",
            Evidence.TARGET: "label consistency on the target images (not an accuracy)",
            Evidence.TWINS: "agreement on twins (not an accuracy)",
            Evidence.FEATURES: "feature similarity on twins (not an accuracy)",
            Evidence.SHOT: "match of the shot to the batch-norm statistics (not an accuracy)",
        }[self]

    @property
    def images(self) -> str:
        return {
            Evidence.LABELS: "the validation images",
            Evidence.TARGET: "the target images",
            Evidence.TWINS: "synthetic twins",
            Evidence.FEATURES: "synthetic twins",
            Evidence.SHOT: "the shot",
        }[self]


class Estimate(NamedTuple):
    value: float
    labels: Tensor  # that the classifier gave the estimator's images


class Estimator(ABC):
    evidence: Evidence
    min_gain: ClassVar[float] = 0.02  # that the guard accepts
    min_relative_gain: ClassVar[float] = 0.0

    def __init__(self) -> None:
        self.estimates: dict[Classifier, Estimate] = {}

    @torch.no_grad()
    def estimate_quality(self, classifier: Classifier) -> Estimate:
        """Return the estimate for `classifier`, which is computed once. Its weights must not change afterwards."""
        if classifier not in self.estimates:
            self.estimates[classifier] = self._compute_estimate(classifier)
        return self.estimates[classifier]

    def compare_classifiers(self, start: Classifier, adapted: Classifier) -> tuple[float, float]:
        """Return the estimates before and after an adaptation."""
        return self.estimate_quality(start).value, self.estimate_quality(adapted).value

    def is_clear_gain(self, before: float, after: float) -> bool:
        return after >= before + max(self.min_gain, self.min_relative_gain * before)

    @abstractmethod
    def _compute_estimate(self, classifier: Classifier) -> Estimate: ...


class LabelAgreement(Estimator):
    """The weighted fraction of `pixels` that get their label from `labels`."""

    evidence = Evidence.TWINS

    def __init__(self, pixels: ImageSet, labels: Tensor, weights: Tensor | None = None) -> None:
        super().__init__()
        self.pixels = pixels
        self.labels = labels
        self.weights = torch.ones_like(labels) if weights is None else weights

    def _compute_estimate(self, classifier: Classifier) -> Estimate:
        labels = classifier.predict_labels(self.pixels)
        return Estimate(_round_estimate(self.weights[labels == self.labels].sum() / self.weights.sum()), labels)


class ValidationAccuracy(LabelAgreement):
    evidence = Evidence.LABELS
    min_gain = 1e-4


class FeatureSimilarity(Estimator):
    """The similarity of a classifier's features at `depth`, by cost, to those that `source` gives `originals`.

    It is for synthesized images, whose labels are unstable under any perturbation.
    """

    evidence = Evidence.FEATURES
    min_relative_gain = 0.15  # below this, the adapter's errors on real images outweigh the gain

    def __init__(self, originals: Tensor, source: Classifier, depth: float) -> None:
        super().__init__()
        self.pixels = originals
        self.source = source
        profile = profile_classifier(source.with_input_size(originals.shape[-1]))
        self.module_name = profile.find_cut_point(depth).module_name
        self.expected_features, _ = self._compute_outputs(source, originals)

    def with_twins(self, twins: Tensor) -> Self:
        """Return an estimator that runs classifiers on `twins` of the originals."""
        estimator = copy.copy(self)
        estimator.estimates = {}
        estimator.pixels = twins
        return estimator

    def _compute_estimate(self, classifier: Classifier) -> Estimate:
        weights = classifier.compute_target_weights(self.pixels)
        similarities, labels = self._compare_features(classifier, weights > 0)
        source_similarities, source_labels = self._compare_features(self.source, weights < 1)
        similarity = torch.lerp(source_similarities, similarities, weights).mean()
        return Estimate(_round_estimate(similarity), torch.where(weights < 0.5, source_labels, labels))

    def _compare_features(self, classifier: Classifier, is_needed: Tensor) -> tuple[Tensor, Tensor]:
        if not is_needed.any():
            return is_needed.float(), is_needed.long()
        features, labels = self._compute_outputs(classifier, self.pixels)
        return compute_feature_similarities(features, self.expected_features), labels

    def _compute_outputs(self, classifier: Classifier, pixels: Tensor) -> tuple[Tensor, Tensor]:
        # The view has no `network_size`, so that its features have the shape of `expected_features`.
        with capture_outputs(classifier, [self.module_name]) as batches:
            _, logits = classifier.with_input_size(pixels.shape[-1]).compute_outputs(pixels)
        return torch.cat(batches), logits.argmax(1)


class StatisticsMatch(Estimator):
    """How near the activations of `shots`, which are bytes, are to the running statistics of the batch norms."""

    evidence = Evidence.SHOT
    min_gain = 0.005  # with many classes, shot statistics move only slightly

    def __init__(self, shots: ImageSet, source: Classifier) -> None:
        super().__init__()
        self.shots = shots[:MAX_SHOT_COUNT]
        self.source = source

    def _compute_estimate(self, classifier: Classifier) -> Estimate:
        matches = []

        def record_match(layer: nn.Module, mean: Tensor, variance: Tensor) -> None:
            matches.append((1 / (1 + compute_channel_distances(layer, mean, variance))).mean())

        with observe_norm_layers(classifier, record_match):
            _, logits = classifier.compute_features_and_logits(self.shots)
        match = torch.stack(matches[int(SKIPPED_LAYER_FRACTION * len(matches)) :]).mean()
        if classifier.gate:
            target_weight = classifier.compute_target_weights(self.shots).mean()
            match = target_weight * match + (1 - target_weight) * self.estimate_quality(self.source).value
        return Estimate(_round_estimate(match), logits.argmax(1))


class AgreementRates(NamedTuple):
    """The probabilities that an image's label equals that of another image."""

    agreement: float  # its augmented copy
    chance: float  # a scrambled one
    collision: float  # any other in the set
    labels: Tensor


class LabelConsistency(Estimator):
    """Cohen's kappa between the labels of `pixels` and of their augmented copies.

    Chance is the agreement with the labels of scrambled images, which keep their domain and lose their class.
    A classifier that gives the whole domain one label thus scores 0, and one that is right about a one-class set not.
    """

    evidence = Evidence.TARGET

    def __init__(self, pixels: Tensor) -> None:
        super().__init__()
        self.pixels = pixels
        self.scrambled = shuffle_quadrants(pixels[: math.ceil(len(pixels) / IMAGES_PER_SCRAMBLED)])
        batches = map(to_signed, pixels.split(AUGMENTATION_BATCH_SIZE))
        self.augmented = torch.cat([to_pixels(apply_random_affine(batch, AUGMENTATION_STRENGTH)) for batch in batches])
        self.measure_rates = cache(self._measure_rates)

    def compare_classifiers(self, start: Classifier, adapted: Classifier) -> tuple[float, float]:
        """Labels that are more concentrated than those of `start` also agree by chance."""
        before, after = map(self.measure_rates, (start, adapted))
        concentration = (after.collision - before.collision) / max(1 - before.collision, KAPPA_SMOOTHING)
        chance = max(after.chance, concentration)
        return _compute_kappa(before.agreement, before.chance), _compute_kappa(after.agreement, chance)

    def is_clear_gain(self, before: float, after: float) -> bool:
        """The margin falls to half near 1, where a large gain in accuracy adds little consistency."""
        return after >= before + min(self.min_gain, max(self.min_gain / 2, MARGIN_PER_INCONSISTENCY * (1 - before)))

    def _compute_estimate(self, classifier: Classifier) -> Estimate:
        rates = self.measure_rates(classifier)
        return Estimate(_compute_kappa(rates.agreement, rates.chance), rates.labels)

    def _measure_rates(self, classifier: Classifier) -> AgreementRates:
        # Augmentation also moves images across a gate's threshold, which says nothing about the adapted network.
        weights = torch.cat(list(map(classifier.compute_target_weights, self.pixels.split(AUGMENTATION_BATCH_SIZE))))
        if weights.mean() >= MIN_UNGATED_WEIGHT:
            classifier = classifier.with_gate(None)
        labels, augmented, scrambled = map(classifier.predict_labels, (self.pixels, self.augmented, self.scrambled))
        matches = (augmented == labels, scrambled[:, None] == labels, labels[:, None] == labels)
        agreement, chance, collision = (float(is_equal.float().mean()) for is_equal in matches)
        return AgreementRates(agreement, chance, collision, labels)


def _compute_kappa(agreement: float, chance: float) -> float:
    return _round_estimate((1 + KAPPA_SMOOTHING) * (agreement - chance) / (1 + KAPPA_SMOOTHING - chance))


def _round_estimate(value: Tensor | float) -> float:
    return round(float(torch.as_tensor(value).nan_to_num().clamp(0, 1)), 4)
