"""Turning a learner's result into a classifier for both domains: its domain gate and its calibration."""

import copy
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.adapt.content import ContentSource
from sista_edge.runtime.adapt.estimators import FeatureSimilarity, LabelAgreement
from sista_edge.runtime.adapt.guard import MIN_TARGET_IMAGE_COUNT, Guard
from sista_edge.runtime.adapt.stage import AdaptationInputs
from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.adapt.twin_set import TwinSet, sample_crops
from sista_edge.runtime.data.image_statistics import measure_structure
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.domain_gate import MAX_WINDOW_SIZE, Calibration, DomainGate
from sista_edge.runtime.optim.steps import run_step, set_learning_rate
from sista_edge.runtime.system.device_memory import count_weight_bytes

BATCH_SIZE = 16
SOURCE_LOSS_BUDGET = 0.005  # the fraction of source labels that the gate's errors may change
EXTRA_CHANGED_LABEL_COUNT = 3  # for a confidence bound. It is the rule of three if no held-out label changes
MIN_UNGATED_IMAGE_COUNT = 300  # of held-out images, to show that a network needs no gate
COVERED_TARGET_FRACTION = 0.95
# Real source images vary more than synthesized ones, so some look like a target set. The gate then demands these
# log odds, or as much of them as this fraction of the set has.
STRICT_LOG_ODDS = 4.0
STRICTLY_COVERED_TARGET_FRACTION = 0.75
MAX_GATED_BYTES = 1e9  # of one network: an ONNX file holds up to 2 GB
GATE_LEARNING_RATE = 0.01
# In standard deviations of each statistic. Real images differ from the content and from the twins by about this.
GATE_NOISE = 1.5
MAX_BLANK_STRUCTURE = 8.0  # in gray levels
BLANK_STRUCTURE_RATIO = 0.3  # of the structure of the plainest images
MAX_TEMPERATURE = 10.0
TWIN_TEMPERATURE_FACTOR = 1.25  # real images are harder than twins
MARGIN_IMAGE_COUNT = 8
TEMPERATURE_PER_DISTANCE = 1.6  # of the twins' features from the originals'. Fitted on the development shifts


@dataclass(frozen=True)
class DomainSamples:
    """Bytes at the scale of the classifier's input, and no larger than the gate's window."""

    source: Tensor
    twins: Tensor
    real: Tensor  # windows of the target set or the shots. With neither, it is `twins`
    is_representative: bool = False  # whether `real` shows the target's variation, so that twins add nothing

    @classmethod
    def draw_samples(
        cls, content: ContentSource, style: MixedStyle, inputs: AdaptationInputs, size: int, count: int
    ) -> Self:
        twins = TwinSet.create(content.get_images(size), style, count, MAX_WINDOW_SIZE)
        if inputs.shots is None:
            return cls(twins.originals, twins.styled, twins.styled)
        real = sample_crops(inputs.get_target_images(size), count, MAX_WINDOW_SIZE)
        is_representative = inputs.target is not None and len(inputs.target) >= MIN_TARGET_IMAGE_COUNT
        return cls(twins.originals, twins.styled, real, is_representative)


@dataclass
class Finisher:
    content: ContentSource
    style: MixedStyle
    guard: Guard
    image_count: int
    gate_steps: int

    @cached_property
    def samples(self) -> DomainSamples:
        size = self.guard.source.spec.preprocessing.size
        return DomainSamples.draw_samples(self.content, self.style, self.guard.inputs, size, self.image_count)

    @cached_property
    def trained_gate(self) -> "TrainedGate":
        return train_gate(self.samples, self.gate_steps)

    def finish_classifier(self, trained: Classifier) -> Classifier:
        """Return `trained` with its calibration, and a gate if it needs one."""
        source = self.guard.source
        calibration = create_calibration(self.samples, self._estimate_temperature(trained))
        is_duplicable = count_weight_bytes(source) <= MAX_GATED_BYTES
        needs_source = is_duplicable and not _have_equal_networks(trained, source)
        if not (needs_source or trained.adapter):
            return trained.with_gate(None, None, calibration)
        change_rate = 1.0  # synthesized images understate it
        if isinstance(self.guard.on_originals, LabelAgreement):
            image_count = len(self.guard.on_originals.labels)
            change_rate = 1 - self.guard.measure_source_agreement(trained)
            if change_rate <= SOURCE_LOSS_BUDGET and image_count >= MIN_UNGATED_IMAGE_COUNT and not trained.adapter:
                return trained.with_gate(None, None, calibration)
            change_rate += EXTRA_CHANGED_LABEL_COUNT / image_count
        is_strict = self.samples.is_representative and isinstance(self.guard.on_originals, FeatureSimilarity)
        max_misrouted_fraction = SOURCE_LOSS_BUDGET / max(change_rate, SOURCE_LOSS_BUDGET)
        gate = self.trained_gate.create_gate(max_misrouted_fraction, is_strict=is_strict)
        return trained.with_gate(gate, source if needs_source else None, calibration)

    def _estimate_temperature(self, trained: Classifier) -> float:
        on_twins = self.guard.on_twins
        if isinstance(on_twins, LabelAgreement):
            temperature = fit_temperature(trained.compute_outputs(on_twins.pixels)[1], on_twins.labels)
            temperature *= 1.0 if self.guard.on_target else TWIN_TEMPERATURE_FACTOR
        else:  # with more classes, a lower temperature has the same effect
            assert isinstance(self.guard.on_originals, FeatureSimilarity)
            distance = 1 - self.guard.on_originals.with_twins(on_twins.pixels).estimate_quality(trained).value
            temperature = 1 + TEMPERATURE_PER_DISTANCE * distance / math.log(len(trained.spec.classes))
            if trained.spec.network_size and not self.guard.on_target:
                temperature *= max(1.0, _measure_margin_ratio(trained, on_twins.pixels[:MARGIN_IMAGE_COUNT]))
        if on_target := self.guard.on_target:
            labels = trained.predict_labels(on_target.augmented)
            temperature = max(temperature, fit_temperature(trained.compute_outputs(on_target.pixels)[1], labels))
        return temperature


