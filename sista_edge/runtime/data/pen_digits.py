"""Procedurally drawn digits: labeled images that are independent of any dataset or generator."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from sista_edge.runtime.data.decoding import Pixels, encode_png
from sista_edge.runtime.data.domain_shifts import apply_false_color

IMAGE_SIZE = 32
SUPERSAMPLING_FACTOR = 4

# Each digit is one or more strokes. A stroke's points are "xy" on a 9×9 grid, with y downwards.
STROKES = (
    ("40 21 14 27 48 67 74 61 40",),
    ("50 44 38",),
    ("12 30 50 62 45 18", "18 47 78"),
    ("21 40 61 53 34", "34 64 76 58 27"),
    ("30 22 15 45 75", "61 55 58"),
    ("70 50 30", "30 22 24", "24 53 76 58 17"),
    ("60 32 15 28 57 65 44 26",),
    ("10 40 70", "70 54 38"),
    ("61 40 21 33 55 67 48 27 35 53 61",),
    ("61 40 21 23 44 62 61", "61 64 58"),
)


def draw_digit(digit: int, rng: np.random.Generator) -> Pixels:
    """Return `digit` in 32×32 grayscale, white on black, with random scale, slant, thickness and jitter."""
    canvas_size = IMAGE_SIZE * SUPERSAMPLING_FACTOR
    width, height, slant = rng.uniform((0.5, 0.54, -0.12), (0.68, 0.64, 0.22))
    transform = canvas_size / 8 * np.array([[width, 0], [-slant * height, height]])
    center = canvas_size * (0.5 + rng.normal(0, 0.015, 2))
    jitter = rng.normal(0, 0.28, (9, 9, 2))  # per grid point, so that connected strokes stay connected
    thickness = int(rng.integers(7, 13))
    canvas = np.zeros((canvas_size, canvas_size), np.uint8)
    for stroke in STROKES[digit]:
        grid = np.array([[int(x), int(y)] for x, y in map(tuple, stroke.split())])
        points = _smooth_polyline(grid + jitter[grid[:, 0], grid[:, 1]] - 4) @ transform + center
        cv2.polylines(canvas, [points.round().astype(np.int32)], False, (255,), thickness, cv2.LINE_AA)
    return np.asarray(cv2.resize(canvas, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA), np.uint8)


def write_false_color_digits(shot_path: Path, dataset_directory: Path, images_per_class: int, seed: int) -> None:
    """Write one random digit to `shot_path`, and one subdirectory per class to `dataset_directory`."""
    rng = np.random.default_rng(seed)

    def write_digit(path: Path, digit: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_png(apply_false_color(draw_digit(digit, rng))))

    write_digit(shot_path, int(rng.integers(len(STROKES))))
    for digit in range(len(STROKES)):
        for index in range(images_per_class):
            write_digit(dataset_directory / str(digit) / f"{index:02d}.png", digit)


def _smooth_polyline(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Apply three iterations of Chaikin's corner cutting to N×2 `points`, preserving the endpoints."""
    for _ in range(3):
        cuts = np.stack([0.75 * points[:-1] + 0.25 * points[1:], 0.25 * points[:-1] + 0.75 * points[1:]], axis=1)
        points = np.concatenate([points[:1], cuts.reshape(-1, 2), points[-1:]])
    return points
