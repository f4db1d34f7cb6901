"""Converting 16-bit images to 8 bits. Many cameras use part of the scale, and files do not record which."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sista_edge.errors import ImageError, UsageError
from sista_edge.runtime.bundle.specs import CameraRange

MAX_16_BIT_VALUE = 2**16 - 1
MAX_12_BIT_VALUE = 2**12 - 1
MIN_FULL_SCALE_SPAN = 17 * 256  # a narrower span leaves fewer than 17 levels in 8 bits
MIN_FULL_SCALE_VALUE = 2**15  # a darker image could be from a camera with fewer bits

type Pixels16 = NDArray[np.uint16]  # H×W×C


def parse_camera_range(value: str | int | None) -> CameraRange | None:
    """Parse a bit count, such as 12, or the values of black and white, such as "7000-9000"."""
    if value is None:
        return None
    text = str(value).strip()
    if text.isdecimal() and 8 <= int(text) <= 16:
        return 0, 2 ** int(text) - 1
    match = re.fullmatch(r"(\d{1,5})\s*[-–:,]\s*(\d{1,5})", text)
    if not match or not int(match[1]) < int(match[2]) <= MAX_16_BIT_VALUE:
        raise UsageError(f"`camera_range` takes 8 to 16 bits, or a range such as 7000-9000, not '{value}'.")
    return int(match[1]), int(match[2])


def infer_camera_range(images: Iterable[Pixels16]) -> CameraRange | None:
    """Return the 12-bit range if the maximum of `images` needs 11 or 12 bits, and otherwise None."""
    maxima = (_compute_trimmed_range(values)[1] for values in images if not _is_scaled_from_8_bit(values))
    return (0, MAX_12_BIT_VALUE) if 2**10 <= max(maxima, default=0) <= MAX_12_BIT_VALUE else None


def convert_to_8_bit(values: Pixels16, camera_range: CameraRange | None, name: str) -> NDArray[np.uint8]:
    """Map `camera_range`, or by default the full 16-bit scale, linearly to 0..255.

    Raise `ImageError` for the image `name` if `values` contradict `camera_range`, or are ambiguous without one.
    """
    if _is_scaled_from_8_bit(values):
        return (values >> 8).astype(np.uint8)
    minimum, maximum = _compute_trimmed_range(values)
    observed = f"{name} has values from {minimum} to {maximum}"
    if camera_range is None:
        if maximum < MIN_FULL_SCALE_VALUE or maximum - minimum < MIN_FULL_SCALE_SPAN:
            hint = "Set `camera_range`, in bits (12, 14, 16) or as values (7000-9000)."
            raise ImageError(f"{observed} of 65535, so its range is ambiguous. {hint}")
        return (values >> 8).astype(np.uint8)
    black, white = camera_range
    # Part of an image may exceed an explicit range, but no part can exceed the sensor's bit depth.
    is_bit_depth = black == 0 and white & (white + 1) == 0
    if (maximum if is_bit_depth else minimum) > white or maximum < black:
        raise ImageError(f"{observed}, and the camera's range is {black} to {white}. Set the correct `camera_range`.")
    offsets = values.clip(black, white).astype(np.uint32) - black
    return (offsets * 256 // (white - black + 1)).astype(np.uint8)


def _compute_trimmed_range(values: Pixels16) -> tuple[int, int]:
    """Return the minimum and maximum without 0.1% of the pixels at each end, which may be dead or stuck."""
    channel_count = values.shape[-1]
    pixel_count = values.size // channel_count
    trimmed_count = max(1, pixel_count // 1000) * channel_count if pixel_count >= 256 else 0
    partitioned = np.partition(values, (trimmed_count, values.size - 1 - trimmed_count), axis=None)
    return int(partitioned[trimmed_count]), int(partitioned[-1 - trimmed_count])


def _is_scaled_from_8_bit(values: Pixels16) -> bool:
    """Whether `values` are bytes times 256 or 257. Such an image is on the full scale, even if it is dark."""
    low_bytes = values & 255
    return not low_bytes.any() or bool((low_bytes == values >> 8).all())
