"""Prediction tables that resume: the `.partial` file, and the checks on an earlier run's rows. Torch-free."""

import json
import os
import random
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import islice, product
from pathlib import Path
from typing import Self

from sista_edge.errors import BundleError, SistaError
from sista_edge.options import DeviceType, PathLike, Precision
from sista_edge.runtime.bundle.manifest import CLASSIFIER, CLASSIFIER_GRAPHS, Checksum
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.data.decoding import Frame, ImageSource
from sista_edge.runtime.data.input_sources import InputImages
from sista_edge.runtime.data.names import PathMatcher
from sista_edge.runtime.infer import tables
from sista_edge.runtime.infer.predictor import Labeler
from sista_edge.runtime.infer.tables import PARTIAL_SUFFIX, Row, TableReader, TableWriter, create_resume_error
from sista_edge.runtime.system.atomic_io import check_file_replaceable, commit_file, lock_path, replace_atomically
from sista_edge.runtime.system.cache import compute_cache_key
from sista_edge.runtime.system.hashing import compute_sha256

KEY_LENGTH = 8
MAX_STEM_BYTES = 200
ORIGIN_ATTRIBUTE = "user.sista_edge.origin"
NON_FILE_PATTERN = re.compile(r"image \d+|camera:\d+.*|\w+://.*")  # the names of arrays and live frames
SAMPLE_ROW_COUNT = 32
FLOAT32_CPU_TOLERANCE = 0.002  # of a confidence
REDUCED_PRECISION_TOLERANCE = 0.03  # a GPU's float32 may be TF32
MAX_SEARCHED_DIRECTORIES = 64  # for files that have moved


@dataclass(frozen=True)
class TableOrigin:
    """A table's model and working directory, in an extended attribute that most copies and some file systems drop."""

    model_key: str  # a hash of the weights, the preprocessing and the precision
    base_directory: str  # absolute. The rows' relative paths start here
    relative_base_directory: str  # the same from the table's directory, in case both have moved
    shard_root: str | None  # from the base directory. A sharded run hashes the paths below it
    sha256: str | None  # of the finished table. Overwriting a file keeps its attributes

    @classmethod
    def read_attribute(cls, path: Path) -> Self | None:
        try:
            return cls(**json.loads(os.getxattr(path, ORIGIN_ATTRIBUTE)))
        except (OSError, TypeError, ValueError):
            return None

    def write_attribute(self, path: Path) -> None:
        with suppress(OSError):
            os.setxattr(path, ORIGIN_ATTRIBUTE, json.dumps(asdict(self)).encode())


class RowIndex:
    """The images that have a row. A key is a path with its directory resolved, or the name of a frame."""

    def __init__(self, base_directory: Path) -> None:
        self.base_directory = base_directory
        self.row_counts: Counter[str] = Counter()  # by key
        self._working_directory = Path.cwd()
        self._path_matcher = PathMatcher()
        self._resolve_directory = lru_cache(1024)(os.path.realpath)

    def consume_row(self, image: ImageSource) -> bool:
        """Return whether `image` has a row. A row matches once, so a file that is listed twice gets two."""
        if not self.row_counts:  # a new table needs no path resolution
            return False
        key = self.get_image_key(image)
        if not self.row_counts[key]:
            return False
        self.row_counts[key] -= 1
        return True

    def format_path(self, name: str) -> str:
        """Return the `path` cell of a new row: absolute if the table's relative paths start elsewhere."""
        if self.base_directory == self._working_directory or NON_FILE_PATTERN.fullmatch(name):
            return name
        return str(self._working_directory / name)

    def get_row_key(self, row: Row) -> str:
        return self._create_key(str(row["path"]), self.base_directory)

    def get_image_key(self, image: ImageSource | str) -> str:
        return self._create_key(str(image), self._working_directory)

    def _create_key(self, name: str, directory: Path) -> str:
        if NON_FILE_PATTERN.fullmatch(name) or "\0" in name:
            return name
        parent, file_name = os.path.split(self._path_matcher.match_path(directory / name))
        return f"{self._resolve_directory(parent)}/{file_name}"


