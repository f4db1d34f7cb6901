"""The interfaces that every backend implements."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sista_edge.options import Backend, Precision
from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.data.decoding import Pixels

type Logits = NDArray[np.float32]


class Runner(Protocol):
    """A classifier that is loaded on one backend."""

    backend: Backend
    device: str
    precision: Precision
    spec: ClassifierSpec

    def compute_logits(self, pixels: Pixels) -> Logits:
        """Map `pixels`, N×size×size×3 RGB bytes, to N×classes logits."""


class Binding(NamedTuple):
    """A dense tensor on a program's device. TensorRT needs `address` aligned to 256 bytes."""

    address: int
    shape: tuple[int, ...]
    dtype: str = "float32"


class Program(Protocol):
    """A compiled graph that reads and writes its caller's memory."""

    backend: Backend
    device: str
    inputs: tuple[str, ...]

    def execute_graph(self, bindings: Mapping[str, Binding], stream: int) -> None:
        """Write the outputs, in order with the other work on `stream`. Unused `bindings` are ignored."""


def get_default_batch_size(size: int) -> int:
    """Return the number of `size`×`size` images that hold 2**20 pixels, clamped to the range 1 to 128."""
    return max(1, min(128, 2**20 // size**2))
