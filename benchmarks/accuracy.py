"""Accuracy of every method on every 32×32 task. The same command resumes an interrupted run."""

import argparse
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.tables import SHOT_TABLES
from benchmarks.target_set_tables import TARGET_SET_TABLES
from benchmarks.tasks import Directories
from benchmarks.trials import Trial

TABLES = SHOT_TABLES | TARGET_SET_TABLES


def run_trials(trials: Sequence[Trial], directories: Directories) -> None:
    torch.set_num_threads(1)
    for trial in trials:
        accuracy = trial.get_accuracy(directories)
        print(f"{trial.task}; {trial.column.name}; trial {trial.index}: {accuracy:.1f}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="directory of .npz digit sets")
    parser.add_argument("celeba", type=Path, help="directory with dataset/*.jpg and list_attr_celeba.txt")
    parser.add_argument("work", type=Path, help="stores the source bundles and the results")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--jobs", type=int, default=2, help="processes, of one thread each")
    options = parser.parse_args()
    directories = Directories(options.digits, options.celeba, options.work)
    tables = [TABLES[name] for name in options.tables]

    trials_by_shot = defaultdict(list)  # each group runs in one process, and shares its style models
    for table in tables:
        for trial in table.list_trials():
            task = trial.task
            task.get_bundle(directories)  # trained here, so that no two jobs train the same one
            if not trial.get_result_path(directories).exists():
                trials_by_shot[task.is_digits and task.model, task.domain, trial.index].append(trial)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(run_trials, directories=directories), trials_by_shot.values()))

    for table in tables:
        table.printer(table, directories)
        print()


if __name__ == "__main__":
    main()
