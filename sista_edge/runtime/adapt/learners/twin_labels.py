"""The learner that trains the whole classifier on the labels of source images, in the shot's style and random ones."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sista_edge.progress import Stage
from sista_edge.runtime.adapt.learners import EpochLearner, LearnerContext, LearnerOutput, PipelineState
from sista_edge.runtime.adapt.learners.label_fitting import BATCH_SIZE, fit_labels
from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.adapt.twin_set import VARIATION
from sista_edge.runtime.data.image_store import ImageSubset
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.profile import choose_crop_size

EPOCHS_PER_IMAGE = 4  # the source classifier labels no more images than training sees this often
MIN_NETWORK_SIZE = 160
MAX_DOWNSCALING_FACTOR = 2
PROBE_IMAGE_COUNT = 64
MIN_DOWNSCALED_AGREEMENT = 0.95


@dataclass(frozen=True)
class TwinLabels(EpochLearner):
    """It needs several source images of every class. `Distillation` is for classifiers with more classes than that."""

    uses_style = True
    uses_batch_statistics = True
    random_style_fraction = 2 / 3

    crop_size: int

    def is_applicable(self, state: PipelineState) -> bool:
        return True  # the random styles need no shot

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        return {Stage.ADAPT_CLASSIFIER: math.ceil(self.epochs * sample_count / BATCH_SIZE)}

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        content = context.content.load_images(context.sample_count, context.progress)
        view_count = self.epochs * context.sample_count
        images = ImageSubset(content, torch.arange(min(len(content), math.ceil(view_count / EPOCHS_PER_IMAGE))))
        with context.progress.report_stage(Stage.LABEL_SOURCE_IMAGES):
            teacher = downscale_classifier(start, images[:PROBE_IMAGE_COUNT], self.crop_size)
            _, logits = teacher.compute_outputs(images)
        style = MixedStyle(context.style, self.random_style_fraction)
        classifier = copy.deepcopy(teacher)
        fit_labels(
            classifier,
            images,
            logits,
            restyle=lambda views: style.apply_style(views, VARIATION),
            crop_size=self.crop_size,
            steps=math.ceil(view_count / BATCH_SIZE),
            progress=context.progress,
            stage=Stage.ADAPT_CLASSIFIER,
        )
        return LearnerOutput(classifier)


def downscale_classifier(classifier: Classifier, pixels: Tensor, crop_size: int) -> Classifier:
    """Return a view whose network runs near `crop_size`, unless that changes the labels of `pixels`.

    A crop then shows most of an image, at the scale that the network has in use.
    """
    input_size = classifier.spec.preprocessing.size
    network_size = max(MIN_NETWORK_SIZE, math.ceil(input_size / MAX_DOWNSCALING_FACTOR))
    if not crop_size < network_size < input_size or choose_crop_size(classifier, network_size) != network_size:
        return classifier
    downscaled = classifier.with_input_size(input_size, network_size)
    agreement = (downscaled.predict_labels(pixels) == classifier.predict_labels(pixels)).float().mean()
    return downscaled if agreement >= MIN_DOWNSCALED_AGREEMENT else classifier
