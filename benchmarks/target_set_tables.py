"""The accuracy benchmark's tables for a whole set of target images."""

from dataclasses import replace
from functools import partial
from statistics import mean

from benchmarks.common import print_table
from benchmarks.tables import Table, print_by_task
from benchmarks.target_set_trials import TargetSetColumn, TargetSetTask, TargetSetTrial
from benchmarks.tasks import Directories
from benchmarks.trials import METHODS
from sista_edge.options import MethodName
from sista_edge.runtime.adapt.learners import Identity
from sista_edge.runtime.adapt.learners.dapl import Dapl
from sista_edge.runtime.adapt.learners.pseudo_labels import FILTERS

SMALL_SHIFT_TASKS = [TargetSetTask("MNIST", "USPS"), TargetSetTask("USPS", "MNIST"), TargetSetTask("SVHN", "MNIST")]
LARGE_SHIFT_TASKS = [TargetSetTask("MNIST", "SVHN"), TargetSetTask("MNIST", "MNIST-M")]
OTHER_TASKS = [
    TargetSetTask("MNIST", "USPS", is_imbalanced=True),
    TargetSetTask("Smiling", "B"),
    TargetSetTask("Mouth_Slightly_Open", "C"),
    TargetSetTask("Male", "A", is_imbalanced=True),
]

SOURCE = TargetSetColumn("Source", trial_count=1)
ONE_SHOT = TargetSetColumn("One shot", shot_count=1)
NRC = TargetSetColumn("`nrc`", METHODS[MethodName.NRC], trial_count=1, max_image_count=3000)
DAPL_WITH_SOURCE = TargetSetColumn("`dapl --source-data`", METHODS[MethodName.DAPL], has_source_data=True)
DAPL_WITH_REPLAY = TargetSetColumn("`dapl`", METHODS[MethodName.DAPL])
DAPL_AFTER_SHOT = replace(DAPL_WITH_SOURCE, name="One shot, then that", shot_count=1)
DEFAULT = TargetSetColumn("**Default**", METHODS[MethodName.TWINS_DAPL])


def _create_filter_ablation(column: TargetSetColumn) -> list[TargetSetColumn]:
    confident, conforming, consistent = FILTERS
    return [
        replace(
            column,
            name=", ".join(filters).capitalize(),
            method=replace(column.method, learners=(Identity(), Dapl(filters=filters))),
            is_guarded=False,
        )
        for filters in ((confident,), (confident, conforming), (confident, consistent), FILTERS)
    ]


def _print_filter_precision(table: Table, directories: Directories) -> None:
    (task,) = table.tasks
    mask_names = ("scheduled", *FILTERS)
    rows = []
    for column in table.columns:
        results = [trial.load_result(directories) for trial in table.list_cell_trials(task, column)]
        cells = dict.fromkeys(mask_names, "")
        for name in results[0].pseudo_labels:
            remaining, correct = map(mean, zip(*(result.pseudo_labels[name] for result in results), strict=True))
            cells[name] = f"{correct:.1f} ({remaining:.0f}%)"
        rows.append([column.name, f"{mean(result.adapted for result in results):.1f}", *cells.values()])
    print_table([str(task), "Accuracy", *map(str.capitalize, mask_names)], rows)


_create_table = partial(Table, printer=print_by_task, trial_type=TargetSetTrial)
TARGET_SET_TABLES = {
    "dapl": _create_table(SMALL_SHIFT_TASKS, [SOURCE, NRC, DAPL_WITH_SOURCE, DAPL_WITH_REPLAY, DEFAULT]),
    "chain": _create_table(LARGE_SHIFT_TASKS, [SOURCE, NRC, ONE_SHOT, DAPL_WITH_SOURCE, DAPL_AFTER_SHOT, DEFAULT]),
    "filters": _create_table(
        SMALL_SHIFT_TASKS[2:], _create_filter_ablation(DAPL_WITH_SOURCE), printer=_print_filter_precision
    ),
    "chained-filters": _create_table(
        LARGE_SHIFT_TASKS[:1], _create_filter_ablation(DAPL_AFTER_SHOT), printer=_print_filter_precision
    ),
    "other-folders": _create_table(
        OTHER_TASKS, [replace(column, trial_count=1) for column in (SOURCE, NRC, DAPL_WITH_REPLAY, DEFAULT)]
    ),
}
