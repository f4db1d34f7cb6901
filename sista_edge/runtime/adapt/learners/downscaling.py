"""The learner that runs the network on smaller images, if the shots then look more like the source domain."""

import copy
import math
from dataclasses import dataclass

from sista_edge.progress import Stage
from sista_edge.runtime.adapt.estimators import StatisticsMatch
from sista_edge.runtime.adapt.learners import Learner, LearnerContext, LearnerOutput, PipelineState
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.profile import choose_crop_size

SCALES = (5 / 7, 4 / 7)
MIN_NETWORK_SIZE = 112
SCALE_PENALTY = 0.06  # in match per unit of -ln(scale), for the detail that is lost


@dataclass(frozen=True)
class Downscaling(Learner):
    """Downscaling weakens every artifact that is a few pixels wide, and needs no style model.

    It is an alternative to the adapter of `Restoration`, which it follows. No candidate has both.
    """

    name = "Downscaling"
    record_key = None  # the manifest has the result, as `network_size`
    is_validated_on_shots = True

    def is_applicable(self, state: PipelineState) -> bool:
        """Return False if the result would replace an adapted classifier on the evidence of the shots alone."""
        return state.has_trained_classifier or not state.has_adapted_bundle

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        input_size = start.spec.preprocessing.size
        estimator = StatisticsMatch(context.inputs.get_target_images(input_size), context.source)

        def score_classifier(classifier: Classifier) -> float:
            scale = (classifier.spec.network_size or input_size) / input_size
            return estimator.estimate_quality(classifier).value + SCALE_PENALTY * math.log(scale)

        with context.progress.report_stage(Stage.SELECT_SIZE):
            sizes = list_network_sizes(context.source)
            candidates = [context.source.with_input_size(input_size, size) for size in sizes]
            best = max([start, *candidates], key=score_classifier)
        return LearnerOutput(None if best is start else copy.deepcopy(best))


def list_network_sizes(classifier: Classifier) -> list[int]:
    """Return the smaller sizes to try, without those that the network rejects."""
    sizes = (round(scale * classifier.spec.preprocessing.size) for scale in SCALES)
    return [size for size in sizes if size >= MIN_NETWORK_SIZE and choose_crop_size(classifier, size) == size]
