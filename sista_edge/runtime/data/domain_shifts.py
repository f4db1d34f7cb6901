"""Synthetic domain shifts: the SiSTA paper's domains A, B and C, and four camera conditions."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sista_edge.errors import UsageError
from sista_edge.runtime.data.decoding import Pixels, encode_png

type Shift = Callable[[Pixels, np.random.Generator], Pixels]  # H×W×3 RGB bytes to the same shape

MIN_FILTER_SIZE = 128  # the paper's filter parameters are for large images
PHOTONS_AT_WHITE = 16


def apply_false_color(pixels: Pixels) -> Pixels:
    """Map H×W gray or H×W×3 RGB `pixels` through the jet color map, as a thermal or depth camera does."""
    gray = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return np.asarray(cv2.cvtColor(cv2.applyColorMap(gray, cv2.COLORMAP_JET), cv2.COLOR_BGR2RGB), np.uint8)


def _create_filter_shift(bgr_filter: Callable[[NDArray[Any]], NDArray[Any]]) -> Shift:
    """Return a shift that runs `bgr_filter` on a copy upscaled to at least `MIN_FILTER_SIZE`² pixels."""

    def apply_filter(pixels: Pixels, rng: np.random.Generator) -> Pixels:
        height, width = pixels.shape[:2]
        scale = max(1.0, MIN_FILTER_SIZE / (height * width) ** 0.5)
        upscaled = cv2.resize(pixels[..., ::-1], None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        filtered = cv2.resize(bgr_filter(upscaled), (width, height), interpolation=cv2.INTER_AREA)
        return _round_to_uint8(filtered[..., ::-1])

    return apply_filter


def _apply_color_dodge(bgr: NDArray[Any]) -> NDArray[Any]:
    gray = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY).clip(2)  # avoids 0/0, so that a black region becomes white
    dodged = cv2.divide(gray, cv2.GaussianBlur(gray, (19, 19), 0), scale=256)
    return cv2.cvtColor(dodged, cv2.COLOR_GRAY2BGR)


def _simulate_low_light(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    exposure = rng.uniform(0.15, 0.3)
    channel_gains = (0.85, 0.95, 1.1)
    darkened = 255 * exposure * (pixels / 255) ** 1.5 * channel_gains
    return _round_to_uint8(darkened + rng.normal(0, 2, pixels.shape))


def _simulate_haze(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    coarse_transmission = rng.uniform(0.2, 0.35) + rng.uniform(-0.07, 0.07, (3, 3))
    height, width = pixels.shape[:2]
    transmission = cv2.resize(coarse_transmission, (width, height), interpolation=cv2.INTER_CUBIC)[..., None]
    airlight = (205, 210, 220)
    return _round_to_uint8(transmission * pixels + (1 - transmission) * airlight)


def _simulate_sensor_noise(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    photon_counts = rng.poisson(pixels / 255 * PHOTONS_AT_WHITE)
    read_noise = rng.normal(0, 12, pixels.shape)
    return _round_to_uint8(photon_counts * (255 / PHOTONS_AT_WHITE) + read_noise)


def _round_to_uint8(values: NDArray[Any]) -> Pixels:
    return np.ascontiguousarray(values.round().clip(0, 255), np.uint8)


SHIFTS: dict[str, Shift] = {
    "A": _create_filter_shift(lambda bgr: cv2.stylization(bgr, sigma_s=40, sigma_r=0.2)),
    "B": _create_filter_shift(lambda bgr: cv2.pencilSketch(bgr, sigma_s=40, sigma_r=0.04)[1]),
    "C": _create_filter_shift(_apply_color_dodge),
    "false-colour": lambda pixels, rng: apply_false_color(pixels),
    "low-light": _simulate_low_light,
    "haze": _simulate_haze,
    "noise": _simulate_sensor_noise,
}


def parse_domain(domain: str) -> str:
    """Return the key of `SHIFTS` that equals `domain` apart from case, or raise `UsageError`."""
    for name in SHIFTS:
        if name.lower() == domain.lower():
            return name
    raise UsageError(f"`domain` must be one of {', '.join(SHIFTS)}, not '{domain}'.")


def write_shifted_image(pixels: Pixels, directory: Path, relative_path: Path, domain: str, seed: int) -> None:
    """Write `pixels` in `domain` as a PNG. Its random values depend only on `seed` and `relative_path`."""
    rng = np.random.default_rng([seed, zlib.crc32(bytes(relative_path))])
    path = directory / relative_path.with_suffix(".png")
    while path.exists():  # a.jpg and a.png have the same stem
        path = path.with_name(f"{path.name}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_png(SHIFTS[domain](pixels, rng)))
