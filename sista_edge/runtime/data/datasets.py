"""Labeled sets: a directory with one subdirectory per class, or a CSV."""

import csv
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

from sista_edge.errors import SistaError
from sista_edge.runtime.bundle.manifest import CLASSIFIER
from sista_edge.runtime.bundle.specs import format_names
from sista_edge.runtime.data.directories import SkipCounts, SkipReason, find_images, is_user_image, list_visible_entries
from sista_edge.runtime.data.file_formats import IMAGE_SUFFIXES
from sista_edge.runtime.data.names import NameMatcher, PathMatcher, normalize_name

DATASET_HINT = "Name a directory with one subdirectory per class, or a CSV."
SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing")
DELIMITERS = ",;\t"
END_MARKER = "\uffff"  # follows the last line, so that a quote that is still open encloses it
MAX_QUOTED_CHARACTERS = 120
UNCLOSED_QUOTE = "a quoted cell spans the following rows. Close or remove its quotation mark"


class Example(NamedTuple):
    path: Path
    label: str


class CsvHeader(NamedTuple):
    line_number: int
    delimiter: str
    columns: list[str]  # normalized and in lower case


def read_examples(data: Path, classes: Sequence[str] = (), skipped: SkipCounts | None = None) -> Iterator[Example]:
    """Yield the examples of the labeled set `data`, or raise `SistaError` if it is missing, malformed or empty.

    A CSV needs `path` and `label` columns. A label that renders like one of `classes` takes its spelling, and any
    other is normalized. `skipped` counts a directory's image and video files that are not examples.
    """
    if not data.exists():
        raise SistaError(f"{data} does not exist. {DATASET_HINT}")
    if not data.is_dir() and data.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise SistaError(f"{data} is not a labeled set. {DATASET_HINT}")
    matcher = NameMatcher(classes)

    @cache
    def match_label(label: str) -> str:
        name = matcher.match_name(label)
        return name if name in classes else normalize_name(label)

    is_empty = True
    for path, label in _read_class_directories(data, skipped) if data.is_dir() else _read_label_csv(data):
        is_empty = False
        yield Example(path, match_label(label))
    if is_empty:
        raise SistaError(f"{data} holds no labeled images. Put them in one subdirectory per class.")


def check_classes(data: Path, labels: Iterable[str], classes: Sequence[str]) -> None:
    """Raise `SistaError` if one of `labels`, which were read from `data`, matches none of `classes`."""
    matcher = NameMatcher(classes)
    if unknown := set(map(matcher.match_name, labels)) - set(classes):
        hint = f"Its classes are: {format_names(classes)}."
        raise SistaError(f"{data} has the class '{min(unknown)}', which the model does not know. {hint}")


def list_class_directories(directory: Path) -> list[str]:
    """Return the sorted subdirectory names, or raise `SistaError` if several are in `SPLIT_NAMES`."""
    # `train . --out model` writes a bundle, which may contain images, among the class directories.
    subdirectories = (name for name, is_subdirectory in list_visible_entries(directory) if is_subdirectory)
    names = [name for name in subdirectories if not (directory / name / CLASSIFIER).exists()]
    splits = [name for name in names if name.lower() in SPLIT_NAMES]
    if len(splits) > 1:
        raise SistaError(f"{directory} holds splits, not classes. Name one of them, such as {directory / splits[0]}.")
    return names


def has_class_labels(data: Path, classes: Sequence[str]) -> bool:
    """False for a directory none of whose subdirectories is named after one of `classes`."""
    if not data.is_dir():
        return True
    return not set(map(normalize_name, list_class_directories(data))).isdisjoint(map(normalize_name, classes))


def _read_class_directories(directory: Path, skipped: SkipCounts | None) -> Iterator[tuple[Path, str]]:
    for label in list_class_directories(directory):
        for path in find_images([directory / label], skipped=skipped):
            yield path, label
    if skipped is None:
        return
    for name, is_subdirectory in list_visible_entries(directory):
        if not is_subdirectory and is_user_image(directory / name, skipped):
            skipped[SkipReason.NO_CLASS] += 1