def _find_base_directory(reader: TableReader) -> Path:
    """Return the directory at which the rows' relative paths start: the candidate where most exist."""
    table_directory = reader.path.parent.resolve()
    candidates = [Path.cwd(), table_directory]
    if origin := TableOrigin.read_attribute(reader.path):
        moved_directory = (table_directory / origin.relative_base_directory).resolve()
        candidates = [moved_directory, Path(origin.base_directory)]
    names = [re.sub(r"#\d+$", "", str(row["path"])) for row in _sample_rows(reader)]
    return max(candidates, key=lambda directory: sum(os.path.lexists(directory / name) for name in names))


def _sample_rows(rows: Iterable[Row]) -> list[Row]:
    """Return a uniform sample of up to `SAMPLE_ROW_COUNT` of `rows`, by reservoir sampling."""
    rng = random.Random(0)
    remaining_rows = iter(rows)
    sample = list(islice(remaining_rows, SAMPLE_ROW_COUNT))
    for row_count, row in enumerate(remaining_rows, start=SAMPLE_ROW_COUNT + 1):
        if (sample_index := rng.randrange(row_count)) < SAMPLE_ROW_COUNT:
            sample[sample_index] = row
    return sample


@dataclass(frozen=True)
class RowChecker:
    """Predicts a sample of the rows of `reader` again. Each check raises `SistaError`."""

    reader: TableReader
    index: RowIndex
    labeler: Labeler
    images: InputImages

    def check_model(self, model_key: str) -> None:
        """Check that a finished table comes from the model with `model_key`."""
        origin = TableOrigin.read_attribute(self.reader.path)
        is_recorded = origin is not None and origin.model_key == model_key
        if origin and origin.sha256 == compute_sha256(self.reader.path):
            if not is_recorded:
                raise self._create_error("is from another model, precision or camera range")
            return
        if next(self._iterate_labeled_rows(), None) is None:
            return
        matches = self._compare_rows(self._sample_file_rows() or self._sample_video_rows() or self._sample_array_rows())
        if not all(matches):
            raise self._create_error("has rows that another model wrote or that were edited")
        if not matches and not is_recorded:
            raise self._create_error("has no record of its model, and none of its images can be read again")

    def check_images(self) -> None:
        """Check that no image would take another's row, or get a second row under a new path."""
        if not all(self._compare_rows(self._sample_array_rows())):
            raise self._create_error("has rows for other images under the same names, such as 'image 0'")
        for old_directory, new_directory, rows in self._find_possible_moves():
            matches = self._compare_rows(rows)
            if matches and all(matches):
                raise self._create_error(f"lists files in {old_directory} that are now in {new_directory}")

    def _create_error(self, cause: str) -> SistaError:
        return create_resume_error(self.reader.path, cause, suggests_force=True)

    def _iterate_labeled_rows(self) -> Iterator[Row]:
        return (row for row in self.reader if not row["error"])

    def _sample_file_rows(self) -> dict[ImageSource, Row]:
        get_key = self.index.get_row_key
        rows = (row for row in self._iterate_labeled_rows() if os.path.isfile(get_key(row)))  # noqa: PTH113
        return {Path(get_key(row)): row for row in _sample_rows(rows)}

    def _sample_video_rows(self) -> dict[ImageSource, Row]:
        """Return the first frames of the first video file that has rows."""
        videos = {self.index.get_image_key(video.name): video for video in self.images.videos}
        for row in self._iterate_labeled_rows():
            video = videos.get(self.index.get_row_key(row).rpartition("#")[0])
            if video and not video.is_live:
                frames = islice(video.read_frames(self.images.every), SAMPLE_ROW_COUNT)
                return self._match_frames({self.index.get_image_key(frame): frame for frame in frames})
        return {}

    def _sample_array_rows(self) -> dict[ImageSource, Row]:
        return self._match_frames({item.name: item for item in self.images.items if isinstance(item, Frame)})

    def _match_frames(self, frames: dict[str, Frame]) -> dict[ImageSource, Row]:
        if not frames:
            return {}
        rows = _sample_rows(row for row in self._iterate_labeled_rows() if self.index.get_row_key(row) in frames)
        return {frames[self.index.get_row_key(row)]: row for row in rows}

    def _find_possible_moves(self) -> Iterator[tuple[Path, Path, dict[ImageSource, Row]]]:
        """Yield an old and a new directory, and rows whose files exist only in the new one."""
        sample = {Path(self.index.get_row_key(row)): row for row in _sample_rows(self._iterate_labeled_rows())}
        missing = {path: row for path, row in sample.items() if not os.path.lexists(path)}
        if not missing:
            return
        old_directories = sorted({directory for path in missing for directory in path.parents})
        new_directories = [Path(self.images.shard_root), *self.images.directories[:MAX_SEARCHED_DIRECTORIES]]
        for new_directory, old_directory in product(new_directories, old_directories):
            old_paths = (path for path in missing if path.is_relative_to(old_directory))
            rows = {new_directory / path.relative_to(old_directory): missing[path] for path in old_paths}
            if 2 * sum(map(os.path.lexists, rows)) > len(missing):
                yield old_directory, new_directory, dict(rows.items())

    def _compare_rows(self, rows: dict[ImageSource, Row]) -> list[bool]:
        """Return, for each readable image, whether the model reproduces its label and confidence."""
        runner = self.labeler.runner
        is_exact = runner.precision == Precision.FP32 and runner.device == DeviceType.CPU
        tolerance = FLOAT32_CPU_TOLERANCE if is_exact else REDUCED_PRECISION_TOLERANCE
        matches = []
        for image, prediction in self.labeler.predict_images(rows, top_k=3):  # a near tie may swap classes
            if prediction.top is None:
                continue
            top = {self.reader.format.escape_cell("label", label): value for label, value in prediction.top.items()}
            try:
                matches.append(abs(top[rows[image]["label"]] - float(rows[image]["confidence"])) <= tolerance)
            except (KeyError, TypeError, ValueError):
                matches.append(False)
        return matches


