"""The tasks of the photo benchmark: a classifier, shots, a target set, and labeled images to score."""

import csv
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks import corrupt_photos
from benchmarks.source_bundles import train_resnets
from sista_edge import api
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.data.datasets import Example, read_examples
from sista_edge.runtime.data.decoding import encode_png, read_image
from sista_edge.runtime.data.tensors import to_tensor
from sista_edge.runtime.system.atomic_io import write_durably
from sista_edge.runtime.system.torch_config import CPU

SHOT_COUNT = 10  # the last images of each target domain, which are never scored
TARGET_SET_SIZE = 1000
PACS_SIZE = 224
PACS_DOMAINS = ("art_painting", "cartoon", "sketch")
PACS_TEST_COUNT = 270  # photos that the classifier is not trained on
PACS_MAX_TARGET_COUNT = 1000  # the settings were chosen on later images
CAMERA_SHIFT_GROUPS = {
    "Camera development": corrupt_photos.DEVELOPMENT_CAMERA_SHIFTS,
    "Camera held out": corrupt_photos.HELD_OUT_CAMERA_SHIFTS,
}
IMAGENET_SOURCE_COUNT = 410  # the first images, which are the source data. The settings were chosen on them
MAIN_MODEL = "resnet50.a1_in1k"
SHIFT_GROUPS = {
    "ImageNet-C development": corrupt_photos.DEVELOPMENT_CORRUPTIONS,
    "ImageNet-C held out": corrupt_photos.HELD_OUT_CORRUPTIONS,
    "ImageNet-C severity 3": corrupt_photos.MILD_CORRUPTIONS,
    **CAMERA_SHIFT_GROUPS,
}
OTHER_MODELS = ("mobilenetv3_large_100.ra_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k")
OTHER_MODEL_SHIFTS = {"ImageNet-C subset": ("shot_noise", "glass_blur", "frost", "contrast")}


@dataclass(frozen=True)
class PhotoTask:
    data_set: str
    domain: str
    model: Path
    shots: tuple[Path, ...]
    target: tuple[Example, ...]
    source: tuple[Example, ...]  # source-domain images that no adaptation uses
    source_data: Path | None
    shift: str | None = None  # the name of the function that made the target domain
    target_set: tuple[Example, ...] = ()  # to adapt on. None is scored, and their labels only make a set imbalanced
    source_shots: tuple[Path, ...] = ()

    @property
    def group(self) -> str:
        return f"{self.data_set}, {self.model.name}, {'source images' if self.source_data else 'no source data'}"

    @property
    def name(self) -> str:
        return f"{self.group}, {self.domain}"

    @property
    def has_batch_norm(self) -> bool:
        return not self.model.name.startswith("vit")


def list_pacs_tasks(pacs: Path, image_count: int, work_directory: Path) -> Iterator[PhotoTask]:
    """Yield photo to each other domain, for a ResNet-18 that is fine-tuned once and stored in `work_directory`."""
    photos = _shuffle_examples(pacs / "photo")
    bundle = work_directory / "pacs-resnet18"
    if not bundle.exists():
        _train_resnet(photos[PACS_TEST_COUNT:], PACS_SIZE, bundle)
    training_table = write_table(photos[PACS_TEST_COUNT:], work_directory / "pacs-photos.csv")
    for source_data, domain in product((None, training_table), PACS_DOMAINS):
        examples = _shuffle_examples(pacs / domain)
        shots = tuple(example.path for example in examples[-SHOT_COUNT:])
        target = tuple(examples[: min(image_count, PACS_MAX_TARGET_COUNT)])
        target_set = tuple(examples[len(target) : -SHOT_COUNT][:TARGET_SET_SIZE])
        source = tuple(photos[:PACS_TEST_COUNT])
        source_shots = tuple(example.path for example in photos[-SHOT_COUNT:])
        yield PhotoTask("PACS", domain, bundle, shots, target, source, source_data, None, target_set, source_shots)


