"""The guard: validation of an adapted classifier, which needs no target labels."""

import operator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sista_edge.runtime.adapt.estimators import (
    Estimator,
    Evidence,
    FeatureSimilarity,
    LabelAgreement,
    LabelConsistency,
    StatisticsMatch,
    ValidationAccuracy,
)
from sista_edge.runtime.adapt.label_statistics import label_confident_images
from sista_edge.runtime.adapt.stage import AdaptationInputs
from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.data.tensors import to_pixels
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.optim.steps import is_finite

MIN_SOURCE_AGREEMENT = 0.98
MIN_TARGET_IMAGE_COUNT = 32  # a smaller target set is too noisy to be evidence
MIN_TARGET_SAMPLE_COUNT = 160
SOURCE_FEATURE_DEPTH = 0.5
TWIN_FEATURE_DEPTH = 1.0  # earlier features also reward undoing a shift that the classifier already ignores


@dataclass(frozen=True)
class ValidationResult:
    objection: str | None  # why the initial classifier is the better choice
    estimate_before: float  # from 0 to 1, on `evidence`
    estimate_after: float
    source_agreement: float  # of the adapted classifier with the source classifier, on unstyled images
    labels_before: tuple[int, ...]  # images per class: of the target set if there is one, else of the twins
    labels_after: tuple[int, ...]
    evidence: Evidence

    def describe_estimates(self) -> str:
        return f"{self.evidence.description}: {self.estimate_before:.1%} before and {self.estimate_after:.1%} after"


class Guard:
    """Accepts a classifier that raises the estimate on the best evidence available, and keeps the source domain.

    `held_out` holds content as bytes, from classifier inversion if `is_synthesized`. `style` makes twins of it.
    """

    @torch.no_grad()
    def __init__(
        self,
        source: Classifier,
        held_out: Tensor,
        style: MixedStyle,
        inputs: AdaptationInputs,
        *,
        is_synthesized: bool = False,
    ) -> None:
        self.source = source
        self.inputs = inputs
        self.held_out_count = len(held_out)
        self.on_originals: LabelAgreement | FeatureSimilarity
        self.on_twins: LabelAgreement | FeatureSimilarity
        # convnet6 is cheap enough to invert to convergence, and then its images keep their labels.
        if is_synthesized and not source.spec.is_convnet6:
            self.on_originals = FeatureSimilarity(held_out, source, SOURCE_FEATURE_DEPTH)
            twins = style.apply_to_pixels(held_out)
            self.on_twins = FeatureSimilarity(held_out, source, TWIN_FEATURE_DEPTH).with_twins(twins)
        else:
            originals, labels, weights = label_confident_images(source, held_out)
            self.on_originals = LabelAgreement(originals, labels, weights)
            self.on_twins = LabelAgreement(style.apply_to_pixels(originals), labels, weights)
        self.on_shots = None
        if inputs.shots is not None and source.get_norm_layers():
            self.on_shots = StatisticsMatch(to_pixels(inputs.shots, source.spec.preprocessing.size), source)
        self.on_validation = None
        if inputs.validation:
            self.on_validation = ValidationAccuracy(inputs.validation.images, inputs.validation.labels)

    @cached_property
    def on_target(self) -> LabelConsistency | None:
        target = self.inputs.target
        if target is None or len(target) < MIN_TARGET_IMAGE_COUNT:
            return None
        sample_count = max(MIN_TARGET_SAMPLE_COUNT, self.held_out_count)
        return LabelConsistency(target[-sample_count:])  # a learner that needs only some images takes the first

    def measure_source_agreement(self, classifier: Classifier) -> float:
        return 1.0 if classifier is self.source else self.on_originals.estimate_quality(classifier).value

    def validate_classifier(
        self, adapted: Classifier, start: Classifier, *, prefers_shots: bool = False
    ) -> ValidationResult:
        """Compare `adapted` with `start`. With `prefers_shots`, the shots are better evidence than twins."""
        estimator = self._select_estimator(adapted, start, prefers_shots)
        before, after = estimator.compare_classifiers(start, adapted)
        source_agreement = self.measure_source_agreement(adapted)
        objection = None
        if not is_finite(adapted):
            objection = "adaptation diverged, and some weights were not finite"
        elif not estimator.is_clear_gain(before, after):
            objection = f"adaptation brought no clear gain on {estimator.evidence.images}"
        elif source_agreement < MIN_SOURCE_AGREEMENT:
            objection = "adaptation changed too many predictions on source images"
        labels_before, labels_after = map(self._count_labels, (start, adapted))
        evidence = estimator.evidence
        return ValidationResult(objection, before, after, source_agreement, labels_before, labels_after, evidence)

    def _select_estimator(self, adapted: Classifier, start: Classifier, prefers_shots: bool) -> Estimator:
        """A few validation images often tie, which leaves the decision to the next best evidence."""
        if self.on_validation and operator.ne(*self.on_validation.compare_classifiers(start, adapted)):
            return self.on_validation
        if self.on_target:
            return self.on_target
        if self.on_shots and prefers_shots:
            return self.on_shots
        if self.on_shots and adapted.spec.gate == "adapter":
            # An adapter that undoes the wrong style does well on its own twins, and distorts the real shots.
            before, after = self.on_shots.compare_classifiers(start, adapted)
            if after < before:
                return self.on_shots
        return self.on_twins

    def _count_labels(self, classifier: Classifier) -> tuple[int, ...]:
        if self.inputs.target is not None and self.on_target is None:
            labels = classifier.predict_labels(self.inputs.target)
        else:
            labels = (self.on_target or self.on_twins).estimate_quality(classifier).labels
        return tuple(labels.bincount(minlength=len(self.source.spec.classes)).tolist())
