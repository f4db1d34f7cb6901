"""The public data sets of the accuracy benchmark, as arrays."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sista_edge.runtime.data.decoding import Pixels

FACE_BOX = (11, 18, 53, 54)  # in CelebA's frame, resized to 64×64
FACE_SPLITS = {"train": range(162_771), "val": range(162_771, 182_638), "test": range(182_638, 202_600)}


@dataclass(frozen=True)
class LabeledArrays:
    images: Pixels  # N×H×W×3
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: slice | NDArray[np.int64]) -> "LabeledArrays":
        return LabeledArrays(self.images[indices], self.labels[indices])


@cache
def load_digits(directory: Path, name: str) -> LabeledArrays:
    arrays = np.load(directory / f"{name}.npz")
    images = arrays["images"]
    return LabeledArrays(images if images.ndim == 4 else images[..., None].repeat(3, -1), arrays["labels"])


def load_faces(celeba: Path, split: str, attribute: str) -> LabeledArrays:
    names, images = _load_face_images(celeba, split)
    header, *rows = (line.split() for line in (celeba / "list_attr_celeba.txt").read_text().splitlines())
    column = 1 + header.index(attribute)
    has_attribute = {row[0]: row[column] == "1" for row in rows}
    return LabeledArrays(images, np.array([has_attribute[name] for name in names], np.int64))


@cache
def _load_face_images(celeba: Path, split: str) -> tuple[list[str], Pixels]:
    paths = sorted(path for path in (celeba / "dataset").glob("*.jpg") if int(path.stem) in FACE_SPLITS[split])
    return [path.name for path in paths], np.stack([Image.open(path).crop(FACE_BOX) for path in paths])
