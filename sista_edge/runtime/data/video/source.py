"""Video files, streams and cameras as sources of frames. PyAV and OpenCV are imported on first use."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Self

from sista_edge.errors import ImageError, SistaError, get_first_line
from sista_edge.runtime.data.decoding import Frame
from sista_edge.runtime.data.file_formats import VIDEO_SUFFIXES
from sista_edge.runtime.data.stream_urls import StreamUrl
from sista_edge.runtime.data.video import VideoError

CAMERA_PATTERN = re.compile(r"(?:camera:|/dev/video)(\d{1,3})")
STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "tcp", "srt")
DEFAULT_FRAME_RATE = 25.0


@dataclass(frozen=True)
class Video:
    name: str  # of a stream, only its scheme and host
    address: str | int | None = field(repr=False)  # None for a URL with an unsupported scheme
    is_live: bool

    @classmethod
    def from_source(cls, source: str) -> Self | None:
        """Return the camera, stream or existing video file that `source` names, or None."""
        if camera := CAMERA_PATTERN.fullmatch(source):
            return cls(source, int(camera[1]), is_live=True)
        if url := StreamUrl.parse(source.strip()):
            # An unsupported URL is not treated as a path, whose error message would quote the password.
            is_supported = url.scheme in STREAM_SCHEMES
            if is_supported or re.search("[@?]", source):
                return cls(url.name, url.address if is_supported else None, is_live=is_supported)
        path = Path(source)
        is_video = path.suffix.lower() in VIDEO_SUFFIXES and os.path.isfile(path)  # noqa: PTH113  (never raises)
        return cls(str(path), str(path.absolute()), is_live=False) if is_video else None

    def estimate_frame_count(self) -> int:
        """Return the container's frame count or an estimate from its duration, or 0 if it is unknown."""
        if not self.is_live and isinstance(self.address, str):
            _require_pyav()
            from sista_edge.runtime.data.video.demuxing import Demuxer

            with suppress(VideoError), closing(Demuxer(self.address, is_stream=False)) as demuxer:
                return demuxer.estimate_frame_count()
        return 0

    def read_frames(self, every: int) -> Iterator[Frame]:
        """Yield frames 0, `every`, 2 × `every` and so on. After a failure, the last one holds the error."""
        try:
            if isinstance(self.address, int):
                yield from self._read_camera(self.address, every)
            elif isinstance(self.address, str):
                yield from self._read_container(self.address, every)
            else:
                raise VideoError(f"has an unsupported scheme. Use {', '.join(STREAM_SCHEMES)}.")
        except VideoError as error:
            yield Frame(self.name, ImageError(f"{self.name} {error}"))

    def _read_container(self, address: str, every: int) -> Iterator[Frame]:
        _require_pyav()
        from av.video.reformatter import VideoReformatter

        from sista_edge.runtime.data.video import demuxing, numbering
        from sista_edge.runtime.data.video.decoding import convert_to_rgb

        reformatter = VideoReformatter()  # keeps its lookup tables between frames
        with closing(demuxing.Demuxer(address, is_stream=self.is_live)) as demuxer:
            frame_rate = _get_sampled_rate(demuxer.frame_rate, every)
            for number, timestamp, frame in numbering.FrameNumberer(demuxer).read_frames():
                if number % every == 0:
                    name = f"{self.name}#{number}"
                    content = _create_damage_error(name) if frame is None else convert_to_rgb(frame, reformatter)
                    yield VideoFrame(name, content, self, frame_rate, timestamp)

    def _read_camera(self, device_index: int, every: int) -> Iterator[Frame]:
        import cv2

        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        capture = cv2.VideoCapture(device_index)
        try:
            frame_rate = _get_sampled_rate(capture.get(cv2.CAP_PROP_FPS), every)
            for number in count():
                if not capture.grab():
                    break
                if number == 0:
                    start_time = time.monotonic()
                if number % every == 0:
                    timestamp = round(time.monotonic() - start_time, 6)
                    is_intact, bgr = capture.retrieve()
                    name = f"{self.name}#{number}"
                    content = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) if is_intact else _create_damage_error(name)
                    yield VideoFrame(name, content, self, frame_rate, timestamp)
        finally:
            capture.release()
        if number:
            raise VideoError(f"stopped after {number} frames. Check the connection.")
        raise VideoError("gives no frames. Check the address, and that no other process has the camera open.")


@dataclass(frozen=True, eq=False)
class VideoFrame(Frame):
    video: Video
    frame_rate: float  # per second, after sampling with `every`
    timestamp: float | None = None  # seconds since frame 0. None if it is lost, or the file stores no times


def _require_pyav() -> None:
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise SistaError(f"Video needs PyAV: {get_first_line(error)}. Run 'pip install av'.") from error


def _get_sampled_rate(frame_rate: float, every: int) -> float:
    return (frame_rate if 0 < frame_rate < 1000 else DEFAULT_FRAME_RATE) / every


def _create_damage_error(name: str) -> ImageError:
    return ImageError(f"{name} is damaged or missing, or depends on a frame that is.")
