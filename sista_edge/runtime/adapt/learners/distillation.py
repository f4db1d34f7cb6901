"""The learner that trains the input adapter and the classifier's early layers together, on source images."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sista_edge.progress import Stage
from sista_edge.runtime.adapt.learners import EpochLearner, LearnerContext, LearnerOutput
from sista_edge.runtime.adapt.learners.label_fitting import unfreeze_layers
from sista_edge.runtime.adapt.learners.restoration import Restoration, create_parameter_groups
from sista_edge.runtime.adapt.stage import Overrides
from sista_edge.runtime.adapt.style.chain import create_random_style
from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.adapt.twin_set import VARIATION
from sista_edge.runtime.data.image_ops import sample_views
from sista_edge.runtime.data.tensors import from_signed, to_signed
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.profile import capture_outputs, compute_feature_similarities, profile_classifier
from sista_edge.runtime.optim.muon import MuonAdam
from sista_edge.runtime.optim.steps import run_accumulated_step, set_learning_rate

FULL_RATE_LAYER_COUNT = 26


@dataclass(frozen=True)
class Distillation(EpochLearner):
    """On a styled image, a student matches the source's features of the original.

    It is for many classes, with which a crop's label is unstable and a loss on labels destroys the features.
    The student starts as the result of `restoration`. The domain gate, not this loss, preserves the source domain.
    """

    options = ("steps", "epochs")
    uses_style = True

    restoration: Restoration
    crop_size: int
    batch_size: int = 8
    random_count: int = 2  # images per batch in random styles, for variation that one shot cannot show
    trained_depth: float = 0.66  # the fraction of the classifier, by cost, whose weights are trained
    adapter_rate_scale: float = 0.3  # relative to the restoration's learning rates
    feature_depths: tuple[float, ...] = (0.3, 0.55, 0.78, 1.0)
    learning_rate: float = 3e-3  # relative to the root mean square of each layer's weights

    def with_overrides(self, overrides: Overrides) -> Self:
        restoration = self.restoration.with_overrides(replace(overrides, epochs=None))
        return replace(self, restoration=restoration, epochs=overrides.epochs or self.epochs)

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        content = context.content.load_images(context.sample_count, context.progress)
        style = MixedStyle(context.style, self.random_count / self.batch_size, create_random_style().apply_style)
        classifier = self.restoration.train_classifier(start, context)
        assert classifier.adapter is not None
        teacher, student = (network.with_input_size(self.crop_size) for network in (start, classifier))
        profile = profile_classifier(teacher)
        module_names = list(dict.fromkeys(profile.find_cut_point(depth).module_name for depth in self.feature_depths))
        classifier.adapter.unet.requires_grad_(True)
        groups = create_parameter_groups(classifier.adapter, self.adapter_rate_scale)
        trained_modules = map(student.network.get_submodule, profile.find_cut_point(self.trained_depth).upstream_names)
        groups += unfreeze_layers(trained_modules, self.learning_rate, FULL_RATE_LAYER_COUNT)
        optimizer = MuonAdam(groups, betas=(0.9, 0.99), fused=True)
        micro_batch_size = teacher.choose_batch_size(self.batch_size)

        def compute_loss(originals: Tensor, styled: Tensor) -> Tensor:
            with torch.no_grad(), capture_outputs(teacher, module_names) as expected_features:
                teacher.compute_features(from_signed(originals))
            with capture_outputs(student, module_names) as features:
                student.compute_features(from_signed(styled))
            # A styled image has lost information, and a squared error would reward features that shrink to their mean.
            distances = 1 - torch.stack(list(map(compute_feature_similarities, features, expected_features))).mean(0)
            return distances.sum() / self.batch_size

        steps = math.ceil(self.epochs * context.sample_count / self.batch_size)
        for step in context.progress.track_range(Stage.ADAPT_CLASSIFIER, steps):
            originals = sample_views(
                to_signed(content[torch.randint(len(content), (self.batch_size,))]), self.crop_size
            )
            styled = style.apply_style(originals, VARIATION)
            losses = map(compute_loss, originals.split(micro_batch_size), styled.split(micro_batch_size))
            set_learning_rate(optimizer, 1.0, step, steps)
            context.progress.report_loss(Stage.ADAPT_CLASSIFIER, run_accumulated_step(optimizer, losses))
        optimizer.zero_grad()
        return LearnerOutput(classifier.requires_grad_(False))
