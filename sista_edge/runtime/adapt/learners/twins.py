"""The twins learner: a restyled image takes its label and features from its source twin."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.progress import Stage
from sista_edge.runtime.adapt.label_statistics import compute_kappa, compute_prior_weights
from sista_edge.runtime.adapt.learners import EpochLearner, LearnerContext, LearnerOutput
from sista_edge.runtime.adapt.style import StyleModel
from sista_edge.runtime.data import augmentation
from sista_edge.runtime.data.tensors import from_signed, split_interleaved, to_signed
from sista_edge.runtime.models.classifier import MIN_BATCH_NORM_BATCH_SIZE, Classifier
from sista_edge.runtime.optim.steps import group_parameters_by_layer, run_accumulated_step, set_learning_rate

WARMUP_FRACTION_PER_BIT = 0.3  # of the steps, for each bit of information in a label
MAX_WARMUP_FRACTION = 0.7
AGREEMENT_IMAGE_COUNT = 256
MILD_SHIFT_AGREEMENT = 0.3  # from this label agreement on, the random augmentation is at its minimum


@dataclass(frozen=True)
class Twins(EpochLearner):
    uses_style = True
    uses_batch_statistics = True
    stored_names: ClassVar = {
        "learning_rate": "rate",
        "unstyled_count": "plain",
        "random_style_count": "random",
        "styled_count": "filtered",
        "generated_count": "generated",
        "palette_fraction": "recoloured",
        "twin_fraction": "twinned",
        "min_augmentation": "least_breadth",
        "affine_strength": "reframing",
        "unstyled_weight": "plain_weight",
        "source_weight_range": "source_shares",
    }

    learning_rate: float = 6e-3
    # The composition of a batch, in order.
    unstyled_count: int = 12
    random_style_count: int = 10
    styled_count: int = 18  # through the style model
    generated_count: int = 4  # from the target generator
    palette_fraction: float = 0.5  # of the styled and generated images get a random palette
    twin_fraction: float = 1.0  # of the samples get a twin from the target generator
    min_augmentation: float = 0.3  # the fraction of random styles and palettes that a mild shift keeps
    variation: float = 0.4
    affine_strength: float = 0.6
    unstyled_weight: float = 7
    feature_weight: float = 3
    trained_depth: float = 0.75
    source_weight_range: tuple[float, float] = (0.08, 0.9)  # in the final average, for severe and mild shifts

    @property
    def batch_size(self) -> int:
        return self.unstyled_count + self.random_style_count + self.styled_count + self.generated_count

    def count_steps(self, sample_count: int) -> int:
        return math.ceil(self.epochs * sample_count / self.batch_size)

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        return {Stage.ADAPT_CLASSIFIER: self.count_steps(sample_count)}

    def count_stored_samples(self, sample_count: int, has_target_generator: bool) -> float:
        return sample_count * (1 + self.twin_fraction if has_target_generator else 1)

    def remove_generator_twins(self) -> Self:
        return replace(self, styled_count=self.styled_count + self.generated_count, generated_count=0)

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        originals, twins = context.content.sample_twins(context.sample_count, self.twin_fraction, context.progress)
        features, logits = start.compute_outputs(originals)
        sampling_weights = compute_prior_weights(logits.argmax(1), start.spec)
        agreement = _compute_label_agreement(start, originals, logits.argmax(1), context.style)
        batch_settings = self._reduce_augmentation(agreement)
        feature_weight = self.feature_weight / (features.var(0).mean() + 1e-8)
        loss_weights = features.new_ones(self.batch_size)
        unstyled = slice(self.unstyled_count)

        classifier = copy.deepcopy(start)
        optimizer = torch.optim.Adam(self._unfreeze_layers(classifier), fused=True)
        min_batch_size = MIN_BATCH_NORM_BATCH_SIZE if _enable_batch_statistics(classifier) else 1
        micro_batch_count = math.ceil(self.batch_size / start.choose_batch_size(self.batch_size, min_batch_size))
        step_count = self.count_steps(len(originals))
        # The feature loss and the unstyled weight ramp up: at full weight from step 0, the style is learned
        # slowly. With more classes the labels constrain the network more, so the ramp is longer.
        warmup_steps = step_count * min(MAX_WARMUP_FRACTION, WARMUP_FRACTION_PER_BIT * math.log2(logits.shape[1]))
        for step in context.progress.track_range(Stage.ADAPT_CLASSIFIER, step_count):
            indices = torch.multinomial(sampling_weights, self.batch_size, replacement=True)
            first_twin = self.batch_size - self.generated_count
            if len(twins) < len(originals) and self.generated_count:
                twin_weights = sampling_weights[: len(twins)]
                indices[first_twin:] = torch.multinomial(twin_weights, self.generated_count, replacement=True)
            pixels = torch.cat([originals[indices][:first_twin], twins[indices[first_twin:]]])
            batch = batch_settings._augment_batch(pixels, context.style)
            expected_features = features[indices]
            expected_logits = logits[indices]
            # Recomputing these targets after augmentation preserves the source domain.
            expected_features[unstyled], expected_logits[unstyled] = start.compute_outputs(batch[unstyled])
            ramp = min(1.0, step / warmup_steps) ** 2
            loss_weights[unstyled] = 1 + ramp * (self.unstyled_weight - 1)
            tensors = (batch, expected_features, expected_logits, loss_weights / loss_weights.sum())
            micro_batches = (split_interleaved(tensor, micro_batch_count) for tensor in tensors)
            losses = map(partial(_compute_loss, classifier, ramp * feature_weight), *micro_batches)
            set_learning_rate(optimizer, self.learning_rate, step, step_count)
            context.progress.report_loss(Stage.ADAPT_CLASSIFIER, run_accumulated_step(optimizer, losses))

        classifier.requires_grad_(False).eval().zero_grad()
        severe_weight, mild_weight = self.source_weight_range
        _interpolate_weights(classifier, start, severe_weight + (mild_weight - severe_weight) * agreement**2)
        return LearnerOutput(classifier)

    def _reduce_augmentation(self, agreement: float) -> Self:
        """A classifier that ignores palette and polarity misses subtle features, so mild shifts get less."""
        kept_fraction = 1 - (1 - self.min_augmentation) * min(1, agreement / MILD_SHIFT_AGREEMENT)
        moved_count = round((1 - kept_fraction) * self.random_style_count)
        return replace(
            self,
            random_style_count=self.random_style_count - moved_count,
            styled_count=self.styled_count + moved_count,
            palette_fraction=kept_fraction * self.palette_fraction,
        )

    def _augment_batch(self, pixels: Tensor, style: StyleModel | None) -> Tensor:
        """Return the batch from 0 to 255."""
        log_zoom = style.log_zoom if style else 0.0
        warped = augmentation.apply_random_affine(to_signed(pixels), self.affine_strength, log_zoom)
        counts = [self.unstyled_count, self.random_style_count, self.styled_count, self.generated_count]
        unstyled, for_random, for_model, target_like = augmentation.randomize_sharpness(warped).split(counts)
        groups = [augmentation.add_grain(unstyled)]
        groups.append(augmentation.apply_random_style(for_random) if self.random_style_count else for_random)
        if style and self.styled_count:
            target_like = torch.cat([style.apply_style(for_model, self.variation), target_like])
        if len(target_like):
            groups.append(augmentation.randomize_colors(target_like, self.palette_fraction))
        return from_signed(torch.cat(groups))

    def _unfreeze_layers(self, classifier: Classifier) -> list[dict[str, Any]]:
        """Return groups for the early layers. The late ones encode shapes that the content lacks."""
        layers = group_parameters_by_layer(classifier)
        scale = classifier.compute_learning_rate_scale()
        depth = self.trained_depth * len(layers)
        return [
            {"params": [weight.requires_grad_() for weight in layer], "scale": scale * (1 - index / depth)}
            for index, layer in enumerate(layers[: math.ceil(depth)])
        ]


def _enable_batch_statistics(classifier: Classifier) -> bool:
    """Put the trainable batch norms in training mode, and return whether there are any.

    A new style shifts the statistics further with each layer, so a deep network with frozen ones learns
    slowly or diverges. convnet6 keeps them frozen, or they would fit the generator's artifacts.
    """
    norm_layers = [] if classifier.spec.is_convnet6 else classifier.get_norm_layers()
    trained_layers = [layer for layer in norm_layers if any(weight.requires_grad for weight in layer.parameters())]
    for layer in trained_layers:
        layer.train()
    return bool(trained_layers)


def _compute_loss(
    classifier: Classifier, feature_weight: Tensor, pixels: Tensor, features: Tensor, logits: Tensor, weights: Tensor
) -> Tensor:
    """`features` and `logits` are the expected outputs for `pixels`."""
    actual_features, actual_logits = classifier.compute_features_and_logits(pixels)
    label_losses = F.cross_entropy(actual_logits, logits.softmax(1), reduction="none")
    return (label_losses + feature_weight * (actual_features - features).square().mean(1)) @ weights


def _compute_label_agreement(classifier: Classifier, pixels: Tensor, labels: Tensor, style: StyleModel | None) -> float:
    """Return how well `classifier` keeps `labels` under `style`, from 0 to 1."""
    if style is None:
        return 0.0
    styled = style.apply_to_pixels(pixels[:AGREEMENT_IMAGE_COUNT])
    return compute_kappa(classifier.predict_labels(styled), labels[:AGREEMENT_IMAGE_COUNT])


def _interpolate_weights(classifier: Classifier, source: Classifier, source_weight: float) -> None:
    for tensor, source_tensor in zip(classifier.state_dict().values(), source.state_dict().values(), strict=True):
        if tensor.is_floating_point():
            tensor.lerp_(source_tensor, source_weight)
