"""The accuracy benchmark's tasks: a source model, a target domain, shots, and a test set."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.datasets import LabeledArrays, load_digits, load_faces
from benchmarks.source_bundles import ensure_face_bundle
from sista_edge.runtime.bundle.storage import BUILT_IN
from sista_edge.runtime.data.decoding import Pixels
from sista_edge.runtime.data.domain_shifts import SHIFTS
from sista_edge.runtime.system.atomic_io import replace_atomically

IMAGE_SIZE = 32
TEST_COUNT = 2000
SHOT_COUNT = 15  # images of each domain that are never scored
ATTRIBUTES = ("Smiling", "Male", "Arched_Eyebrows", "Mouth_Slightly_Open")
DIGIT_TEST_SETS = {"MNIST-M": "mnist-m-test", "SVHN": "svhn-test", "USPS": "usps-test"}
SOURCE_DOMAIN = "source"
UNRELATED_DOMAIN = "unrelated"


@dataclass(frozen=True)
class Directories:
    digits: Path
    celeba: Path
    work: Path


@dataclass(frozen=True)
class Task:
    model: str  # "digits", or a face attribute
    domain: str
    is_imbalanced: bool = False  # whether nine in ten test images are of the first class

    def __str__(self) -> str:
        return f"{self.model}, {self.domain}" + (", 90:10" if self.is_imbalanced else "")

    @property
    def is_digits(self) -> bool:
        return self.model == BUILT_IN

    def get_bundle(self, directories: Directories) -> str | Path:
        if self.is_digits:
            return BUILT_IN
        return ensure_face_bundle(directories.celeba, self.model, directories.work / "bundles")

    def load_shots(self, directories: Directories) -> Pixels:
        if self.domain == UNRELATED_DOMAIN:  # a face for the digit model, a house number for a face model
            unrelated_task = Task(ATTRIBUTES[0], SOURCE_DOMAIN) if self.is_digits else Task(BUILT_IN, "SVHN")
            return unrelated_task.load_shots(directories)
        return _load_task_images(self, directories).images[:SHOT_COUNT]

    def load_test_set(self, directories: Directories) -> LabeledArrays:
        data = _load_task_images(self, directories)[SHOT_COUNT:]
        return make_imbalanced(data) if self.is_imbalanced else data


PAPER_TASKS = [Task(attribute, domain) for attribute in ATTRIBUTES for domain in "ABC"]
CAMERA_TASKS = [Task("Male", domain) for domain in ("low-light", "haze", "noise")]
DIGIT_TASKS = [Task(BUILT_IN, domain) for domain in ("C", "false-colour", *DIGIT_TEST_SETS)]
HARM_TASKS = [
    *(Task(model, domain) for model in (BUILT_IN, "Smiling", "Male") for domain in (SOURCE_DOMAIN, UNRELATED_DOMAIN)),
    Task("Male", "A", is_imbalanced=True),
    *(Task("Eyeglasses", domain) for domain in ("A", "C")),  # rare in the source and in the generator too
]


@cache
def _load_task_images(task: Task, directories: Directories) -> LabeledArrays:
    if task.is_digits:
        data = load_digits(directories.digits, DIGIT_TEST_SETS.get(task.domain, "mnist-test"))
    else:
        data = load_faces(directories.celeba, "test", task.model)
    rng = np.random.default_rng(0)
    subset = data[rng.permutation(len(data))[: SHOT_COUNT + TEST_COUNT]]
    cache_name = f"{'digits' if task.is_digits else 'faces'}-{task.domain}"
    return apply_shift(subset, task.domain, cache_name, directories, rng)


def make_imbalanced(data: LabeledArrays) -> LabeledArrays:
    majority_indices = np.flatnonzero(data.labels == 0)
    other_indices = np.flatnonzero(data.labels != 0)
    return data[np.concatenate([majority_indices, other_indices[: len(majority_indices) // 9]])]


def apply_shift(
    data: LabeledArrays, domain: str, cache_name: str, directories: Directories, rng: np.random.Generator | None = None
) -> LabeledArrays:
    """Return `data` at `IMAGE_SIZE`, shifted if `domain` names a shift, and cached under `cache_name`."""
    path = directories.work / "images" / f"{cache_name}.npy"
    if not path.exists():
        rng = rng or np.random.default_rng(0)
        shift = SHIFTS.get(domain, lambda pixels, rng: pixels)
        images = (Image.fromarray(shift(pixels, rng)) for pixels in data.images)
        resized = [image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR) for image in images]
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, np.stack(resized))
    return LabeledArrays(np.load(path), data.labels)
