"""The suffixes and signatures of image and video files."""

import re
from pathlib import Path

PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")  # the only decoders that are enabled

# HEIC and AVIF are listed so that each such file gets an error row.
IMAGE_SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .pnm .heic .heif .avif".split()  # noqa: SIM905
)
# These are counted as skipped, because cameras and editors store them beside a JPEG copy.
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    ".dng .cr2 .cr3 .nef .arw .orf .rw2 .raf .pef .raw .jxl .jp2 .exr .hdr .tga .psd .dcm .fits".split()  # noqa: SIM905
)
VIDEO_SUFFIXES = frozenset(
    """.mp4 .m4v .mov .qt .3gp .3g2 .f4v .lrv .mkv .webm .avi .divx .wmv .asf .flv .ogv .mxf .nut
    .ts .mts .m2ts .m2t .mpg .mpeg .vob .rm .rmvb .dav .dv
    .h264 .264 .avc .h265 .265 .hevc .h266 .266 .vvc .m1v .m2v .mjpeg .mjpg .ivf .obu .y4m""".split()  # noqa: SIM905
)

SIGNATURE_SIZE = 12  # in bytes
UNSUPPORTED_BRANDS = {b"ftypavi": "AVIF", b"ftyphe": "HEIC", b"ftypmif1": "HEIC", b"ftypmsf1": "HEIC"}
# MP4 and QuickTime but not Canon's raw format, Matroska, AVI, and an MPEG program stream.
VIDEO_SIGNATURE = re.compile(rb"....ftyp(?!crx)|\x1aE\xdf\xa3|RIFF....AVI |\x00\x00\x01\xba", re.DOTALL)


def describe_unidentified_file(path: Path) -> str:
    """Return the error message for a file that matches none of `PILLOW_FORMATS`."""
    with path.open("rb") as file:
        header = file.read(SIGNATURE_SIZE)
    if not header:
        return f"{path} is empty (0 bytes). Save or copy the image again."
    for brand, name in UNSUPPORTED_BRANDS.items():
        if header[4:].startswith(brand):
            return f"{path} is in the {name} format, which is not supported. Convert it to JPEG or PNG."
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return f"{path} is a video, which only predict reads. Save a frame of it as an image."
    if VIDEO_SIGNATURE.match(header):
        return f"{path} is a video. predict reads it if its name has a video extension, such as .mp4."
    return f"{path} is not an image in a known format ({', '.join(PILLOW_FORMATS)})."
