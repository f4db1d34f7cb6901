"""The accuracy benchmark's one-shot tables, as docs/benchmarks.md shows them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from benchmarks.common import print_table
from benchmarks.tasks import CAMERA_TASKS, DIGIT_TASKS, HARM_TASKS, PAPER_TASKS, Directories, Task
from benchmarks.trials import METHODS, Column, Trial
from sista_edge.options import MethodName, PruneMode

TWINS = METHODS[MethodName.TWINS]
SOURCE = Column("Source", trial_count=1)
DEFAULT = Column("**Default**", TWINS, is_guarded=True)
BASELINES = [
    Column("`bn`", METHODS[MethodName.BATCH_NORM]),
    Column("MEMO AugMix", memo_augmentation="augmix", trial_count=1),
    Column("MEMO RandConv", memo_augmentation="randconv", trial_count=1),
    *(Column(f"SiSTA {mode}", replace(METHODS[MethodName.SISTA], prune=mode)) for mode in PruneMode),
]
NO_SHOT = Column("`noshot`", METHODS[MethodName.NO_SHOT], shot_count=0, trial_count=1)
ORACLE = Column("Oracle", METHODS[MethodName.NRC], shot_count=0, trial_count=1)


@dataclass(frozen=True)
class Table:
    tasks: Sequence[Task]
    columns: Sequence[Column]
    printer: Callable[["Table", Directories], None]
    trial_type: type[Trial] = Trial

    def list_trials(self) -> list[Trial]:
        return [
            trial for task in self.tasks for column in self.columns for trial in self.list_cell_trials(task, column)
        ]

    def list_cell_trials(self, task: Task, column: Column) -> list[Trial]:
        return [self.trial_type(task, column, index) for index in range(column.trial_count)]

    def get_accuracies(self, task: Task, column: Column, directories: Directories) -> list[float]:
        return [trial.get_accuracy(directories) for trial in self.list_cell_trials(task, column)]

    def format_cell(self, task: Task, column: Column, directories: Directories) -> str:
        accuracies = self.get_accuracies(task, column, directories)
        return f"{mean(accuracies):.1f}" + (f" ({min(accuracies):.1f})" if len(accuracies) > 1 else "")

    def format_mean(self, tasks: Sequence[Task], column: Column, directories: Directories) -> str:
        return f"{mean(mean(self.get_accuracies(task, column, directories)) for task in tasks):.1f}"


def print_by_task(table: Table, directories: Directories, groups: Mapping[str, Sequence[Task]] | None = None) -> None:
    """Print one row per task, then one with the mean of each of `groups`."""
    rows = [[task, *(table.format_cell(task, column, directories) for column in table.columns)] for task in table.tasks]
    for name, tasks in (groups or {}).items():
        rows.append([f"**{name}**", *(table.format_mean(tasks, column, directories) for column in table.columns)])
    print_table(["Task", *(column.name for column in table.columns)], rows)


def _print_with_group_means(table: Table, directories: Directories) -> None:
    groups = {
        "Faces A, B, C": PAPER_TASKS,
        "All faces": PAPER_TASKS + CAMERA_TASKS,
        "Digits": DIGIT_TASKS,
        "All": table.tasks,
    }
    print_by_task(table, directories, groups)


def _print_by_column(table: Table, directories: Directories) -> None:
    groups = [*([task] for task in table.tasks), table.tasks]
    rows = (
        [column.name, *(table.format_mean(tasks, column, directories) for tasks in groups)] for column in table.columns
    )
    print_table(["Variant", *map(str, table.tasks), "Mean"], rows)


def _print_guard_estimates(table: Table, directories: Directories) -> None:
    """Print the guard's estimates beside the true accuracies, for trials grouped by estimated gain."""
    results = [trial.load_result(directories) for trial in table.list_trials()]
    rows = []
    for low, high in ((-100, 4), (4, 10), (10, 25), (25, 50), (50, 100)):
        group = [result for result in results if low <= result.estimate_after - result.estimate_before < high]
        if not group:
            continue
        gains = [result.adapted - result.source for result in group]
        means = {
            name: mean(getattr(result, name) for result in group)
            for name in ("estimate_before", "estimate_after", "source", "adapted")
        }
        row = [
            f"{low} to {high}" if low > 0 else f"Under {high}",
            len(group),
            f"{means['estimate_before']:.0f} → {means['estimate_after']:.0f}",
            f"{means['source']:.0f} → {means['adapted']:.0f}",
            f"{min(gains):+.1f} to {max(gains):+.1f}",
        ]
        rows.append(row)
    print_table(["Estimated gain", "Trials", "Mean estimate", "Mean true accuracy", "True gain"], rows)


def _create_twins_variant(name: str, **changes: Any) -> Column:
    return Column(name, replace(TWINS, learners=(replace(TWINS.learners[0], **changes),)))


ABLATION_TASKS = [Task("Smiling", "B"), Task("digits", "MNIST-M")]
ABLATION_COLUMNS = [
    replace(DEFAULT, is_guarded=False),
    _create_twins_variant("Filters in place of the fine-tuned generator", styled_count=22, generated_count=0),
    _create_twins_variant("The fine-tuned generator in place of the filters", styled_count=0, generated_count=22),
    Column("`--prune none`", replace(TWINS, prune=PruneMode.NONE)),
    _create_twins_variant("No random styles or palettes", random_style_count=0, styled_count=28, palette_fraction=0),
    NO_SHOT,
    Column("Five shots", TWINS, shot_count=5),
]
SHIFT_TASKS = PAPER_TASKS + CAMERA_TASKS + DIGIT_TASKS
SHOT_TABLES = {
    "accuracy": Table(SHIFT_TASKS, [SOURCE, *BASELINES, NO_SHOT, DEFAULT, ORACLE], _print_with_group_means),
    "harm": Table(
        HARM_TASKS, [SOURCE, DEFAULT, replace(DEFAULT, name="`--no-guard`", is_guarded=False)], print_by_task
    ),
    "guard": Table(SHIFT_TASKS + HARM_TASKS, [DEFAULT], _print_guard_estimates),
    "ablation": Table(ABLATION_TASKS, ABLATION_COLUMNS, _print_by_column),
}
