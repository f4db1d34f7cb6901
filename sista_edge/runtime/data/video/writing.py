"""Writes images as the frames of an MP4 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from sista_edge.errors import SistaError

MAX_TIME_BASE_DENOMINATOR = 65535  # a limit of MPEG-4 Part 2
QUANTIZER = "3"  # from 1, the best quality, to 31


class Mp4Writer:
    """Frames of another size than `size` are scaled to it."""

    def __init__(self, path: Path, frame_rate: float, size: tuple[int, int]) -> None:
        self._path = path
        frame_interval = Fraction(1 / frame_rate).limit_denominator(MAX_TIME_BASE_DENOMINATOR)
        with self._translate_errors():
            self._container = av.open(str(path.absolute()), "w")
            options = {"qmin": QUANTIZER, "qmax": QUANTIZER}
            self._stream = self._container.add_stream("mpeg4", 1 / frame_interval, options=options)
            self._stream.cctx.width, self._stream.cctx.height = size

    def write_frame(self, image: Image.Image) -> None:
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(image), format="rgb24")
        with self._translate_errors():
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._translate_errors(), self._container:
            self._container.mux(self._stream.encode())

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            hint = "Free disk space, or omit `annotate`."
            raise SistaError(f"Cannot write {self._path}: {error.strerror}. {hint}") from error
