"""Copies of the inputs with their labels drawn on them: JPEG for images, and MP4 for video."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont

from sista_edge.runtime.bundle.specs import CameraRange
from sista_edge.runtime.data.decoding import ImageSource, decode_image
from sista_edge.runtime.data.video.source import Video, VideoFrame
from sista_edge.runtime.infer.predictor import Prediction

if TYPE_CHECKING:
    from sista_edge.runtime.data.video.writing import Mp4Writer

MIN_SIDE_PIXELS = 160  # a smaller image is upscaled, so that its caption is legible
MAX_UPSCALED_SIDE_PIXELS = 4096


class Annotator:
    """Writes new files in `directory`. An image under one of `roots` keeps its relative path."""

    def __init__(self, directory: Path, roots: Sequence[Path], camera_range: CameraRange | None) -> None:
        self.directory = directory
        self.roots = roots
        self.camera_range = camera_range
        self.video: Video | None = None
        self.writer: Mp4Writer | None = None

    def write_image(self, source: ImageSource, prediction: Prediction) -> None:
        image = draw_caption(decode_image(source, self.camera_range), prediction)
        if isinstance(source, VideoFrame):
            self._write_frame(source, image)
            return
        path = Path(str(source))
        root = next((root for root in self.roots if root in path.parents), path.parent)
        relative_path = path.relative_to(root)
        if ".." in relative_path.parts:
            relative_path = Path(relative_path.name)
        image.save(self._create_output_path(relative_path, ".jpg"), quality=90)

    def close(self) -> None:
        writer = self.writer
        self.writer = None
        if writer:
            writer.close()

    def _write_frame(self, frame: VideoFrame, image: Image.Image) -> None:
        if self.writer is None or frame.video is not self.video:
            from sista_edge.runtime.data.video.writing import Mp4Writer  # imports PyAV

            self.close()
            name = re.sub(r"\W+", "-", frame.video.name) if frame.video.is_live else frame.video.name
            path = self._create_output_path(Path(Path(name).name), ".mp4")
            self.writer = Mp4Writer(path, frame.frame_rate, image.size)
            self.video = frame.video
        self.writer.write_frame(image)

    def _create_output_path(self, relative_path: Path, suffix: str) -> Path:
        """Return `relative_path` in `directory` with `suffix`, and with a number if that file exists."""
        path = self.directory / relative_path.parent / f"{relative_path.stem}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        number = 1
        while path.exists():
            number += 1
            path = path.with_name(f"{relative_path.stem}-{number}{suffix}")
        return path


def draw_caption(image: Image.Image, prediction: Prediction) -> Image.Image:
    """Return a copy of `image` with the classes and confidences of `prediction` in its top left corner."""
    max_scale = MAX_UPSCALED_SIDE_PIXELS // max(image.size)
    scale = max(1, min(math.ceil(MIN_SIDE_PIXELS / min(image.size)), max_scale))
    image = image.resize((scale * image.width, scale * image.height), Image.Resampling.NEAREST)
    confidences = prediction.top or {str(prediction.label): prediction.confidence or 0}
    text = "\n".join(f"{confidence:.0%}  {label}" for label, confidence in confidences.items())
    font_size = max(14, min(image.size) // 24)
    font = ImageFont.load_default(font_size)
    margin = font_size // 3
    canvas = ImageDraw.Draw(image)
    _, _, right, bottom = canvas.textbbox((margin, margin), text, font)
    canvas.rectangle((0, 0, right + margin, bottom + margin), "black")
    canvas.text((margin, margin), text, "white", font)
    return image
