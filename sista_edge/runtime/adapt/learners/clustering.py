"""The learner that labels a target set by its clusters, and trains on those labels."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sista_edge.errors import SistaError
from sista_edge.progress import Stage
from sista_edge.runtime.adapt import reference_encoder
from sista_edge.runtime.adapt.guard import MIN_TARGET_IMAGE_COUNT, MIN_TARGET_SAMPLE_COUNT
from sista_edge.runtime.adapt.learners import EpochLearner, LearnerContext, LearnerOutput
from sista_edge.runtime.adapt.learners.dapl import MIN_IMAGES_PER_CLASS
from sista_edge.runtime.adapt.learners.label_fitting import BATCH_SIZE, TEMPERATURE, fit_labels
from sista_edge.runtime.adapt.learners.label_propagation import propagate_labels
from sista_edge.runtime.data.augmentation import apply_random_affine, randomize_tone
from sista_edge.runtime.data.image_store import ImageSubset
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.profile import choose_crop_size

MIN_LABELED_IMAGE_COUNT = 1000
MAX_LABELED_IMAGE_COUNT = 20_000
LABELED_IMAGES_PER_CLASS = 20
MAX_CROP_SIZE = 128
AFFINE_STRENGTH = 0.6


@dataclass(frozen=True)
class Clustering(EpochLearner):
    name = "Clustering"
    record_key = "clustering"
    uses_batch_statistics = True

    def count_window_images(self, target_count: int) -> int:
        return min(target_count, MAX_LABELED_IMAGE_COUNT)

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        target = context.inputs.get_target_images()
        class_count = len(start.spec.classes)
        min_count = max(MIN_TARGET_IMAGE_COUNT, MIN_IMAGES_PER_CLASS * class_count)
        if len(target) < min_count:
            return LearnerOutput(
                None, (f"Clustering was skipped: it needs {min_count} images, and has {len(target)}.",)
            )
        try:
            encoder = reference_encoder.load_reference_encoder()
        except SistaError as error:
            return LearnerOutput(None, (f"Clustering was skipped: it needs the reference encoder. {error}",))
        max_count = self.count_window_images(max(MIN_LABELED_IMAGE_COUNT, LABELED_IMAGES_PER_CLASS * class_count))
        # The guard validates on the last images. Training on them would inflate its label consistency.
        training_count = len(target) - min(MIN_TARGET_SAMPLE_COUNT, len(target) // 4)
        images = ImageSubset(target, torch.arange(min(training_count, max_count)))
        features = reference_encoder.encode_images(encoder, images, context.progress)
        with context.progress.report_stage(Stage.LABEL_TARGET_IMAGES):
            _, logits = start.compute_outputs(images)
        classifier = copy.deepcopy(start)
        fit_labels(
            classifier,
            images,
            TEMPERATURE * propagate_labels(features, logits),
            augment=_augment_views,
            crop_size=choose_crop_size(start, MAX_CROP_SIZE),
            steps=math.ceil(self.epochs * len(images) / BATCH_SIZE),
            progress=context.progress,
            stage=Stage.FIT_CLUSTERS,
        )
        return LearnerOutput(classifier)


def _augment_views(images: Tensor) -> Tensor:
    return randomize_tone(apply_random_affine(images, AFFINE_STRENGTH))
