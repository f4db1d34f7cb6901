"""The photo benchmark's tasks on faces and digits. Their images are arrays, which are written as files once."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.datasets import LabeledArrays, load_digits, load_faces
from benchmarks.photo_tasks import SHOT_COUNT, TARGET_SET_SIZE, PhotoTask, write_table
from benchmarks.source_bundles import train_resnets
from benchmarks.tasks import ATTRIBUTES, DIGIT_TEST_SETS
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY
from sista_edge.runtime.data.datasets import Example
from sista_edge.runtime.data.decoding import Pixels, encode_png
from sista_edge.runtime.data.domain_shifts import SHIFTS
from sista_edge.runtime.data.tensors import to_tensor
from sista_edge.runtime.system.atomic_io import write_durably
from sista_edge.runtime.system.torch_config import CPU

FACE_SIZE = 64
FACE_CLASSES = ("0", "1")
FACE_TRAINING_COUNT = 4000
FACE_SOURCE_COUNT = 800
SCORED_COUNT = 990
IMAGE_COUNT = SCORED_COUNT + TARGET_SET_SIZE + SHOT_COUNT
CLEAN = "clean"


def list_face_tasks(celeba: Path, work_directory: Path, split: str = "test") -> Iterator[PhotoTask]:
    """Yield each attribute under shifts A, B and C, for a ResNet-18 that is fine-tuned once on all four."""
    bundles = [work_directory / f"resnet18-{attribute}" for attribute in ATTRIBUTES]
    training_sets = [load_faces(celeba, "train", attribute)[:FACE_TRAINING_COUNT] for attribute in ATTRIBUTES]
    if not bundles[-1].exists():
        pixels = to_tensor(np.stack([_resize_face(image) for image in training_sets[0].images]), CPU)
        train_resnets(pixels, torch.tensor(np.stack([data.labels for data in training_sets], 1)), FACE_CLASSES, bundles)
    root = work_directory / "faces"
    training_examples = _write_faces(training_sets[0][:FACE_SOURCE_COUNT], root / "train", CLEAN)
    source_table = write_table(training_examples, root / "train.csv")
    for (attribute, bundle), domain in product(zip(ATTRIBUTES, bundles, strict=True), "ABC"):
        data = load_faces(celeba, split, attribute)[:IMAGE_COUNT]
        clean, shifted = (_write_faces(data, root / f"{split}-{shift}", shift) for shift in (CLEAN, domain))
        yield _create_task("Faces", f"{attribute} {domain}", bundle, shifted, clean, source_table, domain)


def list_digit_tasks(digits: Path, work_directory: Path, first_index: int = 0) -> Iterator[PhotoTask]:
    """Yield MNIST to each other digit set, for the built-in bundle with its generator."""

    def write_examples(name: str) -> list[Example]:
        data = load_digits(digits, name)
        data = data[np.random.default_rng(0).permutation(len(data))[first_index:][:IMAGE_COUNT]]
        return _write_examples(data, work_directory / "digits" / f"{name}-{first_index}", lambda pixels: pixels)

    clean = write_examples("mnist-test")
    for domain, name in DIGIT_TEST_SETS.items():
        yield _create_task("Digits", domain, BUILT_IN_DIRECTORY, write_examples(name), clean, None, None)


def _create_task(
    data_set: str,
    domain: str,
    model: Path,
    target: Sequence[Example],
    source: Sequence[Example],
    source_data: Path | None,
    shift: str | None,
) -> PhotoTask:
    return PhotoTask(
        data_set,
        domain,
        model,
        shots=tuple(example.path for example in target[-SHOT_COUNT:]),
        target=tuple(target[:SCORED_COUNT]),
        source=tuple(source[:SCORED_COUNT]),
        source_data=source_data,
        shift=shift,
        target_set=tuple(target[SCORED_COUNT:-SHOT_COUNT]),
        source_shots=tuple(example.path for example in source[-SHOT_COUNT:]),
    )


def _resize_face(pixels: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize((FACE_SIZE, FACE_SIZE), Image.Resampling.BILINEAR))


def _write_faces(data: LabeledArrays, directory: Path, shift: str) -> list[Example]:
    def convert_face(pixels: Pixels) -> Pixels:
        resized = _resize_face(pixels)
        return resized if shift == CLEAN else SHIFTS[shift](resized, np.random.default_rng(0))

    return _write_examples(data, directory, convert_face)


def _write_examples(data: LabeledArrays, directory: Path, convert: Callable[[Pixels], Pixels]) -> list[Example]:
    directory.mkdir(parents=True, exist_ok=True)
    examples = [Example(directory / f"{index:04d}.png", str(label)) for index, label in enumerate(data.labels)]
    for example, pixels in zip(examples, data.images, strict=True):
        if not example.path.exists():
            write_durably(example.path, encode_png(convert(pixels)))
    return examples
