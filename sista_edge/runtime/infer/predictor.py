"""Batched prediction on an open runner. Torch-free."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from sista_edge.errors import BundleError, ImageError, is_out_of_memory
from sista_edge.options import PathLike
from sista_edge.progress import SILENT, Progress, Stage
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.data.batches import read_batches
from sista_edge.runtime.data.decoding import ImageSource
from sista_edge.runtime.data.video.source import VideoFrame
from sista_edge.runtime.infer.runner import Logits, Runner


@dataclass(frozen=True)
class Prediction:
    """A label and its confidence or, for an unreadable file, an error."""

    path: str
    label: str | None = None
    confidence: float | None = None
    error: str | None = None
    top: dict[str, float] | None = None  # the `top_k` classes by descending confidence, if `top_k` > 1
    timestamp: float | None = None  # of a video frame, in seconds


@dataclass
class Labeler:
    """Labels images with `runner`, and counts the rows and the errors."""

    runner: Runner
    model_path: PathLike  # the bundle or ONNX file that `runner` was opened from
    preprocessing: Preprocessing
    batch_size: int
    progress: Progress = SILENT
    row_count: int = 0
    error_count: int = 0
    first_error: str | None = None

    def predict_images(self, images: Iterable[ImageSource], top_k: int = 1) -> Iterator[tuple[ImageSource, Prediction]]:
        """Yield each of `images` with its prediction. Nothing is counted or reported."""
        for image, logits in compute_image_logits(self.runner, images, self.preprocessing, self.batch_size):
            yield image, self._create_prediction(image, logits, top_k)

    def label_images(
        self, images: Iterable[ImageSource], total: int, top_k: int = 1
    ) -> Iterator[tuple[ImageSource, Prediction]]:
        """Run `predict_images`, count each row, and report progress out of `total` (0 if unknown)."""
        for image, prediction in self.predict_images(images, top_k):
            self.count_row(prediction.error)
            yield image, prediction
            if self.row_count % self.batch_size == 0 or self.row_count == total:
                self.progress.report_units(Stage.PREDICT, self.row_count, total)

    def count_row(self, error: str | None) -> None:
        self.row_count += 1
        if error is not None:
            self.error_count += 1
            self.first_error = self.first_error or error

    def _create_prediction(self, image: ImageSource, logits: Logits | ImageError, top_k: int) -> Prediction:
        timestamp = image.timestamp if isinstance(image, VideoFrame) else None
        if isinstance(logits, ImageError):
            return Prediction(str(image), error=str(logits), timestamp=timestamp)
        classes = self.runner.spec.classes
        if logits.shape != (len(classes),) or not np.isfinite(logits).all():
            cause = f"expected {len(classes)} finite values, got {np.isfinite(logits).sum()} in shape {logits.shape}"
            raise BundleError(f"Invalid logits from {self.runner.backend}: {cause}. Create the bundle again.")
        exponentials = np.exp(logits - logits.max())
        normalizer = float(exponentials.sum())
        indices = [int(logits.argmax())] if top_k == 1 else np.argsort(-logits, kind="stable")[:top_k]
        top = {classes[int(index)]: round(float(exponentials[index]) / normalizer, 6) for index in indices}
        label = next(iter(top))
        return Prediction(str(image), label, top[label], top=top if top_k > 1 else None, timestamp=timestamp)


def compute_image_logits(
    runner: Runner, images: Iterable[ImageSource], preprocessing: Preprocessing, batch_size: int
) -> Iterator[tuple[ImageSource, Logits | ImageError]]:
    """Yield each of `images` with its logits or its decoding error. Running out of memory halves a batch."""
    chunk_size = batch_size
    for batch in read_batches(images, preprocessing, batch_size):
        decoded = [pixels for _, pixels in batch if not isinstance(pixels, ImageError)]
        logits: list[Logits] = []
        while chunk := decoded[len(logits) : len(logits) + chunk_size]:
            try:
                logits.extend(runner.compute_logits(np.stack(chunk)))
            except Exception as error:
                if len(chunk) == 1 or not is_out_of_memory(error):
                    raise
                chunk_size = len(chunk) // 2
        remaining_logits = iter(logits)
        for image, pixels in batch:
            yield image, pixels if isinstance(pixels, ImageError) else next(remaining_logits)
