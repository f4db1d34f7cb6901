"""The source-domain networks that adaptation takes as input."""

from collections.abc import Callable
from dataclasses import dataclass

from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.encoder import Encoder
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.psp import PspEncoder


@dataclass(frozen=True)
class SourceNetworks:
    """Networks that only one stage uses are loaded on demand and then released. e4e alone takes 1.1 GB."""

    classifier: Classifier
    generator: Generator | None
    load_discriminator: Callable[[], Discriminator]
    load_encoder: Callable[[], Encoder | PspEncoder | None]
