"""Timing and table output that the benchmarks share. Only `time_call` imports PyTorch."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def time_call(function: Callable[[], object], device: str = "cpu") -> float:
    """Return the seconds of one call of `function`, including the work that it queues on `device`."""
    import torch  # a parent that had imported it would pass its memory peak on to `time_command`

    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start_time = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the median of `repeat_count` calls on the CPU, after one warm-up."""
    function()
    return statistics.median(time_call(function) for _ in range(repeat_count))


def time_command(command: Sequence[object], environment: Mapping[str, str] | None = None) -> tuple[float, int]:
    """Return the seconds of `command`, and the peak resident bytes of its largest process."""
    start_time = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=sys.stderr, env={**os.environ, **(environment or {})})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed with wait status {status}.")
    return time.perf_counter() - start_time, 1024 * usage.ru_maxrss


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown one row at a time, so that an interrupted run keeps what it measured."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
