"""The images that int8 ranges are calibrated on, and the record of their source in a graph's metadata."""

import json
import random
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from itertools import filterfalse, islice
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor

from sista_edge.errors import SistaError
from sista_edge.export.verification.images import VerificationImages
from sista_edge.progress import Progress
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.data.augmentation import apply_random_style
from sista_edge.runtime.data.decoding import Pixels, read_image
from sista_edge.runtime.data.directories import list_images
from sista_edge.runtime.data.tensors import to_pixels, to_signed, to_tensor
from sista_edge.runtime.models.sampler import Sampler, generate_random_images

CALIBRATION_KEY = "sista_edge.calibration"
CALIBRATION_IMAGE_COUNT = 64
HELD_OUT_IMAGE_COUNT = 160
MIN_IMAGE_COUNT = 16
MAX_FILE_COUNT = 1_000_000
GRID_SIZE = 8  # averaging over the cells of this grid removes sensor noise
MIN_CONTRAST = 8  # in gray levels, between the brightest and the darkest cell


class CalibrationSource(StrEnum):
    GENERATOR = "generator"
    DIRECTORY = "directory"
    UNKNOWN = "unknown"  # earlier releases wrote no record


@dataclass(frozen=True)
class CalibrationRecord:
    """Holds no image and no path."""

    source: str = CalibrationSource.UNKNOWN
    # By check subject, the errors on synthetic images of a graph that passed on held-out images.
    baseline_errors: dict[str, float] = field(default_factory=dict)


def read_calibration_record(graph: bytes) -> CalibrationRecord:
    try:
        metadata = {entry.key: entry.value for entry in onnx.load_from_string(graph).metadata_props}
        return CalibrationRecord(**json.loads(metadata[CALIBRATION_KEY]))
    except Exception:  # includes protobuf's DecodeError, which is reported when the graph is loaded
        return CalibrationRecord()


def add_calibration_record(graph: bytes, record: CalibrationRecord) -> bytes:
    model = onnx.load_from_string(graph)
    model.metadata_props.add(key=CALIBRATION_KEY, value=json.dumps(asdict(record)))
    return model.SerializeToString()


def generate_calibration_images(sampler: Sampler, bundle: Bundle, progress: Progress) -> Tensor:
    pixels = generate_random_images(sampler, CALIBRATION_IMAGE_COUNT, bundle.classifier.preprocessing.size, progress)
    if bundle.is_adapted:  # the target domain can be wider than the generator's distribution
        pixels[::2] = to_pixels(apply_random_style(to_signed(pixels[::2])))
    return pixels


def read_calibration_images(
    directory: Path, preprocessing: Preprocessing, device: torch.device
) -> tuple[Tensor, VerificationImages]:
    """Return disjoint random samples of the non-blank images in `directory`, to calibrate and verify on."""
    files = list_images([directory], MAX_FILE_COUNT, "Choose a subset of them.")
    if len(files) < MIN_IMAGE_COUNT:
        raise SistaError(f"`calibration` needs {MIN_IMAGE_COUNT} images or more, and {directory} has {len(files)}.")
    shuffled_files = random.Random(0).sample(files, len(files))
    all_images = (read_image(file, preprocessing) for file in shuffled_files)
    images = list(islice(filterfalse(_is_blank, all_images), CALIBRATION_IMAGE_COUNT + HELD_OUT_IMAGE_COUNT))
    if len(images) < MIN_IMAGE_COUNT:
        raise SistaError(
            f"`calibration` needs {MIN_IMAGE_COUNT} images that are not blank, and {len(files) - len(images)} of the "
            f"{len(files)} in {directory} are blank. Use images that show the classes."
        )
    pixels = to_tensor(np.stack(images), device)
    held_out_count = max(len(pixels) - CALIBRATION_IMAGE_COUNT, len(pixels) // 3)
    return pixels[held_out_count:], VerificationImages(pixels[:held_out_count])


def _is_blank(pixels: Pixels) -> bool:
    """A blank image narrows every range, and verification on other blank images would not detect that."""
    cell_means = np.asarray(Image.fromarray(pixels).resize((GRID_SIZE, GRID_SIZE), Image.Resampling.BOX))
    return bool(np.ptp(cell_means, axis=(0, 1)).max() < MIN_CONTRAST)
