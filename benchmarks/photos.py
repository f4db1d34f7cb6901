"""Accuracy on photographs, faces and digits, and the errors of the guard. The same command resumes a run."""

import argparse
import multiprocessing
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path
from statistics import mean

import numpy as np
import torch

from benchmarks.common import print_table
from benchmarks.photo_columns import COLUMNS
from benchmarks.photo_tasks import PhotoTask, list_imagenet_tasks, list_pacs_camera_tasks, list_pacs_tasks
from benchmarks.photo_trials import Trial
from benchmarks.small_image_tasks import list_digit_tasks, list_face_tasks
from sista_edge.runtime.system.host_memory import retain_freed_memory

ONE_SHOT = "one-shot"
MAX_LOSS = 2.0  # in points, on either domain. A result that loses more is harmful
MIN_GAIN = 5.0


def list_trials(task: PhotoTask, column_name: str, options: argparse.Namespace) -> list[Trial]:
    """Return no trial for a column that does not apply to `task`."""
    column = COLUMNS[column_name]
    if not column.applies_to(task):
        return []
    count = options.shots if column.is_repeated else 1
    return [Trial(task, column_name, index, options.work_directory / "results") for index in range(count)]


@retain_freed_memory()
def run_trial(trial: Trial) -> None:
    torch.set_num_threads(1)
    print(trial.task.name, trial.column_name, trial.index, trial.load_result(), file=sys.stderr)


def format_row(name: str, tasks: Sequence[PhotoTask], options: argparse.Namespace) -> list[str]:
    """Return the means over `tasks`. The last two cells are those of one shot."""

    def average_field(column_name: str, field: str, reduce: object = mean) -> float:
        groups = (list_trials(task, column_name, options) for task in tasks)
        return mean(reduce(getattr(trial.load_result(), field) for trial in trials) for trials in groups)

    cells = [name]
    for column_name in options.columns:
        is_applicable = bool(list_trials(tasks[0], column_name, options))
        cells.append(f"{average_field(column_name, 'accuracy'):.1f}" if is_applicable else "")
        if column_name == ONE_SHOT and options.shots > 1:
            cells[-1] += f" ({average_field(column_name, 'accuracy', min):.1f})"
    before, after = (average_field(column_name, "source_accuracy") for column_name in ("source", ONE_SHOT))
    return [*cells, f"{before:.1f} → {after:.1f}", f"{average_field(ONE_SHOT, 'calibration_error'):.2f}"]


def print_guard_table(trials: Sequence[Trial]) -> None:
    """Count the guard's decisions by column, and list the wrong ones."""
    rows = {}
    errors = []
    for trial in trials:
        result = trial.load_result()
        if result.guard is None:
            continue
        target_gain, source_gain = result.candidate_gains
        is_accepted = result.guard["objection"] is None
        is_harmful = min(target_gain, source_gain) < -MAX_LOSS
        is_useful = target_gain > MIN_GAIN and source_gain >= -MAX_LOSS
        counts = [1, is_harmful, is_harmful and is_accepted, is_useful, is_useful and not is_accepted]
        for name in (trial.column_name, "**All**"):
            rows[name] = rows.get(name, 0) + np.array(counts, int)
        if counts[2] or counts[4]:
            errors.append(f"{trial.task.name}, {trial.column_name}: {target_gain:+.1f}, source {source_gain:+.1f}")
    header = ["Column", "Trials", "Harmful", "Of those, accepted", "Useful", "Of those, refused"]
    names = sorted(rows, key="**All**".__eq__)
    print_table(header, [[name, *map(str, rows[name])] for name in names])
    print("", *errors, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="stores the source bundles and the results")
    parser.add_argument("--pacs", type=Path, help="has photo/, sketch/ and the other PACS domains")
    parser.add_argument("--pacs-shifts", action="store_true", help="adds PACS photos under camera shifts")
    parser.add_argument("--imagenet", type=Path, help="the output of benchmarks.corrupt_photos")
    parser.add_argument("--celeba", type=Path, help="has dataset/*.jpg and list_attr_celeba.txt")
    parser.add_argument("--digits", type=Path, help="has the .npz digit sets")
    parser.add_argument("--tasks", default="", help="a regular expression that selects tasks by name")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--shots", type=int, default=3, help="trials per task, of one shot each")
    parser.add_argument("--images", type=int, default=500, help="the number scored in each domain of photographs")
    parser.add_argument("--jobs", type=int, default=2, help="processes, of one thread each")
    options = parser.parse_args()
    options.work_directory.mkdir(parents=True, exist_ok=True)
    tasks = []
    if options.pacs:
        tasks += list_pacs_tasks(options.pacs, options.images, options.work_directory)
    if options.pacs and options.pacs_shifts:
        tasks += list_pacs_camera_tasks(options.pacs, options.images, options.work_directory)
    if options.imagenet:
        tasks += list_imagenet_tasks(options.imagenet, options.images, options.work_directory)
    if options.celeba:
        tasks += list_face_tasks(options.celeba, options.work_directory)
    if options.digits:
        tasks += list_digit_tasks(options.digits, options.work_directory)
    tasks = [task for task in tasks if re.search(options.tasks, task.name)]
    trials = [trial for name in options.columns for task in tasks for trial in list_trials(task, name, options)]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run_trial, [trial for trial in trials if not trial.result_path.exists()]))

    for group_name, members in groupby(tasks, lambda task: task.group):
        group = list(members)
        rows = [format_row(task.domain, [task], options) for task in group]
        header = [group_name, *options.columns, "Source domain", "Calibration error"]
        print_table(header, [*rows, format_row("**Mean**", group, options)])
        print()
    print_guard_table(trials)


if __name__ == "__main__":
    main()
