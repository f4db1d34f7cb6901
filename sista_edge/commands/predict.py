"""The `predict` command, and the model loading that `eval` shares. On ONNX Runtime it never imports torch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

from sista_edge.commands.backend_selection import open_runner
from sista_edge.commands.model_resolution import resolve_model
from sista_edge.errors import UsageError, translate_memory_errors
from sista_edge.options import Backend, ExecutionConfig, PathLike, Precision, check_range, get_model_name
from sista_edge.progress import Progress, ProgressCallback
from sista_edge.runtime.data.bit_depth import parse_camera_range
from sista_edge.runtime.data.directories import SkipCounts, SkipReason
from sista_edge.runtime.data.input_sources import InputImages, Shard, Sources
from sista_edge.runtime.infer.pipeline import OutputConfig, run_prediction
from sista_edge.runtime.infer.predictor import Labeler, Prediction
from sista_edge.runtime.infer.runner import get_default_batch_size

MAX_VIDEO_BATCH_SIZE = 8  # a batch holds its frames at full resolution


@dataclass(frozen=True)
class LabelingResult:
    images: int  # that were read
    unreadable: int
    first_error: str | None
    skipped: dict[SkipReason, int]  # image and video files in the directories that were not read
    backend: str
    device: str
    precision: Precision

    @classmethod
    def from_labeler(cls, labeler: Labeler, skipped: SkipCounts, **subclass_fields: Any) -> Self:
        return cls(
            images=labeler.row_count - labeler.error_count,
            unreadable=labeler.error_count,
            first_error=labeler.first_error,
            skipped=dict(skipped),
            backend=labeler.runner.backend,
            device=labeler.runner.device,
            precision=labeler.runner.precision,
            **subclass_fields,
        )


@dataclass(frozen=True)
class PredictionResult(LabelingResult):
    predictions: list[Prediction] | None  # None if they were written to `out`
    resumed: int  # rows that an earlier run wrote


@translate_memory_errors("a smaller model")
def predict(
    sources: Sources,
    *,
    model: PathLike | None = None,
    out: PathLike | TextIO | None = None,
    top_k: int = 1,
    annotate: PathLike | None = None,
    resume: bool = False,
    shard: str | None = None,
    every: int = 1,
    limit: int | None = None,
    camera_range: str | int | None = None,
    backend: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    batch_size: int | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> PredictionResult:
    """Label `sources`: files, directories, patterns, videos, cameras, streams, PIL images or RGB arrays.

    With `out`, a table file or a text stream, rows are written incrementally and memory use is constant.
    """
    for parameter, value in (("top_k", top_k), ("every", every), ("limit", limit)):
        check_range(parameter, value, 1, 10**12)
    out = Path(out) if isinstance(out, str | os.PathLike) else out
    output = OutputConfig(out, None if annotate is None else Path(annotate), resume=resume, force=force)
    parsed_shard = Shard.parse(shard)
    config = ExecutionConfig.parse(backend, device, precision)
    labeler = open_labeler(model, config, batch_size, camera_range, Progress.from_callback(progress))
    images = InputImages(sources, parsed_shard, every, annotate, allows_lazy=not resume)
    if every > 1 and not images.videos:
        raise UsageError("`every` has no effect without a video, a camera or a stream. Leave it out.")
    if images.videos and batch_size is None:
        labeler.batch_size = 1 if images.is_live else min(MAX_VIDEO_BATCH_SIZE, labeler.batch_size)
    predictions, resumed = run_prediction(labeler, images, output, top_k, limit)
    return PredictionResult.from_labeler(labeler, images.skipped, predictions=predictions, resumed=resumed)


def open_labeler(
    model: PathLike | None,
    config: ExecutionConfig,
    batch_size: int | None,
    camera_range: str | int | None,
    progress: Progress,
) -> Labeler:
    """Resolve `model` to a bundle or an ONNX file, and open the fastest runner that `config` permits."""
    check_range("batch_size", batch_size, 1, 4096)
    parsed_range = parse_camera_range(camera_range)
    model_path = resolve_model(get_model_name(model), progress, needs_graph=config.backend is not Backend.TORCH)
    runner = open_runner(model_path, config, progress)
    preprocessing = runner.spec.with_camera_range(parsed_range).preprocessing
    batch_size = batch_size or get_default_batch_size(preprocessing.size)
    return Labeler(runner, model_path, preprocessing, batch_size, progress)
