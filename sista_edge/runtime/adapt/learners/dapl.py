"""Domain Adaptation using Pseudo Labels (Chhabra, Venkateswara and Li), on a set of unlabeled images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt import label_statistics
from sista_edge.runtime.adapt.learners import EpochLearner, LearnerContext, LearnerOutput
from sista_edge.runtime.adapt.learners.pseudo_labels import FILTERS, compute_supervision, select_pseudo_labels
from sista_edge.runtime.bundle.specs import format_names
from sista_edge.runtime.data import augmentation
from sista_edge.runtime.data.image_store import ImageSet, LabeledSet
from sista_edge.runtime.data.tensors import from_signed, to_signed
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.optim.steps import run_accumulated_step, set_learning_rate

BATCH_SIZE = 24  # from each domain
MIN_IMAGES_PER_CLASS = 10  # in the target set, on average
MIXTURE_SIZE_RANGE = (32, 64)  # the mixture has one dimension per class, within these bounds
MIXTURE_FIT_IMAGE_COUNT = 2048  # from each domain
MIN_WINDOW_SIZE = 6000
AFFINE_STRENGTH = 0.5
MAX_PALETTE_FRACTION = 0.35  # of the target images get a random palette, if the classifier ignores color
PALETTE_TEST_IMAGE_COUNT = 128


@dataclass(frozen=True)
class Dapl(EpochLearner):
    name = "DAPL"
    options = ("epochs", "balanced")
    uses_source_labels = True
    record_key = "dapl"
    stored_names: ClassVar = {"learning_rate": "rate", "neighbor_count": "voters"}

    epochs: int = 15
    learning_rate: float = 6e-4
    target_weights: tuple[float, float] = (30, 150)  # λ in the first and the last epoch
    balanced: bool = False  # equal quotas, as in the paper. They fill a rare class with errors
    filters: tuple[str, ...] = FILTERS
    neighbor_count: int = 10  # for each pseudo label, including the image itself. The paper has 1

    def count_window_images(self, target_count: int) -> int:
        """Each epoch labels a sliding window of a large set. The consistency filter needs them to overlap."""
        return min(target_count, max(MIN_WINDOW_SIZE, math.ceil(2 * target_count / (self.epochs + 1))))

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        target = context.inputs.get_target_images()
        min_count = MIN_IMAGES_PER_CLASS * len(start.spec.classes)
        if len(target) < min_count:
            note = f"DAPL was skipped: it needs {min_count} images, and there are {len(target)}."
            return LearnerOutput(None, (note,))
        source = context.inputs.labeled_source or _label_source_images(context)
        if missing_names := _format_missing_classes(start.spec.classes, source.labels):
            note = f"DAPL was skipped: it would forget {missing_names}, which no source-like image shows."
            hint = "Pass labeled `source_data`" + (", or more `samples`." if context.content.sampler else ".")
            return LearnerOutput(None, (f"{note} {hint}",))
        return self._train_classifier(start, source, target, context.progress)

    def _train_classifier(
        self, start: Classifier, source: LabeledSet, target: ImageSet, progress: Progress
    ) -> LearnerOutput:
        window_size = self.count_window_images(len(target))
        step_count = math.ceil(0.7 * math.sqrt(window_size))
        with progress.report_stage(Stage.FIT_MIXTURE):
            features, logits = start.compute_outputs(target, range(window_size))
            classifier = _attach_mixture_head(start, source, features, logits)
        mixture = classifier.mixture
        assert mixture is not None
        previous_labels = logits.new_full((len(target),), -1, dtype=torch.long)
        previous_labels[:window_size] = logits.argmax(1)
        palette_fraction = MAX_PALETTE_FRACTION * _measure_color_invariance(start, target[:PALETTE_TEST_IMAGE_COUNT])
        # The classifier stays in eval mode: batch statistics would push an imbalanced set towards balance.
        optimizer = torch.optim.Adam(classifier.parameters(), betas=(0.8, 0.999), fused=True)
        learning_rate = self.learning_rate * start.compute_learning_rate_scale()
        micro_batch_size = start.choose_batch_size(2 * BATCH_SIZE)
        select_labels = partial(
            select_pseudo_labels, balanced=self.balanced, filters=self.filters, neighbor_count=self.neighbor_count
        )
        first_weight, last_weight = self.target_weights

        def compute_loss(images: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
            return mixture.compute_loss(classifier.compute_features(from_signed(images)), labels) @ weights

        selections = []
        for epoch in range(self.epochs):
            window_start = epoch * (len(target) - window_size) // max(1, self.epochs - 1)
            window = range(window_start, window_start + window_size)
            supervision = compute_supervision(epoch + 1, self.epochs)
            if epoch > 0:
                features, _ = classifier.compute_outputs(target, window)
            selection = select_labels(mixture, features, window, previous_labels, supervision)
            selections.append(selection)
            previous_labels[window.start : window.stop] = selection.labels
            selected_indices = window_start + selection.final_mask.nonzero()[:, 0]
            pseudo_labels = selection.labels[selection.final_mask]
            target_weight = first_weight + supervision * (last_weight - first_weight)
            # A class with no pseudo label has only source images, so they get the weight λ too.
            class_weights = torch.where(pseudo_labels.bincount(minlength=logits.shape[1]) > 0, 1.0, target_weight)

            detail = f"epoch {epoch + 1}/{self.epochs}, {selection}"
            for step in progress.track_range(Stage.DAPL, step_count, detail=detail):
                pixels, labels = source.sample_batch(BATCH_SIZE)
                images = augmentation.apply_random_affine(to_signed(pixels), AFFINE_STRENGTH)
                weights = class_weights[labels]
                if len(selected_indices):
                    batch = torch.randint(len(selected_indices), (BATCH_SIZE,), device=selected_indices.device)
                    images = torch.cat([images, _augment_target(target[selected_indices[batch]], palette_fraction)])
                    labels = torch.cat([labels, pseudo_labels[batch]])
                    weights = torch.cat([weights, torch.full_like(weights, target_weight)])
                micro_batches = (x.split(micro_batch_size) for x in (images, labels, weights / weights.sum()))
                set_learning_rate(optimizer, learning_rate, epoch * step_count + step, self.epochs * step_count)
                progress.report_loss(Stage.DAPL, run_accumulated_step(optimizer, map(compute_loss, *micro_batches)))
        optimizer.zero_grad()
        missing_names = _format_missing_classes(start.spec.classes, pseudo_labels)
        note = f"No image got a pseudo label of {missing_names} in the last epoch. Source images kept them."
        return LearnerOutput(classifier.requires_grad_(False), (note,) if missing_names else (), tuple(selections))


def _label_source_images(context: LearnerContext) -> LabeledSet:
    """Label source-like images with the source classifier, and drop each class's least confident ones."""
    if context.inputs.source_images is None:
        pixels = context.content.sample_replay(context.sample_count, context.source.spec, context.progress)
    else:
        pixels = context.inputs.source_images[:]
    return LabeledSet(*label_statistics.label_confident_images(context.source, pixels))