def list_pacs_camera_tasks(pacs: Path, image_count: int, work_directory: Path) -> Iterator[PhotoTask]:
    """Yield the same classifier's test photos under each camera shift. It needs `albumentations`."""
    templates = {task.source_data: task for task in list_pacs_tasks(pacs, image_count, work_directory)}
    for template, (data_set, shifts) in product(templates.values(), CAMERA_SHIFT_GROUPS.items()):
        for shift in shifts:
            examples = _write_shifted_photos(template.source, shift, work_directory / "pacs-shifts" / shift)
            shots = _select_shots(examples, shift)
            target = examples[:-SHOT_COUNT][:image_count]
            fields = {"shots": shots, "target": target, "source": template.source[: len(target)], "target_set": ()}
            yield replace(template, data_set=data_set, domain=shift, shift=shift, **fields)


def _write_shifted_photos(photos: Sequence[Example], shift: str, directory: Path) -> tuple[Example, ...]:
    directory.mkdir(parents=True, exist_ok=True)
    examples = tuple(Example(directory / f"{index:04d}.png", photo.label) for index, photo in enumerate(photos))
    for index, (photo, example) in enumerate(zip(photos, examples, strict=True)):
        if not example.path.exists():
            pixels = read_image(photo.path, Preprocessing(PACS_SIZE))
            write_durably(example.path, encode_png(corrupt_photos.apply_shift(shift, index, pixels)))
    return examples


def list_imagenet_tasks(root: Path, image_count: int, work_directory: Path) -> Iterator[PhotoTask]:
    """Yield a task for each shift in `root`, which is the output of `benchmarks.corrupt_photos`."""
    for model, groups in {MAIN_MODEL: SHIFT_GROUPS, **dict.fromkeys(OTHER_MODELS, OTHER_MODEL_SHIFTS)}.items():
        bundle = work_directory / model
        if not bundle.exists():
            # The images are cropped already, and resizing them again would change the shift.
            api.import_(classifier=model, out=bundle, crop=1.0, export=False)
        classes = api.inspect(model=bundle).classifier.classes
        clean = _list_imagenet_examples(root / corrupt_photos.CLEAN, classes)
        scored = slice(IMAGENET_SOURCE_COUNT, min(IMAGENET_SOURCE_COUNT + image_count, len(clean) - SHOT_COUNT))
        training_table = write_table(clean[:IMAGENET_SOURCE_COUNT], work_directory / "imagenet-photos.csv")
        for source_data, (data_set, shifts) in product((None, training_table), groups.items()):
            for shift in filter(lambda name: (root / name).exists(), shifts):
                examples = tuple(Example(root / shift / example.path.name, example.label) for example in clean)
                shots = _select_shots(examples, shift)
                task = PhotoTask(data_set, shift, bundle, shots, examples[scored], clean[scored], source_data, shift)
                yield replace(task, source_shots=tuple(example.path for example in clean[-SHOT_COUNT:]))


def _select_shots(examples: Sequence[Example], shift: str) -> tuple[Path, ...]:
    """Each shift starts from another photo, so that a mean over shifts does not depend on one photo's subject."""
    paths = tuple(example.path for example in examples[-SHOT_COUNT:])
    offset = corrupt_photos.SHIFT_NAMES.index(shift) % SHOT_COUNT
    return paths[offset:] + paths[:offset]


def _list_imagenet_examples(directory: Path, classes: Sequence[str]) -> tuple[Example, ...]:
    return tuple(Example(path, classes[int(path.stem.partition("-")[2])]) for path in sorted(directory.iterdir()))


def _shuffle_examples(directory: Path) -> list[Example]:
    examples = list(read_examples(directory))
    random.Random(0).shuffle(examples)
    return examples


def write_table(examples: Sequence[Example], path: Path) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((item.path.resolve(), item.label) for item in examples)])
    return path


def _train_resnet(examples: Sequence[Example], size: int, bundle: Path) -> None:
    classes = sorted({example.label for example in examples})
    pixels = to_tensor(np.stack([read_image(example.path, Preprocessing(size)) for example in examples]), CPU)
    labels = torch.tensor([[classes.index(example.label)] for example in examples])
    train_resnets(pixels, labels, classes, [bundle])
