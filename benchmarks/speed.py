"""The stages of the SiSTA paper's recipe on a CPU, against a plain baseline, and their extrapolated total."""

import argparse
import multiprocessing
import statistics
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

from benchmarks.common import print_table
from benchmarks.workloads import PRODUCT_WORKLOADS, SPEC, BaselineWorkload
from sista_edge.options import MethodName, PruneMode
from sista_edge.runtime.adapt.methods import WIDE_PRESET, create_method

SAMPLE_COUNT = create_method(MethodName.SISTA, SPEC).sample_count


class Job(NamedTuple):
    method_name: str  # of a workload
    arguments: tuple[object, ...]
    recipe_count: int  # how often the paper's recipe does this


JOBS = {
    "Fine-tuning step": Job("time_finetuning_step", (), WIDE_PRESET.sista_finetuning.steps),
    "Sample, no pruning": Job("time_sample", (PruneMode.NONE,), 0),
    "Sample, rewind": Job("time_sample", (PruneMode.REWIND,), SAMPLE_COUNT),
    "ResNet-50 training on one image": Job("time_classifier_image", (), WIDE_PRESET.nrc.epochs * SAMPLE_COUNT),
}


@cache
def _get_workload(workload_type: type) -> object:
    return workload_type()


def _run_job(workload_type: type, job: Job) -> float | None:
    method = getattr(_get_workload(workload_type), job.method_name, None)
    return method(*job.arguments) if method else None


def compare_workloads(workloads: Mapping[str, type], round_count: int) -> None:
    """Print a table of `workloads`, which run interleaved, each in its own process."""
    durations = defaultdict(list)
    with ExitStack() as stack:
        spawn_context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn_context)) for name in workloads}
        for job_name, job in [*JOBS.items()] * round_count:
            for name, workload_type in workloads.items():
                if seconds := pools[name].submit(_run_job, workload_type, job).result():
                    durations[job_name, name].append(seconds)
    medians = {key: statistics.median(values) for key, values in durations.items()}

    def format_cell(job_name: str, name: str) -> str:
        if (job_name, name) not in medians:
            return "-"
        seconds = medians[job_name, name]
        references = [medians[job_name, product] for product in PRODUCT_WORKLOADS if (job_name, product) in medians]
        if name in PRODUCT_WORKLOADS or not references:
            return f"{seconds:.3g}"
        return f"{seconds:.3g} ({', '.join(f'{seconds / reference:.1f}x' for reference in references)})"

    def format_total(name: str) -> str:
        if any((job_name, name) not in medians for job_name in JOBS):
            return "-"
        return f"{sum(job.recipe_count * medians[job_name, name] for job_name, job in JOBS.items()):.0f}"

    rows = [[job_name, *(format_cell(job_name, name) for name in workloads)] for job_name in JOBS]
    total_row = ["The paper's recipe, extrapolated", *map(format_total, workloads)]
    print_table(["Seconds", *workloads], [*rows, total_row])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    compare_workloads({**PRODUCT_WORKLOADS, "Plain baseline": BaselineWorkload}, parser.parse_args().rounds)
