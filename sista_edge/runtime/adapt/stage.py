"""What all stages of a method have in common, and the inputs that they share."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from sista_edge.options import PruneMode
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.data.image_store import ImageSet, LabeledSet
from sista_edge.runtime.data.tensors import to_pixels
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.models.source import SourceNetworks

MAX_STEPS = 100_000
MIN_SAMPLES = 8
MAX_SAMPLES = 100_000
MIN_HELD_OUT_COUNT = 16
DIVERGENCE_MESSAGE = "Adaptation diverged: some weights are not finite. Try another `seed` or shot."


@dataclass(frozen=True)
class Overrides:
    """The options of `adapt` that change a method's settings. None keeps a setting."""

    prune: PruneMode | None = None
    steps: int | None = None
    samples: int | None = None
    epochs: int | None = None
    balanced: bool = False
    guard: bool = True

    # These two cap the stages that have no option of their own, so that low values give a brief run.
    def limit_steps(self, step_count: int) -> int:
        return min(step_count, self.steps or MAX_STEPS)

    def limit_images(self, image_count: int) -> int:
        return min(image_count, max(MIN_HELD_OUT_COUNT, self.samples or MAX_SAMPLES))


@dataclass(frozen=True)
class AdaptationStage:
    """The settings of one stage of a method."""

    options: ClassVar[tuple[str, ...]] = ()  # the `Overrides` that have an effect because of this stage
    record_key: ClassVar[str | None] = None  # under which the manifest stores the settings
    stored_names: ClassVar[dict[str, str]] = {}  # the fields that have another name in the manifest

    def with_overrides(self, overrides: Overrides) -> Self:
        """By default, each of `options` that is given replaces the field of the same name, if there is one."""
        values = {name: getattr(overrides, name) for name in self.options if hasattr(self, name)}
        return replace(self, **{name: value for name, value in values.items() if value})

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        """Return a number that is proportional to the length of each progress stage that options change."""
        return {}


@dataclass(frozen=True)
class AdaptationInputs:
    """The user's images. Sets are bytes at the classifier's input size, in random order."""

    shots: Tensor | None = None  # N×3×H×W from -1 to 1, at the generator's size if the method uses one
    target: ImageSet | None = None
    source_images: ImageSet | None = None
    labeled_source: LabeledSet | None = None  # `source_images` with their labels, if a learner uses them
    validation: LabeledSet | None = None  # target images for the guard alone

    def get_target_images(self, shot_size: int | None = None) -> ImageSet:
        """Return the target set or, with none, the shots as bytes of `shot_size`."""
        if self.target is not None:
            return self.target
        assert self.shots is not None
        return to_pixels(self.shots, shot_size)


@dataclass(frozen=True)
class AdaptationContext:
    networks: SourceNetworks
    inputs: AdaptationInputs
    progress: Progress
    sampler: Sampler | None = None  # of the source generator, with the backend and pruning to use
    adapted_classifier: Classifier | None = None  # from an earlier run. The guard falls back to it
    is_continuation: bool = False  # whether the learners start from `adapted_classifier`