@dataclass(frozen=True)
class TrainedGate:
    gate: DomainGate
    source_log_odds: Tensor
    target_log_odds: Tensor

    def create_gate(self, max_misrouted_fraction: float, *, is_strict: bool = False) -> DomainGate:
        """Return the gate with a threshold that passes most target images, and no more source images than given."""
        coverage_threshold = min(0.0, float(self.target_log_odds.quantile(1 - COVERED_TARGET_FRACTION)) - 1)
        if is_strict:
            target_log_odds = float(self.target_log_odds.quantile(1 - STRICTLY_COVERED_TARGET_FRACTION))
            coverage_threshold = min(STRICT_LOG_ODDS, target_log_odds)
        min_threshold = float(self.source_log_odds.quantile(1 - max_misrouted_fraction))
        gate = copy.deepcopy(self.gate)
        gate.predictor[-1].get_parameter("bias").sub_(max(coverage_threshold, min_threshold))
        return gate


def _have_equal_networks(first: Classifier, second: Classifier) -> bool:
    if first.spec.network_size != second.spec.network_size:
        return False
    first_state, second_state = (classifier.network.state_dict() for classifier in (first, second))
    return first_state.keys() == second_state.keys() and all(
        map(torch.equal, first_state.values(), second_state.values())
    )


def _measure_margin_ratio(classifier: Classifier, pixels: Tensor) -> float:
    """Return by how much `network_size` widens the margin of the top logit over the mean, on `pixels`."""
    views = (classifier, classifier.with_input_size(classifier.spec.preprocessing.size))
    outputs = (view.compute_outputs(pixels)[1] for view in views)
    downscaled_margin, full_margin = (float((logits.amax(1) - logits.mean(1)).mean()) for logits in outputs)
    return downscaled_margin / (full_margin + 1e-6)


def train_gate(samples: DomainSamples, steps: int) -> TrainedGate:
    gate = DomainGate().to(samples.source.device)
    source, twins, real = (
        torch.cat([gate.describe_images(batch) for batch in pixels.split(BATCH_SIZE)])
        for pixels in (samples.source, samples.twins, samples.real)
    )
    target = real
    if not samples.is_representative:
        # A few shots do not show how the statistics vary with the content, so they borrow that from the source.
        missing_spread = (1 - real.var(0) / (source.var(0) + 1e-6)).clamp(min=0).sqrt()
        target = torch.cat([twins, real + missing_spread * (source - source.mean(0))])
    gate.mean.copy_((source.mean(0) + target.mean(0)) / 2)
    gate.std.copy_(((source.var(0) + target.var(0)) / 2 + 0.01).sqrt())
    statistics = (torch.cat([source, target]) - gate.mean) / gate.std
    optimizer = torch.optim.Adam(gate.parameters(), fused=True)
    for step in range(steps):
        log_odds = gate.predictor(statistics + GATE_NOISE * torch.randn_like(statistics))
        set_learning_rate(optimizer, GATE_LEARNING_RATE, step, steps)
        run_step(optimizer, F.softplus(log_odds[: len(source)]).mean() + F.softplus(-log_odds[len(source) :]).mean())
    optimizer.zero_grad()
    gate.requires_grad_(False).eval()
    return TrainedGate(gate, *gate.predictor(statistics)[:, 0].split([len(source), len(target)]))


def create_calibration(samples: DomainSamples, temperature: float) -> Calibration:
    calibration = Calibration().to(samples.source.device)
    plainest = min(
        float(measure_structure(pixels).quantile(0.1)) for pixels in (samples.source, samples.twins, samples.real)
    )
    calibration.min_structure.fill_(max(0.1, min(MAX_BLANK_STRUCTURE, BLANK_STRUCTURE_RATIO * plainest)))
    calibration.temperature.fill_(temperature)
    return calibration


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature, at least 1, at which the mean confidence is the fraction of correct `labels`."""
    temperatures = torch.logspace(0, math.log10(MAX_TEMPERATURE), 48, device=logits.device)
    confidences = torch.stack([(logits / temperature).softmax(1).amax(1).mean() for temperature in temperatures])
    accuracy = ((logits.argmax(1) == labels).sum() + 1) / (len(labels) + 2)  # Laplace's rule: never certain
    return float(temperatures[(confidences - accuracy).abs().argmin()])