class PartialTable:
    """The rows of the table `out` while it is incomplete, in a file whose name holds a hash of `job`."""

    def __init__(self, out: Path, columns: Sequence[str], job: object) -> None:
        self.out = out
        self.format = tables.create_format(out, columns)
        self._stem = os.fsdecode(os.fsencode(out.name)[:MAX_STEM_BYTES])
        self.path = out.with_name(f"{self._stem}.{compute_cache_key(job, columns)[:KEY_LENGTH]}{PARTIAL_SUFFIX}")
        self.reader = TableReader(self.path, self.format)

    def check_resumable(self) -> None:
        """Raise `SistaError` if resuming would ignore another job's rows or replace a newer `out`."""
        if self.reader.has_rows():
            if self.out.exists() and self.out.stat().st_ctime_ns > self.path.stat().st_mtime_ns:
                hint = "Delete the one whose rows you do not need, then resume."
                raise SistaError(f"{self.out} changed after the interrupted run wrote {self.path}. {hint}")
            return
        for other_path in self.out.parent.glob(f"*{PARTIAL_SUFFIX}"):
            is_sibling = other_path.name.startswith(f"{self._stem}.") and len(other_path.name) == len(self.path.name)
            if is_sibling and other_path != self.path:
                hint = "Repeat those, or delete it."
                raise SistaError(f"{other_path} is from a run with another model or other options. {hint}")

    @contextmanager
    def open_writer(self, *, keeps_rows: bool, copies_out: bool, force: bool) -> Iterator[TableWriter]:
        """Lock the file and append to it. It becomes `out` if the block succeeds.

        The file starts as a copy of `out` if `copies_out`, and `reader` reads its rows in the block if `keeps_rows`.
        `force` permits replacing `out` and discarding the file's rows.
        """
        self.out.parent.mkdir(parents=True, exist_ok=True)
        if copies_out:
            self.path.touch()
            with lock_path(self.path), replace_atomically(self.path) as temporary:
                shutil.copyfile(self.out, temporary)
        with tables.open_table_file(self.path, "a") as file, lock_path(self.path):
            has_saved_rows = not copies_out and self.reader.has_rows()  # that no other file holds
            if has_saved_rows and not (keeps_rows or force):
                hint = "Pass `resume` to keep them, or `force` to start again."
                raise SistaError(f"{self.path} holds the rows of an interrupted run. {hint}")
            writer = TableWriter(file, self.format)
            try:
                kept_count = sum(1 for _ in self.reader) if keeps_rows else 0
                file.truncate(self.reader.complete_bytes if kept_count else 0)
                if not kept_count:
                    writer.write_header()
                    writer.flush()
                yield writer
                writer.flush()
                check_file_replaceable(self.out, force=force)  # another run may have created it meanwhile
                commit_file(self.path, self.out)
            finally:
                if not (writer.has_new_rows or (has_saved_rows and keeps_rows)):
                    self.path.unlink(missing_ok=True)


