"""Tables of predictions as CSV or JSON Lines: their columns, row formats, writer and reader."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.infer.predictor import Prediction
from sista_edge.runtime.system.atomic_io import check_file_replaceable, replace_atomically

type Row = Mapping[str, Any]
type RowFormat = CsvFormat | JsonLinesFormat

PARTIAL_SUFFIX = ".partial"
FORMULA_PATTERN = re.compile(r"(?![+-]\d+(\.\d+)?$)[=+\-@\t\r]")  # a signed number is not a formula


def get_columns(top_k: int) -> tuple[str, ...]:
    ranked_columns = (f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "confidence"))
    return "path", "label", "confidence", "error", *ranked_columns


def to_row(prediction: Prediction) -> dict[str, Any]:
    row = dict(vars(prediction))
    for rank, (label, confidence) in enumerate((prediction.top or {}).items(), start=1):
        row |= {f"label_{rank}": label, f"confidence_{rank}": confidence}
    return row


def format_csv_record(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)  # with its default CRLF terminator, it quotes cells that contain either CR or LF
    return text.getvalue().removesuffix("\r\n") + "\n"


@dataclass(frozen=True)
class JsonLinesFormat:
    columns: Sequence[str]
    file_prefix = '{"path": '
    header = ""

    def format_row(self, row: Row) -> str:
        return json.dumps({column: row.get(column) for column in self.columns}) + "\n"

    def escape_cell(self, column: str, value: Any) -> Any:
        return value

    def split_records(self, lines: Iterable[str]) -> Iterator[str]:
        return iter(lines)

    def parse_record(self, record: str) -> Row:
        """Raise `ValueError` unless `record` is an object with exactly `columns`."""
        row = json.loads(record)
        if not isinstance(row, dict) or tuple(row) != tuple(self.columns):
            raise ValueError(f"expected the keys {self.columns}")
        return row


@dataclass(frozen=True)
class CsvFormat:
    columns: Sequence[str]
    file_prefix = "path,label,"

    @property
    def header(self) -> str:
        return ",".join(self.columns) + "\n"

    def format_row(self, row: Row) -> str:
        return format_csv_record(self.escape_cell(column, row.get(column)) for column in self.columns)

    def escape_cell(self, column: str, value: Any) -> Any:
        """Prefix a `value` that a spreadsheet would evaluate as a formula. A path remains a valid path."""
        if isinstance(value, str) and FORMULA_PATTERN.match(value):
            return ("./" if column == "path" else "'") + value
        return value

    def split_records(self, lines: Iterable[str]) -> Iterator[str]:
        """Join the `lines` that a quoted cell spans. A record with an unclosed quote has no final LF."""
        record_lines = []
        quote_count = 0
        for line in lines:
            record_lines.append(line)
            quote_count += line.count('"')
            if quote_count % 2 == 0:
                yield "".join(record_lines)
                record_lines = []
        if record_lines:
            yield "".join(record_lines).rstrip("\n")

    def parse_record(self, record: str) -> Row:
        """Raise `ValueError` unless `record` has one cell for each of `columns`."""
        try:
            return dict(zip(self.columns, next(csv.reader([record])), strict=True))
        except csv.Error as error:
            raise ValueError(error) from error


def create_format(out: Path, columns: Sequence[str]) -> RowFormat:
    return CsvFormat(columns) if out.suffix.lower() == ".csv" else JsonLinesFormat(columns)


@dataclass
class TableWriter:
    file: TextIO
    format: RowFormat
    has_new_rows: bool = False

    def write_header(self) -> None:
        self._write_text(self.format.header)

    def write_row(self, row: Row) -> None:
        self._write_text(self.format.format_row(row))
        self.has_new_rows = True

    def flush(self) -> None:
        self._write_text("", flush=True)

    def _write_text(self, text: str, *, flush: bool = False) -> None:
        try:
            print(text, end="", file=self.file, flush=flush)
        except OSError as error:
            error.filename = getattr(self.file, "name", None)  # a failed write does not name its file
            raise


def check_table_path(out: Path, *, force: bool) -> None:
    """Raise `SistaError` unless `out` has the suffix of a row format and may be written."""
    if out.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"`out` must end in .csv or .jsonl, not {out.name}.")
    check_file_replaceable(out, force=force)


@contextmanager
def write_table(out: Path, columns: Sequence[str], *, force: bool) -> Iterator[TableWriter]:
    """Write a table that cannot be resumed. An interrupted run leaves no file."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(out) as temporary, open_table_file(temporary, "w") as file:
        writer = TableWriter(file, create_format(out, columns))
        writer.write_header()
        yield writer
        check_file_replaceable(out, force=force)  # another run may have created it meanwhile


def open_table_file(path: Path, mode: Literal["r", "w", "a"]) -> TextIO:
    # surrogateescape keeps the bytes of a file name that is not UTF-8.
    return path.open(mode, encoding="utf-8", errors="surrogateescape", newline="\n")


def create_resume_error(path: Path, cause: str, *, suggests_force: bool = False) -> SistaError:
    """Return the error for the table at `path`. `cause` is a predicate of which the path is the subject."""
    alternative = ", or start again with `force`" if suggests_force else ""
    return SistaError(f"{path} {cause}, so `resume` cannot continue it. Choose another `out`{alternative}.")


@dataclass
class TableReader:
    """Reads the complete rows of a table, and stops at a truncated last one."""

    path: Path
    format: RowFormat
    complete_bytes: int = 0  # of the header and the rows that have been read

    def __iter__(self) -> Iterator[Row]:
        """Raise `SistaError` at a record that `format` could not have written."""
        self.complete_bytes = 0
        with open_table_file(self.path, "r") as file:
            for index, record in enumerate(self.format.split_records(file)):
                is_truncated = not record.endswith("\n") or "\0" in record  # a power loss leaves zeros
                if is_truncated and self._can_discard(record, index):
                    return
                is_header = bool(self.format.header) and index == 0
                try:
                    if is_truncated or (is_header and record != self.format.header):
                        raise ValueError(record)
                    row = None if is_header else self.format.parse_record(record)
                except (TypeError, ValueError):
                    cause = f"has a row ({index + 1}) that these options do not write"
                    raise create_resume_error(self.path, cause) from None
                self.complete_bytes += len(record.encode(errors="surrogateescape"))
                if row is not None:
                    yield row

    def has_rows(self) -> bool:
        return self.path.exists() and next(iter(self), None) is not None

    def _can_discard(self, truncated_record: str, index: int) -> bool:
        """A finished table may be edited or another program's, so only its last line can be discarded."""
        if self.path.suffix == PARTIAL_SUFFIX:
            return True
        prefix = self.format.file_prefix
        is_prediction_table = index > 0 or prefix.startswith(truncated_record[: len(prefix)])
        return is_prediction_table and "\n" not in truncated_record
