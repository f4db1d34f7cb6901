"""One prediction run, from the input images to rows and annotated copies. Torch-free."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path
from typing import TextIO

from sista_edge.errors import ImageError, SistaError, UsageError
from sista_edge.runtime.data.input_sources import InputImages
from sista_edge.runtime.infer import tables
from sista_edge.runtime.infer.annotate import Annotator
from sista_edge.runtime.infer.predictor import Labeler, Prediction
from sista_edge.runtime.infer.resume import open_resumable_table


@dataclass(frozen=True)
class OutputConfig:
    """The destinations of a run. Construction raises `SistaError` if one of them may not be written."""

    out: Path | TextIO | None  # a table, a stream for CSV, or None to return the predictions
    annotation_directory: Path | None
    resume: bool
    force: bool

    def __post_init__(self) -> None:
        if self.resume and (self.force or not isinstance(self.out, Path)):
            raise UsageError("`resume` continues the table file at `out`. Pass `out`, and leave out `force`.")
        if isinstance(self.out, Path):
            tables.check_table_path(self.out, force=self.force or self.resume)
        directory = self.annotation_directory
        if directory and not self.resume and (directory.is_file() or any(directory.glob("*"))):
            raise SistaError(f"{directory} already exists. Choose a new directory for `annotate`.")


def run_prediction(
    labeler: Labeler, images: InputImages, output: OutputConfig, top_k: int, limit: int | None
) -> tuple[list[Prediction] | None, int]:
    """Label the first `limit` of `images`, except those that have a row in a resumed table.

    Return the predictions, or None if they went to `output.out`, and the number of resumed rows.
    """
    columns = _choose_columns(min(top_k, len(labeler.runner.spec.classes)), images, output)
    total = images.count_images()  # 0 if unknown
    if limit is not None:
        total = min(total or limit, limit)
    predictions = []
    with ExitStack() as stack:
        writer = None
        row_index = None
        annotator = None
        if isinstance(output.out, Path):
            writer, row_index = stack.enter_context(
                open_resumable_table(output.out, columns, labeler, images, resume=output.resume, force=output.force)
            )
        elif output.out is not None:
            writer = tables.TableWriter(output.out, tables.CsvFormat(columns))
            writer.write_header()
        if output.annotation_directory:
            annotator = Annotator(output.annotation_directory, images.directories, labeler.preprocessing.camera_range)
            stack.enter_context(closing(annotator))
        resumed_count = labeler.row_count
        if images.is_live:
            # SIGINT or SIGTERM is the normal end of a live source, so the table is committed.
            stack.enter_context(suppress(KeyboardInterrupt, SystemExit))
        selected = islice(images, limit)
        unlabeled = filterfalse(row_index.consume_row, selected) if row_index else selected
        for image, prediction in labeler.label_images(unlabeled, total, top_k):
            if annotator and not prediction.error:
                with suppress(ImageError):  # the row is valid even if the file has since been deleted
                    annotator.write_image(image, prediction)
            if writer is None:
                predictions.append(prediction)
                continue
            path = row_index.format_path(prediction.path) if row_index else prediction.path
            writer.write_row(tables.to_row(prediction) | {"path": path})
            if labeler.row_count % labeler.batch_size == 0:
                writer.flush()
        if writer:
            writer.flush()
    return predictions if output.out is None else None, resumed_count


def _choose_columns(top_k: int, images: InputImages, output: OutputConfig) -> Sequence[str]:
    """Video adds `timestamp`, but a resumed table keeps the columns that it has."""
    image_columns = tables.get_columns(top_k)
    video_columns = (*image_columns, "timestamp")
    columns = video_columns if images.videos else image_columns
    if output.resume and isinstance(output.out, Path):
        other_columns = image_columns if images.videos else video_columns
        with suppress(SistaError):
            if tables.TableReader(output.out, tables.create_format(output.out, other_columns)).has_rows():
                return other_columns
    return columns