@contextmanager
def open_resumable_table(
    out: Path, columns: Sequence[str], labeler: Labeler, images: InputImages, *, resume: bool, force: bool
) -> Iterator[tuple[TableWriter, RowIndex]]:
    """Open the partial table of `out`, and count the rows that it keeps in `labeler`.

    Raise `SistaError` if rows would be lost, repeated or mixed with those of another model.
    """
    weights = _get_weights_checksum(labeler.model_path, labeler.runner.precision)
    # Both keys hash the `repr` of their parts, and a run of an earlier release must produce the same keys.
    model_key = compute_cache_key(weights, labeler.preprocessing)
    partial = PartialTable(out, columns, job=(weights, labeler.preprocessing, images.shard, images.every))
    keeps_rows = resume or images.is_live  # live frames cannot be read again
    if resume:
        partial.check_resumable()
    finished = TableReader(out, partial.format)
    continues_partial = keeps_rows and partial.reader.has_rows()
    copies_out = resume and not continues_partial and finished.has_rows()
    index = RowIndex(Path.cwd())
    if continues_partial or copies_out:
        reader = finished if copies_out else partial.reader
        index = RowIndex(_find_base_directory(reader))
        checker = RowChecker(reader, index, labeler, images)
        checker.check_images()
        if copies_out:
            checker.check_model(model_key)
        earlier_origin = TableOrigin.read_attribute(reader.path)
        if earlier_origin and earlier_origin.shard_root is not None:
            images.shard_root = os.path.normpath(index.base_directory / earlier_origin.shard_root)
    relative_base_directory = os.path.relpath(index.base_directory, out.parent.resolve())
    shard_root = os.path.relpath(images.shard_root, index.base_directory) if images.shard.count > 1 else None
    origin = TableOrigin(model_key, str(index.base_directory), relative_base_directory, shard_root, sha256=None)
    with partial.open_writer(keeps_rows=keeps_rows, copies_out=copies_out, force=force or resume) as writer:
        origin.write_attribute(partial.path)
        label_cells = {partial.format.escape_cell("label", name) for name in labeler.runner.spec.classes}
        for row in partial.reader:
            if not row["error"] and str(row["label"]) not in label_cells:
                raise create_resume_error(out, f"has the label '{row['label']}', which is not a class of this model")
            labeler.count_row(row["error"] or None)
            if not images.is_live:
                index.row_counts[index.get_row_key(row)] += 1
        yield writer, index
        writer.flush()
        replace(origin, sha256=compute_sha256(partial.path)).write_attribute(partial.path)


def _get_weights_checksum(model: PathLike, precision: Precision) -> Checksum:
    """In fp32 a bundle and its own graph are one model. In a lower precision, the graph is the model."""
    path = Path(model)
    if not path.is_file():
        file_name = CLASSIFIER if precision == Precision.FP32 else CLASSIFIER_GRAPHS[precision]
        return Bundle.open(model).get_checksum(file_name)
    checksum = Checksum.from_file(path)
    with suppress(BundleError):
        bundle = Bundle.open(path.parent)
        if bundle.get_checksum(CLASSIFIER_GRAPHS[Precision.FP32]) == checksum:
            return bundle.get_checksum(CLASSIFIER)
    return checksum
