"""Style models: functions, fitted to the shots, that give a source image the target domain's appearance."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sista_edge.runtime.adapt.content import ContentSource
from sista_edge.runtime.adapt.stage import AdaptationContext, AdaptationStage


class StyleModel(Protocol):
    @property
    def log_zoom(self) -> float:
        """Negative if objects are larger in the shots than in the source images."""

    @property
    def is_identity(self) -> bool:
        """Whether the fit found no difference between the shots and the source images."""

    @property
    def operator_names(self) -> tuple[str, ...]:
        """The named effects that describe the style to the user, if it has any."""

    def apply_style(self, images: Tensor, variation: float = 0.0) -> Tensor:
        """Restyle N×3×H×W `images` from -1 to 1. `variation` perturbs the fitted style for each image."""

    def apply_to_pixels(self, pixels: Tensor) -> Tensor:
        """Restyle any number of N×3×H×W byte images, without variation."""


@dataclass(frozen=True)
class DomainModel:
    """What the stages before the learners produce. With a generator, no classifier weight affects it."""

    content: ContentSource
    style: StyleModel | None = None


class StyleStage(AdaptationStage, ABC):
    @abstractmethod
    def fit_style(self, domain: DomainModel, context: AdaptationContext) -> DomainModel:
        """Return `domain`, updated with what the shots of `context` show."""