def _read_label_csv(csv_path: Path) -> Iterator[tuple[Path, str]]:
    """Yield each row's path, joined to the CSV's directory, and label. A file that may have lost rows is refused."""
    path_matcher = PathMatcher()
    try:
        with csv_path.open(encoding="utf-8-sig", newline="") as file:
            for path, label in _read_rows(file, csv_path):
                yield path_matcher.match_path(csv_path.parent / path.replace("\\", "/")), label
    except (UnicodeDecodeError, csv.Error):
        raise SistaError(f"{csv_path} is not a UTF-8 CSV. Save it as 'CSV UTF-8'.") from None


def _read_rows(file: TextIO, csv_path: Path) -> Iterator[tuple[str, str]]:
    header = _find_header(file, csv_path)
    reader = csv.reader(chain(file, [END_MARKER]), delimiter=header.delimiter, skipinitialspace=True)
    line_number = header.line_number + 1  # of the current row's first line
    try:
        for row in reader:
            if row == [END_MARKER]:
                return
            if row and row[-1].endswith(END_MARKER):
                raise ValueError(UNCLOSED_QUOTE)
            cells = [cell.strip() for cell in row]
            # Concatenated CSV files contain one header each.
            is_header = "label" in map(str.lower, cells) and _normalize_columns(cells) == header.columns
            if any(cells) and not is_header:
                yield _parse_row(cells, header, csv_path.parent)
            line_number = header.line_number + reader.line_num + 1
    except UnicodeDecodeError:
        raise
    except (csv.Error, ValueError) as error:
        cause = UNCLOSED_QUOTE if isinstance(error, csv.Error) else error  # the cell passed csv's size limit
        raise SistaError(f"{csv_path}, line {line_number}: {cause}.") from None


def _parse_row(cells: list[str], header: CsvHeader, directory: Path) -> tuple[str, str]:
    """Return the path and the label, or raise `ValueError` with the cause."""
    record = dict(zip(header.columns, cells, strict=False))
    path = record.get("path", "")
    label = record.get("label", "")
    text = header.delimiter.join(cells)
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so the file is damaged. Copy or save it again")
    for cell in cells:
        lines = cell.splitlines()
        if len(lines) > 1 and (cell in (path, label) or any(_is_data_row(line, directory) for line in lines)):
            raise ValueError(UNCLOSED_QUOTE)
    unnamed_cells = (cell for column, cell in zip(header.columns, cells, strict=False) if not column)
    has_extra_cells = any(cells[len(header.columns) :]) or any(map(_has_image_suffix, unnamed_cells))
    if not path or not label or has_extra_cells:
        raise ValueError(f"expected one path and one label, but found {text[:MAX_QUOTED_CHARACTERS]!r}")
    return path, label


def _find_header(file: TextIO, csv_path: Path) -> CsvHeader:
    """Read up to the header, which determines the delimiter. Title lines may precede it, but rows may not."""
    data_line_number = None
    for line_number, line in enumerate(file, start=1):
        for delimiter in DELIMITERS:
            columns = _normalize_columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if columns.count("path") != 1 or columns.count("label") != 1:
                continue
            if data_line_number is not None:
                raise SistaError(
                    f"{csv_path}, line {data_line_number}: an image is listed above the header, which is "
                    f"line {line_number}. Move the header to line 1."
                )
            return CsvHeader(line_number, delimiter, columns)
        if data_line_number is None and _is_data_row(line, csv_path.parent):
            data_line_number = line_number
    raise SistaError(f"{csv_path} has no header with one 'path' and one 'label' column. Add it as line 1.")


def _normalize_columns(cells: list[str]) -> list[str]:
    return [normalize_name(cell).lower() for cell in cells]


def _is_data_row(line: str, directory: Path) -> bool:
    """Whether `line` has two cells or more, of which one names an image or a file in `directory`."""
    for delimiter in DELIMITERS:
        cells = list(filter(None, (cell.strip().strip('"') for cell in line.split(delimiter))))
        # Path.is_file raises for a name that is too long.
        if len(cells) > 1 and any(_has_image_suffix(cell) or os.path.isfile(directory / cell) for cell in cells):  # noqa: PTH113
            return True
    return False


def _has_image_suffix(cell: str) -> bool:
    return bool(cell) and Path(cell).suffix.lower() in IMAGE_SUFFIXES
