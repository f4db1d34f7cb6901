"""Progress on stderr: bars on a terminal, and periodic plain lines elsewhere."""

import csv
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from sista_edge.progress import ProgressCallback

LINE_INTERVAL_SECONDS = 30
FIRST_ESTIMATE_SECONDS = 5
ERROR_COLUMN_INDEX = 3


def print_to_stderr(line: str) -> None:
    with suppress(OSError):  # a log on a full disk must not abort the command
        print(line, file=sys.stderr, flush=True)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    if not sys.stderr.isatty():
        yield ProgressLog()
        return
    from rich import console, progress  # slow to import, and a scripted run does not need it

    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn())
    counters = (progress.MofNCompleteColumn(), progress.TimeRemainingColumn(elapsed_when_finished=True))
    bars = progress.Progress(*columns, *counters, console=console.Console(stderr=True), redirect_stdout=False)
    tasks: dict[str, progress.TaskID] = {}

    def update_bar(label: str, done: int, total: int) -> None:
        if label not in tasks:
            tasks[label] = bars.add_task(label, total=total or None, completed=done)
        bars.update(tasks[label], completed=done, total=total or None)

    with bars:
        yield update_bar


class ProgressLog:
    """Prints a line when a stage starts, after `FIRST_ESTIMATE_SECONDS`, and then at intervals."""

    label: str | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if label != self.label:
            self.label = label
            self.start_time = now
            self.start_count = done
            self.next_line_time = now + FIRST_ESTIMATE_SECONDS
        elif now >= self.next_line_time:
            self.next_line_time = now + LINE_INTERVAL_SECONDS
        else:
            return
        line = f"{label}: {done}/{total}" if total else f"{label}: {done}"
        if self.start_count < done < total:
            remaining_seconds = (now - self.start_time) * (total - done) / (done - self.start_count)
            line += f", {timedelta(seconds=math.ceil(remaining_seconds))} remaining"
        print_to_stderr(line)


class RowStream:
    """Stdout for rows. Progress is logged only until the first write, so that the two never interleave."""

    name = "<stdout>"

    def __init__(self, render_error: Callable[[str], str] = str) -> None:
        self._render_error = render_error
        self._log: ProgressLog | None = ProgressLog()

    def report_progress(self, label: str, done: int, total: int) -> None:
        if self._log:
            self._log(label, done, total)

    def write(self, text: str) -> int:
        """Write one CSV row, with `render_error` applied to its `error` cell."""
        self._log = None
        if "`" in text:
            from sista_edge.runtime.infer.tables import format_csv_record  # imports NumPy, which --help avoids

            with suppress(csv.Error):  # a cell exceeds the reader's size limit
                cells = next(csv.reader([text]))
                cells[ERROR_COLUMN_INDEX] = self._render_error(cells[ERROR_COLUMN_INDEX])
                text = format_csv_record(cells)
        return sys.stdout.write(text)

    def flush(self) -> None:
        sys.stdout.flush()
