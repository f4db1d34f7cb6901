"""Reading the shots, the target set and the source data of an adaptation."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path

import numpy as np
import torch

from sista_edge.errors import ImageError, SistaError, UsageError
from sista_edge.options import PathLike
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.content.directory import sample_image_paths
from sista_edge.runtime.adapt.empty_frames import find_informative_frames
from sista_edge.runtime.adapt.methods import Method
from sista_edge.runtime.adapt.stage import AdaptationInputs
from sista_edge.runtime.bundle.specs import CameraRange, Preprocessing
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.data.bit_depth import Pixels16, infer_camera_range
from sista_edge.runtime.data.datasets import Example, check_classes, has_class_labels, read_examples
from sista_edge.runtime.data.decoding import Frame, ImageSource, Pixels, read_16_bit_values, read_image
from sista_edge.runtime.data.directories import SkipCounts, describe_skipped_files, find_images, list_images
from sista_edge.runtime.data.image_store import ImageStore, ImageSubset, LabeledSet
from sista_edge.runtime.data.input_sources import Sources, iterate_sources
from sista_edge.runtime.data.stream_urls import StreamUrl
from sista_edge.runtime.data.tensors import to_signed, to_tensor
from sista_edge.runtime.system.hashing import compute_sha256

MAX_SHOTS = 64
MAX_TARGET = 1_000_000
TARGET_SHOT_COUNT = 4  # of a target set's images serve as shots
LABELED_SOURCE_IMAGE_COUNT = 12_000  # about as many as DAPL samples
UNLABELED_SOURCE_IMAGE_COUNT = 800
VALIDATION_IMAGE_COUNT = 1000
MIN_SOURCE_IMAGE_COUNT = 8
CAMERA_RANGE_IMAGE_COUNT = 200
BLANK_DEVIATION = 1.0  # in gray levels
UNLABELED_SOURCE_NOTE = "`source_data` has no class subdirectories, so the classifier labeled its images."


@dataclass(frozen=True)
class InputPaths:
    shots: Sequence[ImageSource] = ()
    target: Path | None = None
    source_data: Path | None = None
    validation: Path | None = None

    @classmethod
    def parse(
        cls, shot: Sources, target: PathLike | None, source_data: PathLike | None, validation: PathLike | None = None
    ) -> "InputPaths":
        """Convert the arguments of `adapt`. Raise `UsageError` if a shot is a URL."""
        sources = list(iterate_sources(shot))
        for source in sources:
            if isinstance(source, str) and (url := StreamUrl.parse(source)):  # its name has no password
                raise UsageError(f"`shot` takes an image file, and {url.name} is a URL. Save a frame of it first.")
        shots = [Path(source) if isinstance(source, str) else source for source in sources]
        return cls(shots, *(None if path is None else Path(path) for path in (target, source_data, validation)))


@dataclass
class InputStatistics:
    image_count: int = 0  # of the target domain
    checksums: dict[str, str] = field(default_factory=dict)
    unreadable_count: int = 0
    first_error: str | None = None
    notes: list[str] = field(default_factory=list)


def apply_camera_range(bundle: Bundle, paths: InputPaths, camera_range: CameraRange | None) -> tuple[Bundle, list[str]]:
    """Return `bundle` with `camera_range`, its own, or one inferred from `paths`, and notes for the user."""
    if camera_range or bundle.classifier.preprocessing.camera_range:
        return bundle.with_camera_range(camera_range), []
    inferred_range = infer_camera_range(_read_16_bit_images(paths))
    note = "The images hold 12-bit values, and the bundle records that. `camera_range` overrides it."
    return bundle.with_camera_range(inferred_range), [note] if inferred_range else []


def _read_16_bit_images(paths: InputPaths) -> Iterator[Pixels16]:
    sources = find_images([paths.target]) if paths.target else _list_shots(paths.shots)
    for source in islice(sources, CAMERA_RANGE_IMAGE_COUNT):
        with suppress(ImageError):  # `open_inputs` reports it
            if (values := read_16_bit_values(source)) is not None:
                yield values
            elif paths.target:  # a set of 8-bit images, which need not all be decoded
                return


@contextmanager
def open_inputs(
    paths: InputPaths, bundle: Bundle, method: Method, directory: Path, device: torch.device, progress: Progress
) -> Iterator[tuple[AdaptationInputs, InputStatistics]]:
    """Decode `paths` as the classifier of `bundle` does. Sets go to temporary files in `directory`.

    An unreadable file of a set is counted and skipped. An unreadable or blank shot raises `ImageError`.
    """
    spec = bundle.classifier
    shot_preprocessing = spec.preprocessing.with_size(bundle.gan.size) if method.uses_generator else spec.preprocessing
    statistics = InputStatistics()
    stack = ExitStack()

    def store_images(image_paths: Sequence[Path], stage: Stage, checksum_key: str) -> ImageStore:
        open_store = partial(ImageStore.from_paths, skips_unreadable=True)
        store = stack.enter_context(open_store(image_paths, spec.preprocessing, directory, device, progress, stage))
        statistics.checksums[checksum_key] = store.digest.hexdigest()
        statistics.unreadable_count += len(image_paths) - len(store)
        if store.first_error and not statistics.first_error:
            statistics.first_error = str(store.first_error)
        return store

    with stack:
        examples = []
        if paths.source_data and method.uses_source_labels and has_class_labels(paths.source_data, spec.classes):
            examples = _sample_examples(paths.source_data, spec.classes, LABELED_SOURCE_IMAGE_COUNT)

        validation = None
        if paths.validation:
            labeled = _sample_examples(paths.validation, spec.classes, VALIDATION_IMAGE_COUNT)
            store = store_images(
                [example.path for example in labeled], Stage.READ_VALIDATION_IMAGES, "validation_sha256"
            )
            validation = LabeledSet(store, _get_labels(store, labeled, spec.classes))

        skipped: SkipCounts = Counter()
        target = None
        if paths.target is None:
            shots = [_read_shot(source, shot_preprocessing) for source in _list_shots(paths.shots, skipped)]
            statistics.image_count = len(shots)
            if shots:
                statistics.checksums["shot_sha256"] = compute_sha256(np.stack(shots).data)
        else:
            target_paths = _list_target_paths(paths.target, skipped)
            store = store_images(target_paths, Stage.READ_TARGET_IMAGES, "target_sha256")
            target = _remove_empty_frames(store, statistics)
            informative_paths = (target_paths[store.path_indices[index]] for index in target.indices)
            shots = _select_shots(paths.target, informative_paths, shot_preprocessing)
            del target_paths, informative_paths  # a path takes more memory than a small image's features
        statistics.notes += describe_skipped_files(skipped)

        source_images = None
        labeled_source = None
        if paths.source_data:
            source_paths = [example.path for example in examples]
            source_paths = source_paths or sample_image_paths(paths.source_data, UNLABELED_SOURCE_IMAGE_COUNT)
            source_images = store_images(source_paths, Stage.READ_SOURCE_IMAGES, "source_sha256")
            if examples:
                labeled_source = _attach_labels(source_images, examples, spec.classes)
            elif method.uses_source_labels:
                statistics.notes.append(UNLABELED_SOURCE_NOTE)
        is_content = labeled_source is None or not method.uses_generator
        if source_images is not None and is_content and len(source_images) < MIN_SOURCE_IMAGE_COUNT:
            raise SistaError(
                f"`source_data` needs {MIN_SOURCE_IMAGE_COUNT} readable images or more, and "
                f"{paths.source_data} has {len(source_images)}. Add some, or leave out `source_data`."
            )
        shot_tensor = to_signed(to_tensor(np.stack(shots), device)) if shots else None
        yield AdaptationInputs(shot_tensor, target, source_images, labeled_source, validation), statistics


def _list_shots(shots: Sequence[ImageSource], skipped: SkipCounts | None = None) -> list[ImageSource]:
    hint = "Choose a few, or pass the directory as `target`."
    paths = list_images([shot for shot in shots if isinstance(shot, Path)], MAX_SHOTS, hint, skipped)
    frames = [shot for shot in shots if isinstance(shot, Frame)]
    if len(paths) + len(frames) > MAX_SHOTS:
        raise SistaError(f"There are over {MAX_SHOTS} shots. Choose a few.")
    return [*paths, *frames]


def _is_blank(pixels: Pixels) -> bool:
    return bool(pixels.std((0, 1)).max() < BLANK_DEVIATION)


def _read_shot(source: ImageSource, preprocessing: Preprocessing) -> Pixels:
    pixels = read_image(source, preprocessing)
    if _is_blank(pixels):
        raise ImageError(f"{source} is blank. Use an image that shows one of the classes in the new domain.")
    return pixels


def _list_target_paths(directory: Path, skipped: SkipCounts) -> list[Path]:
    if not directory.is_dir():
        raise SistaError(f"{directory} is not a directory. Pass a directory of images as `target`, or use `shot`.")
    paths = list_images([directory], MAX_TARGET, "Choose a subset.", skipped)
    # Directories are often sorted by class or by time, and every window of the set must be representative.
    random.Random(0).shuffle(paths)
    return paths


def _remove_empty_frames(store: ImageStore, statistics: InputStatistics) -> ImageSubset:
    statistics.image_count = len(store)
    indices = find_informative_frames(store)
    if not len(indices):
        indices = torch.arange(len(store))
    if empty_count := len(store) - len(indices):
        statistics.notes.append(f"Left out {empty_count} images that are blank or repeat a static background.")
    return ImageSubset(store, indices)


def _select_shots(directory: Path, paths: Iterable[Path], preprocessing: Preprocessing) -> list[Pixels]:
    images = (read_image(path, preprocessing) for path in paths)
    shots = list(islice(filterfalse(_is_blank, images), TARGET_SHOT_COUNT))
    if not shots:
        raise SistaError(f"Every image in {directory} is blank. Check the camera.")
    return shots


def _sample_examples(data: Path, class_names: Sequence[str], size: int) -> list[Example]:
    """Return a stratified random sample of a large set, or all of a small one."""
    examples = list(read_examples(data, class_names))
    counts = Counter(example.label for example in examples)
    check_classes(data, counts.keys(), class_names)
    random.Random(0).shuffle(examples)
    quotas = {name: max(8, count * size // len(examples)) for name, count in counts.items()}
    sample = []
    for example in examples:
        if quotas[example.label]:
            quotas[example.label] -= 1
            sample.append(example)
    return sample


def _get_labels(store: ImageStore, examples: Sequence[Example], class_names: Sequence[str]) -> torch.Tensor:
    class_indices = {name: index for index, name in enumerate(class_names)}
    return torch.tensor([class_indices[examples[index].label] for index in store.path_indices], device=store.device)


def _attach_labels(store: ImageStore, examples: Sequence[Example], class_names: Sequence[str]) -> LabeledSet:
    names = [examples[index].label for index in store.path_indices]
    if missing_names := set(class_names) - set(names):
        raise SistaError(
            f"`source_data` has no readable image of the class '{min(missing_names)}', so the classifier "
            "would forget it. Add some, or leave out `source_data`."
        )
    labels = _get_labels(store, examples, class_names)
    return LabeledSet(store, labels, torch.ones_like(labels, dtype=torch.float32))
