"""Batch-norm adaptation: the target's statistics, mixed into the source's."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from sista_edge.errors import SistaError
from sista_edge.progress import Stage
from sista_edge.runtime.adapt.learners import Learner, LearnerContext, LearnerOutput, PipelineState
from sista_edge.runtime.data.image_ops import rotate_images
from sista_edge.runtime.models.classifier import Classifier, compute_channel_distances, observe_norm_layers

BATCH_SIZE = 64
MAX_VIEW_COUNT = 32
VIEWS_PER_SHOT = 4


@dataclass(frozen=True)
class BatchNormAdaptation(Learner):
    """After Schneider et al. (2020)."""

    prior: int = 16  # the weight of the source's statistics, in images

    def check_classifier(self, classifier: Classifier) -> None:
        if not classifier.get_norm_layers():
            raise SistaError(f"{classifier.spec.architecture} has no batch norm. Use another `method`.")

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        classifier = copy.deepcopy(start)
        pixels = context.content.sample_target(context.inputs, context.sample_count, context.progress)
        starts = context.progress.track_range(Stage.ADAPT_CLASSIFIER, len(pixels), step=BATCH_SIZE)
        average_statistics(classifier, (pixels[index : index + BATCH_SIZE] for index in starts), self.prior)
        return LearnerOutput(classifier)


@dataclass(frozen=True)
class ShotStatistics(Learner):
    """Moves the statistics towards those of the target images. It corrects some of what the style model misses."""

    name = "Batch-norm adaptation"
    record_key = "shot_statistics"
    is_validated_on_shots = True

    max_momentum: float = 0.6  # for one image
    max_styled_momentum: float = 0.6  # if the shots have a fitted style
    # The layers' errors add up, and more classes leave less margin for them.
    layer_budget: float = 12.0
    class_budget: float = 5.0
    content_deviation: float = 0.5  # the squared distance that one image's content can cause in a channel

    def is_applicable(self, state: PipelineState) -> bool:
        """Return False if the result would replace an adapted classifier, or follow a refusal on source images.

        The result always raises `StatisticsMatch`, so the guard would accept it in both cases.
        """
        if state.has_trained_classifier:
            return True
        if state.has_adapted_bundle:
            return False
        return state.has_target_set or state.has_synthesized_content

    @torch.no_grad()
    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        classifier = copy.deepcopy(start)
        images = context.inputs.get_target_images(start.spec.preprocessing.size)[:MAX_VIEW_COUNT]
        # Upright views would subtract the features of the images' classes.
        variants = range(min(VIEWS_PER_SHOT, MAX_VIEW_COUNT // len(images)))
        views = torch.cat([rotate_images(images, variant) for variant in variants])
        has_fitted_style = context.style is not None and not context.style.is_identity
        limits = (
            self.max_styled_momentum if has_fitted_style else self.max_momentum,
            self.layer_budget / len(start.get_norm_layers()),
            self.class_budget / math.log(len(start.spec.classes)) ** 2,
        )
        max_momentum = min(1.0, math.sqrt(len(images)) * min(limits))

        def update_statistics(layer: nn.Module, mean: Tensor, variance: Tensor) -> None:
            distances = compute_channel_distances(layer, mean, variance)
            significance = distances / (distances + self.content_deviation / len(images))
            _move_statistics(layer, mean, variance, max_momentum * significance)

        with observe_norm_layers(classifier, update_statistics), context.progress.report_stage(Stage.ADAPT_STATISTICS):
            classifier.compute_features(views)
        return LearnerOutput(classifier)


@torch.no_grad()
def average_statistics(classifier: Classifier, batches: Iterable[Tensor], prior: int = 0) -> None:
    """Set the running statistics to their mean over `batches` of pixels, with the present ones as `prior` images."""
    seen_count = prior
    for batch in batches:
        seen_count += len(batch)
        with observe_norm_layers(classifier, partial(_move_statistics, momentum=len(batch) / seen_count)):
            classifier.compute_features(batch)


def _move_statistics(layer: nn.Module, mean: Tensor, variance: Tensor, momentum: Tensor | float) -> None:
    layer.get_buffer("running_mean").lerp_(mean, momentum)
    layer.get_buffer("running_var").lerp_(variance, momentum)
