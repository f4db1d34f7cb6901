import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from sista_edge.errors import ImageError, UsageError
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.data.batches import read_batches
from sista_edge.runtime.data.bit_depth import infer_camera_range, parse_camera_range
from sista_edge.runtime.data.decoding import Frame, read_image
from sista_edge.runtime.system import host_memory

COLOR = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
GRAY = COLOR[..., 0]
GRAY_AS_RGB = np.dstack([GRAY] * 3)
TWELVE_BITS = Preprocessing(16, camera_range=parse_camera_range(12))


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP", "PPM"])
def test_format_is_detected_from_content(tmp_path, format):
    path = tmp_path / "снимок 1.JPG"
    Image.fromarray(COLOR).save(path, format, lossless=True)
    assert np.array_equal(read_image(path, Preprocessing(16)), COLOR)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK"])
def test_each_mode_is_converted_to_rgb(tmp_path, mode):
    Image.fromarray(GRAY).convert(mode).save(tmp_path / "a.tif")
    assert np.array_equal(read_image(tmp_path / "a.tif", Preprocessing(16)), GRAY_AS_RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pnm"])
@pytest.mark.parametrize("pixels", [GRAY, GRAY_AS_RGB], ids=["gray", "color"])
def test_16_bit_file_is_scaled_by_camera_range(tmp_path, name, pixels):
    path = tmp_path / name
    cv2.imwrite(str(path), pixels.astype(np.uint16) * 257)
    assert np.array_equal(read_image(path, Preprocessing(16)), GRAY_AS_RGB)
    cv2.imwrite(str(path), pixels.astype(np.uint16) * 16)
    with pytest.raises(ImageError, match="range is ambiguous"):
        read_image(path, Preprocessing(16))
    assert np.array_equal(read_image(path, TWELVE_BITS), GRAY_AS_RGB)
    cv2.imwrite(str(path), pixels.astype(np.uint16) * 64)
    with pytest.raises(ImageError, match="camera's range is 0 to 4095"):
        read_image(path, TWELVE_BITS)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("preprocessing", [Preprocessing(16), TWELVE_BITS])
def test_dark_image_scaled_from_8_bits_round_trips(tmp_path, name, preprocessing):
    cv2.imwrite(name, (COLOR[..., ::-1] // 20).astype(np.uint16) * 257)
    assert np.array_equal(read_image(tmp_path / name, preprocessing), COLOR // 20)


def test_16_bit_color_preserves_low_bits_and_orientation(tmp_path):
    rotated = np.rot90(COLOR).astype("<u2") * 16
    tags = {256: 16, 257: 16, 258: 16, 262: 2, 273: 8, 274: 6, 277: 3, 279: rotated.nbytes}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + rotated.nbytes)
    (tmp_path / "a.tif").write_bytes(header + rotated.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4))
    content = (tmp_path / "a.tif").read_bytes()
    opened = Frame("opened", Image.open("a.tif"))
    for source in (tmp_path / "a.tif", opened, opened, Frame("sent", Image.open(io.BytesIO(content)))):
        assert np.array_equal(read_image(source, TWELVE_BITS), COLOR)


@pytest.mark.parametrize(("maximum", "expected"), [(900, None), (1100, (0, 4095)), (4095, (0, 4095)), (9000, None)])
def test_only_12_bit_range_is_inferred(maximum, expected):
    assert infer_camera_range([np.array([[[3], [maximum]]], np.uint16)]) == expected


@pytest.mark.parametrize("text", ["7", "17", "9-9", "1-70000", "-5", "wide", "²"])
def test_invalid_camera_range_raises_usage_error(text):
    with pytest.raises(UsageError, match="`camera_range`"):
        parse_camera_range(text)


@pytest.mark.parametrize("options", [{"progressive": True}, {"mode": "CMYK"}], ids=str)
def test_progressive_and_cmyk_jpegs_are_decoded(tmp_path, options):
    smooth = Image.fromarray(COLOR[:3, :3]).resize((16, 16))
    smooth.convert(options.get("mode", "RGB")).save("a.jpg", quality=100, subsampling=0, **options)
    assert np.abs(read_image(tmp_path / "a.jpg", Preprocessing(16)) - np.asarray(smooth, int)).max() <= 4


def test_50_megapixel_image_is_decoded(tmp_path):
    Image.new("L", (8160, 6144), 77).save("a.jpg")
    assert (read_image(tmp_path / "a.jpg", Preprocessing(16)) == 77).all()


def test_heic_is_identified_by_signature(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(ImageError, match="HEIC format"):
        read_image(tmp_path / "a.jpg", Preprocessing(16))


def test_narrow_16_bit_range_requires_camera_range(tmp_path):
    cv2.imwrite("a.png", GRAY.astype(np.uint16) * 2 + 7400)
    with pytest.raises(ImageError, match="range is ambiguous"):
        read_image(tmp_path / "a.png", Preprocessing(16))
    thermal = Preprocessing(16, camera_range=parse_camera_range("7400-7911"))
    assert np.array_equal(read_image(tmp_path / "a.png", thermal), GRAY_AS_RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for path in {"a.png", name}:
        Image.fromarray(COLOR).save(path, exif=exif)
    assert np.array_equal(read_image(tmp_path / name, Preprocessing(16)), ImageOps.exif_transpose(Image.open("a.png")))


def test_exif_tag_of_wrong_type_is_ignored(tmp_path):
    orientation = struct.pack("<HHII", 0x112, 3, 1, 6)
    text_as_resolution = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_as_resolution + bytes(4)
    Image.fromarray(np.rot90(COLOR)).save("a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png", Preprocessing(16)), COLOR)


@pytest.mark.parametrize("stroke_value", [0, 255])
def test_transparent_background_contrasts_with_strokes(tmp_path, stroke_value):
    strokes = GRAY > 128
    drawing = np.dstack([np.full_like(COLOR, stroke_value), strokes.astype(np.uint8) * 255])
    Image.fromarray(drawing).save(tmp_path / "a.png")
    assert np.array_equal(
        read_image(tmp_path / "a.png", Preprocessing(16))[..., 0], np.where(strokes, stroke_value, 255 - stroke_value)
    )


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_truncated_file_raises_image_error(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(COLOR).resize((200, 200)).save(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ImageError, match="cannot be read"):
        read_image(path, Preprocessing(16))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixel_limit_is_checked_from_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(ImageError, match="megapixels"):
        read_image(tmp_path / "a.pgm", Preprocessing(16))


def test_batches_preserve_order_and_bound_prefetching(tmp_path):
    paths = [tmp_path / f"{gray_level}.bmp" for gray_level in range(100)]
    for gray_level, path in enumerate(paths):  # only the large files use the thread pool
        Image.new("L", (200 if gray_level % 3 else 8,) * 2, gray_level).save(path)
    remaining = iter(paths)
    batches = read_batches(remaining, Preprocessing(8), 10)
    actual = [(path, pixels[0, 0, 0]) for _ in range(3) for path, pixels in next(batches)]
    assert actual == list(zip(paths, range(30), strict=False))
    assert len(list(remaining)) > 40


def test_range_check_ignores_stuck_pixel(tmp_path):
    values = GRAY.astype(np.uint16) * 16
    values[0, 0] = 65535
    cv2.imwrite("a.png", values)
    with pytest.raises(ImageError, match="range is ambiguous"):
        read_image(tmp_path / "a.png", Preprocessing(16))
    assert np.array_equal(read_image(tmp_path / "a.png", TWELVE_BITS)[1:], GRAY_AS_RGB[1:])


def test_pgm_maximum_overrides_camera_range(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 16 16 4095 " + (GRAY.astype("u2") * 16).astype(">u2").tobytes())
    for preprocessing in (Preprocessing(16), TWELVE_BITS):
        assert np.array_equal(read_image(tmp_path / "a.pgm", preprocessing), GRAY_AS_RGB)


def test_16_bit_transparency_and_signed_values(tmp_path):
    Image.fromarray((GRAY > 128).astype(np.uint16) * 257).save("a.png", transparency=0)
    assert np.array_equal(read_image(tmp_path / "a.png", Preprocessing(16)), np.where(GRAY_AS_RGB > 128, 1, 255))
    Image.fromarray(GRAY.astype(np.int32) * 200 - 9000).save("a.tif")
    with pytest.raises(ImageError, match="signed"):
        read_image(tmp_path / "a.tif", Preprocessing(16))


@pytest.mark.parametrize("bits", [13, 14, 15])
def test_partial_scale_requires_bit_count(tmp_path, bits):
    cv2.imwrite("a.png", GRAY.astype(np.uint16) << (bits - 8))
    with pytest.raises(ImageError, match="range is ambiguous"):
        read_image(tmp_path / "a.png", Preprocessing(16))
    preprocessing = Preprocessing(16, camera_range=parse_camera_range(bits))
    assert np.array_equal(read_image(tmp_path / "a.png", preprocessing), GRAY_AS_RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("alpha", [0, 1, 128, GRAY % 2])
def test_padding_alpha_is_ignored(tmp_path, name, alpha):
    Image.fromarray(np.dstack([COLOR, np.full_like(GRAY, alpha)])).save(name)
    assert np.array_equal(read_image(tmp_path / name, Preprocessing(16)), COLOR)


@pytest.mark.parametrize(("name", "color"), [("a.png", COLOR * 0), ("a.webp", COLOR)])
def test_transparent_image_without_colors_is_rejected(tmp_path, name, color):
    Image.fromarray(np.dstack([color, np.zeros_like(GRAY)])).save(name)
    with pytest.raises(ImageError, match="fully transparent"):
        read_image(tmp_path / name, Preprocessing(16))


def test_image_larger_than_free_memory_fails_alone(tmp_path, monkeypatch):
    Image.new("1", (5000, 5000)).save("large.png")
    Image.fromarray(COLOR).save("small.png")
    paths = [tmp_path / "large.png", tmp_path / "small.png"]
    monkeypatch.setattr(host_memory, "get_free_bytes", lambda: 10**8)
    ((large, small),) = read_batches(paths, Preprocessing(16), 2)
    assert "large.png is too large to decode" in str(large[1])
    assert np.array_equal(small[1], COLOR)


def test_image_is_retried_when_memory_becomes_free(tmp_path, monkeypatch):
    Image.new("1", (5000, 5000), 1).save("large.png")
    monkeypatch.setattr(host_memory, "get_free_bytes", iter([0, 10**10]).__next__)
    (((_, pixels),),) = read_batches([tmp_path / "large.png"], Preprocessing(16), 1)
    assert pixels.min() == 255
