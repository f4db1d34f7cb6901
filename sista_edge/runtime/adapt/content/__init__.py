"""Content sources: the source-like images that a learner restyles."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from sista_edge.options import Choice
from sista_edge.progress import Progress
from sista_edge.runtime.adapt.stage import AdaptationContext, AdaptationInputs, AdaptationStage
from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.data.image_store import ImageSet
from sista_edge.runtime.data.tensors import to_pixels, to_signed
from sista_edge.runtime.models.sampler import Sampler


class ContentKind(Choice):
    SOURCE_DATA = "source-data"
    GENERATOR = "generator"
    SYNTHESIZED = "synthesized"

    @property
    def description(self) -> str:
        return {
            ContentKind.SOURCE_DATA: "your source images",
            ContentKind.GENERATOR: "the bundle's generator",
            ContentKind.SYNTHESIZED: "images synthesized from the classifier",
        }[self]


class ContentSource(Protocol):
    """All images are N×3×H×W bytes."""

    @property
    def held_out(self) -> Tensor:
        """The images on which the guard validates."""

    @property
    def sampler(self) -> Sampler | None:
        """The generator behind the images, if there is one."""

    def get_images(self, input_size: int) -> ImageSet:
        """Return images that exist already, at the scale of a classifier with `input_size`. They may be smaller."""

    def load_images(self, count: int, progress: Progress) -> ImageSet:
        """Return all the training images or, if they are unlimited, `count` of them."""

    def sample_twins(self, count: int, target_fraction: float, progress: Progress) -> tuple[Tensor, Tensor]:
        """Return `count` images, and a target generator's twins of the first `target_fraction` of them.

        With no target generator, both results are the source images.
        """

    def sample_target(self, inputs: AdaptationInputs, count: int, progress: Progress) -> ImageSet:
        """Return `count` samples of the target generator or, with none, the real images of `inputs`."""

    def sample_replay(self, count: int, spec: ClassifierSpec, progress: Progress) -> Tensor:
        """Return about `count` images that show the classes of `spec`, at its input size."""


class ContentStage(AdaptationStage, ABC):
    kind: ClassVar[ContentKind]

    @abstractmethod
    def create_content(self, held_out_count: int, context: AdaptationContext) -> ContentSource: ...


@dataclass(frozen=True)
class ImageContent:
    """A `ContentSource` over a fixed set of images, whose first `replay_count` show the classes."""

    images: ImageSet
    held_out: Tensor
    replay_count: int
    sampler: None = None

    def get_images(self, input_size: int) -> ImageSet:
        return self.images

    def load_images(self, count: int, progress: Progress) -> ImageSet:
        return self.images

    def sample_twins(self, count: int, target_fraction: float, progress: Progress) -> tuple[Tensor, Tensor]:
        images = self.images[torch.arange(count) % len(self.images)]
        return images, images

    def sample_target(self, inputs: AdaptationInputs, count: int, progress: Progress) -> ImageSet:
        return inputs.get_target_images()

    def sample_replay(self, count: int, spec: ClassifierSpec, progress: Progress) -> Tensor:
        return to_pixels(to_signed(self.images[: self.replay_count]), spec.preprocessing.size)
