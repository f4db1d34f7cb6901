"""Learners: each returns a classifier that is adapted to the target domain."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from sista_edge.progress import Progress
from sista_edge.runtime.adapt.content import ContentSource
from sista_edge.runtime.adapt.learners.pseudo_labels import Selection
from sista_edge.runtime.adapt.stage import AdaptationInputs, AdaptationStage
from sista_edge.runtime.adapt.style import StyleModel
from sista_edge.runtime.models.classifier import Classifier


@dataclass(frozen=True)
class LearnerContext:
    source: Classifier
    content: ContentSource
    style: StyleModel | None
    sample_count: int  # of images to train on, if `content` is unlimited
    inputs: AdaptationInputs
    progress: Progress


@dataclass(frozen=True)
class LearnerOutput:
    classifier: Classifier | None  # None if the learner cannot run, for the reason in `notes`
    notes: tuple[str, ...] = ()
    selections: tuple[Selection, ...] = ()  # the pseudo labels of each epoch


@dataclass(frozen=True)
class PipelineState:
    """What decides whether a learner applies."""

    has_identity_style: bool  # whether the style search found the shots to be from the source domain
    has_target_set: bool
    has_synthesized_content: bool
    has_trained_classifier: bool  # whether the learner would start from other weights than the source classifier's
    has_adapted_bundle: bool


class Learner(AdaptationStage, ABC):
    record_key: ClassVar[str | None] = "learner"
    name: ClassVar[str] = "The learner"
    uses_style: ClassVar[bool] = False  # whether it trains on restyled content
    random_style_fraction: ClassVar[float] = 0.0  # of its twins, for the domain gate and the guard to allow for
    is_validated_on_shots: ClassVar[bool] = False  # whether the shots are better evidence for the guard than twins
    uses_batch_statistics: ClassVar[bool] = False
    uses_source_labels: ClassVar[bool] = False

    @abstractmethod
    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        """Adapt a copy of `start`."""

    def is_applicable(self, state: PipelineState) -> bool:
        """Return False for an identity style, unless the learner trains on a target set and does not use the style."""
        return not state.has_identity_style or (state.has_target_set and not self.uses_style)

    def check_classifier(self, classifier: Classifier) -> None:
        """Raise `SistaError` if this learner cannot adapt `classifier`."""

    def count_stored_samples(self, sample_count: int, has_target_generator: bool) -> float:
        """Return the number of images from the content source that are in memory together."""
        return sample_count if has_target_generator else 0

    def count_window_images(self, target_count: int) -> int:
        """Return the number of target images whose features are in memory together."""
        return target_count

    def remove_generator_twins(self) -> Self:
        """Return the settings for a run that has no target generator."""
        return self


@dataclass(frozen=True)
class EpochLearner(Learner):
    options: ClassVar[tuple[str, ...]] = ("epochs",)

    epochs: int


@dataclass(frozen=True)
class Identity(Learner):
    """Keeps the classifier, so that the guard measures the baseline of the next learner."""

    record_key = None

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        return LearnerOutput(start)
