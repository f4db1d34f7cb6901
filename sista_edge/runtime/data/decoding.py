"""Decoding files, PIL images and arrays to 8-bit RGB, and encoding PNG."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageStat, PngImagePlugin, UnidentifiedImageError

from sista_edge.errors import ImageError, ImageMemoryError, get_first_line, is_out_of_memory
from sista_edge.runtime.bundle.specs import CameraRange, Preprocessing
from sista_edge.runtime.data.bit_depth import MAX_16_BIT_VALUE, Pixels16, convert_to_8_bit
from sista_edge.runtime.data.file_formats import PILLOW_FORMATS, describe_unidentified_file
from sista_edge.runtime.system import host_memory

type Pixels = NDArray[np.uint8]  # RGB bytes, H×W×3 or N×H×W×3
type ImageSource = Path | Frame

MAX_PIXELS = 160_000_000
MEMORY_CHECK_PIXELS = 16_000_000  # a larger image is decoded only if the memory for it is free
DECODING_BYTES_PER_PIXEL = 10  # 4 for Pillow's image, 4 for one converted copy, and 2 single-channel planes
MAX_ASPECT_RATIO = 16  # a more elongated image is center-cropped before it is resized
MIN_VISIBLE_ALPHA = 8
MIN_LIGHT_VALUE = 201
EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, eq=False)
class Frame:
    """A named image in memory, or the error that prevented reading it."""

    name: str
    content: Image.Image | NDArray[Any] | ImageError

    def __str__(self) -> str:
        return self.name


def read_image(source: ImageSource, preprocessing: Preprocessing) -> Pixels:
    """Return `decode_image` of `source`, resized and center-cropped to `preprocessing.size`."""
    image = decode_image(source, preprocessing.camera_range)
    with _translate_errors(source):
        return np.asarray(_resize_and_crop(image, preprocessing))


def decode_image(source: ImageSource, camera_range: CameraRange | None = None) -> Image.Image:
    """Return `source` in EXIF-oriented 8-bit RGB, or raise `ImageError`. `camera_range` scales a 16-bit image."""
    image = _load_source(source)
    with _translate_errors(source):
        if isinstance(image, np.ndarray):
            colors = convert_to_8_bit(image[..., :3], camera_range, str(source))
            alpha = (image[..., 3:] >> 8).astype(np.uint8)
            image = _convert_to_pil(np.dstack([colors, alpha]))
        if image.has_transparency_data:
            return _remove_alpha(image, str(source))
        return image if image.mode == "RGB" else image.convert("RGB")


def copy_frame(frame: Frame) -> Frame:
    """Return an oriented copy that later changes to the content of `frame` do not affect."""
    try:
        content = _load_source(frame).copy()
    except ImageError as error:
        return Frame(frame.name, error)
    if isinstance(content, Image.Image):  # drop the EXIF and XMP orientation, which has been applied
        content.info = {key: value for key, value in content.info.items() if key == "transparency"}
    return Frame(frame.name, content)


def read_16_bit_values(source: ImageSource) -> Pixels16 | None:
    """Return the unscaled color channels of `source`, or None if it is not a 16-bit image."""
    image = _load_source(source)
    return image[..., :3] if isinstance(image, np.ndarray) else None


def encode_png(pixels: Pixels, software: str | None = None) -> bytes:
    """Return a PNG file, with a Software text chunk if `software` is given."""
    metadata = PngImagePlugin.PngInfo()
    if software is not None:
        metadata.add_text("Software", software)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", pnginfo=metadata)
    return buffer.getvalue()


def _load_source(source: ImageSource) -> Image.Image | Pixels16:
    """Return the oriented image. A 16-bit image is an array, because Pillow has no 16-bit color mode."""
    with _translate_errors(source):
        if isinstance(source, Path):
            with Image.open(source, formats=PILLOW_FORMATS) as image:
                return _load_pil_image(image, str(source))
        if isinstance(source.content, ImageError):
            raise source.content
        if isinstance(source.content, Image.Image):
            return _load_pil_image(source.content, source.name)
        return _load_array(source.content, source.name)


def _load_pil_image(image: Image.Image, name: str) -> Image.Image | Pixels16:
    _check_pixel_count(image.width * image.height)
    if image.mode == "F":
        raise ImageError(f"{name} holds floating-point values of unknown range. Save it with 8 bits.")
    # Each tile names its decoder and that decoder's arguments. `load` clears the tiles.
    decoders = str([(tile[0], tile[3]) for tile in getattr(image, "tile", ())])
    if image.mode in ("RGB", "RGBA") and re.search(r";16[BLN]|65535", decoders):
        return _decode_16_bit_color(image)
    image.load()
    image = _apply_orientation(image, image.getexif())
    if not image.mode.startswith("I"):
        return image
    values = np.atleast_3d(np.asarray(image))
    if values.min() < 0 or values.max() > MAX_16_BIT_VALUE:
        raise ImageError(f"{name} holds signed or 32-bit values of unknown range. Save it with 8 or 16 bits.")
    if "'ppm" in decoders:  # the header states the maximum value, and Pillow has scaled it to 65535
        return _convert_to_pil((values >> 8).astype(np.uint8))
    if (transparent_value := image.info.get("transparency")) is not None:
        alpha = np.where(values == transparent_value, 0, MAX_16_BIT_VALUE)
        values = np.dstack([values, values, values, alpha])
    return values.astype(np.uint16)


def _decode_16_bit_color(unloaded_image: Any) -> Pixels16:
    """Decode with OpenCV, because Pillow drops the low bytes. `unloaded_image` can be read again."""
    import cv2  # imported on first use, to shorten start-up

    unloaded_image.fp.seek(0)
    content = unloaded_image.fp.read()
    with Image.open(io.BytesIO(content), formats=PILLOW_FORMATS) as image:
        # This raises for a damaged file. It also clears a TIFF's orientation, which OpenCV applies too.
        image.load()
        values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None or values.ndim != 3 or values.dtype != np.uint16:
            raise ValueError("its 16-bit color does not decode")
        rgba_channels = (2, 1, 0, 3)[: values.shape[2]]
        planes = (Image.fromarray(values[..., channel]) for channel in rgba_channels)
        return np.dstack([np.asarray(_apply_orientation(plane, image.getexif())) for plane in planes])


def _load_array(values: NDArray[Any], name: str) -> Image.Image | Pixels16:
    planes = np.atleast_3d(values)
    has_valid_shape = values.ndim in (2, 3) and values.size and planes.shape[2] in (1, 3, 4)
    if not has_valid_shape or values.dtype not in (np.uint8, np.uint16):
        hint = "Pass uint8 or uint16, as H×W for gray, H×W×3 for RGB or H×W×4 for RGBA."
        raise ImageError(f"{name} is {values.dtype} of shape {values.shape}. {hint}")
    _check_pixel_count(planes.shape[0] * planes.shape[1])
    return planes if values.dtype == np.uint16 else _convert_to_pil(planes)


def _convert_to_pil(values: NDArray[Any]) -> Image.Image:
    """Convert H×W×C bytes to mode L, RGB or RGBA."""
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _apply_orientation(image: Image.Image, exif: Image.Exif) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on one of the wrong type."""
    transposition = EXIF_TRANSPOSITIONS.get(exif.get(ExifTags.Base.Orientation, 1))
    return image if transposition is None else image.transpose(transposition)