def _format_missing_classes(class_names: Sequence[str], labels: Tensor) -> str:
    present_indices = set(labels.unique().tolist())
    return format_names([name for index, name in enumerate(class_names) if index not in present_indices])


def _attach_mixture_head(start: Classifier, source: LabeledSet, features: Tensor, logits: Tensor) -> Classifier:
    """Copy `start` with a new head, fitted to `source` and to the more confident half of the target."""
    class_count = len(start.spec.classes)
    min_size, max_size = MIXTURE_SIZE_RANGE
    mixture_size = min(max(min_size, class_count), max_size, start.feature_count)
    classifier = Classifier(replace(start.spec, mixture_size=mixture_size)).to(features.device).eval()
    classifier.network.load_state_dict(start.network.state_dict(), strict=False)  # all but the linear head
    classifier.precision = start.precision
    classifier.adapter = start.adapter  # it stays frozen
    ranks = label_statistics.rank_within_class(source.labels, torch.rand_like(source.labels, dtype=torch.float32))
    source_indices = (ranks < max(8, MIXTURE_FIT_IMAGE_COUNT // class_count)).nonzero()[:, 0]
    target_indices = label_statistics.select_confident_samples(logits, 0.5).nonzero()[:MIXTURE_FIT_IMAGE_COUNT, 0]
    source_features, _ = start.compute_outputs(source.images, source_indices)
    assert classifier.mixture is not None
    classifier.mixture.fit_discriminant(
        torch.cat([source_features, features[target_indices]]),
        torch.cat([source.labels[source_indices], logits[target_indices].argmax(1)]),
    )
    return classifier


def _measure_color_invariance(classifier: Classifier, pixels: Tensor) -> float:
    """From 0 to 1. Color may determine the label, so it is augmented only as far as it is already ignored."""
    recolored = from_signed(augmentation.randomize_palette(to_signed(pixels)))
    return label_statistics.compute_kappa(classifier.predict_labels(recolored), classifier.predict_labels(pixels))


def _augment_target(pixels: Tensor, palette_fraction: float) -> Tensor:
    """A classifier learns little from unchanged images that it already labels with confidence."""
    warped = augmentation.apply_random_affine(to_signed(pixels), AFFINE_STRENGTH)
    return augmentation.randomize_colors(augmentation.randomize_sharpness(warped), palette_fraction)