def _check_pixel_count(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not pixel_count:
        raise ValueError("it has no pixels")
    # Under a cgroup's limit no allocation fails: the kernel kills the process.
    required_bytes = pixel_count * DECODING_BYTES_PER_PIXEL
    if pixel_count > MEMORY_CHECK_PIXELS and required_bytes > host_memory.get_free_bytes():
        raise MemoryError


def _remove_alpha(image: Image.Image, name: str) -> Image.Image:
    """Return `image` in RGB on white, or on black if its visible pixels are all near white."""
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = rgba.getchannel("A")
    min_alpha, max_alpha = cast("tuple[int, int]", alpha.getextrema())
    if min_alpha == max_alpha or max_alpha < MIN_VISIBLE_ALPHA:  # capture libraries use the channel as padding
        rgb = rgba.convert("RGB")
        # A WebP encoder overwrites the colors of transparent pixels unless it is told not to.
        if max_alpha == 0 and (image.format == "WEBP" or rgb.getcolors(1) is not None):
            raise ImageError(f"{name} is fully transparent, so it shows nothing. Save it without alpha.")
        return rgb
    min_visible_value = ImageStat.Stat(rgba.convert("L"), alpha).extrema[0][0]
    background = Image.new("RGB", rgba.size, "black" if min_visible_value >= MIN_LIGHT_VALUE else "white")
    background.paste(rgba, mask=alpha)
    return background


def _resize_and_crop(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Reproduce timm's evaluation resize and center crop exactly."""
    resized_side = math.floor(preprocessing.size / preprocessing.crop)
    width = resized_side
    height = resized_side
    if preprocessing.keep_aspect:
        short_side = min(image.size)
        max_side = MAX_ASPECT_RATIO * short_side
        image = _crop_center(image, min(image.width, max_side), min(image.height, max_side))
        width, height = (int(resized_side * side / short_side) for side in image.size)
    resized = image.resize((width, height), Image.Resampling[preprocessing.interpolation.upper()])
    return _crop_center(resized, preprocessing.size, preprocessing.size)


def _crop_center(image: Image.Image, width: int, height: int) -> Image.Image:
    if image.size == (width, height):
        return image
    left = round((image.width - width) / 2)
    top = round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


@contextmanager
def _translate_errors(source: ImageSource) -> Iterator[None]:
    """Re-raise any failure in the block as an `ImageError` that names `source`."""
    try:
        yield
    except ImageError:
        raise
    except FileNotFoundError:
        raise ImageError(f"{source} does not exist. Check the path.") from None
    except PermissionError:
        raise ImageError(f"{source} may not be read by this user. Check its permissions.") from None
    except IsADirectoryError:
        raise ImageError(f"{source} is a directory. Name one image file.") from None
    except UnidentifiedImageError:
        raise ImageError(describe_unidentified_file(Path(str(source)))) from None
    except Image.DecompressionBombError:
        raise ImageError(f"{source} has over {MAX_PIXELS // 10**6} megapixels. Downscale it.") from None
    except Exception as error:  # Pillow raises many exception types for a damaged file
        if is_out_of_memory(error):
            hint = "Downscale it, or close other programs."
            raise ImageMemoryError(f"{source} is too large to decode in the free memory. {hint}") from None
        raise ImageError(f"{source} cannot be read: {get_first_line(error)}. Save or copy it again.") from None
