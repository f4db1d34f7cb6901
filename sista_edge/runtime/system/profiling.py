"""The time, losses and peak memory of each stage, recorded from its progress events."""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import SupportsFloat

import torch

from sista_edge.progress import ProgressEvent, Stage
from sista_edge.runtime.system import host_memory
from sista_edge.runtime.system.torch_config import is_cuda


@dataclass
class StageRecord:
    seconds: float = 0.0  # until the next stage starts
    unit_count: int = 0  # steps or images
    peak_bytes: int = 0  # of the whole process
    gpu_peak_bytes: int = 0
    losses: list[SupportsFloat] = field(default_factory=list)
    timestamps: list[tuple[int, float]] = field(default_factory=list)  # completed units and their time

    @property
    def unit_seconds(self) -> float:
        """The median time of one unit, which excludes the warm-up."""
        durations = [
            (end_time - start_time) / (end_count - start_count)
            for (start_count, start_time), (end_count, end_time) in pairwise(self.timestamps)
            if end_count > start_count
        ]
        return statistics.median_low(durations or [0])


class StageRecorder:
    """A progress listener that keeps one `StageRecord` per stage.

    With a `profiled_device`, it also synchronizes that device at each event, and measures each stage's
    peak memory. That resets the peak counters of the process, so only benchmarks pass one.
    """

    def __init__(self, profiled_device: torch.device | None = None) -> None:
        self._measures_memory = profiled_device is not None
        self._gpu = profiled_device if profiled_device and is_cuda(profiled_device) else None
        self._records: dict[Stage, StageRecord] = defaultdict(StageRecord)
        self._stage: Stage | None = None
        self._start_time = 0.0

    def __call__(self, event: ProgressEvent) -> None:
        record = self._records[event.stage]
        if event.loss is not None:
            record.losses.append(event.loss)
            return
        if event.stage is not self._stage:
            self._start_stage(event.stage)
        record.unit_count = event.total
        record.timestamps.append((event.done, self._read_clock()))

    def finish_records(self) -> dict[Stage, StageRecord]:
        """End the current stage, and return the records in order of first occurrence."""
        self._start_stage(None)
        return dict(self._records)

    def _start_stage(self, stage: Stage | None) -> None:
        if self._stage:
            record = self._records[self._stage]
            record.seconds += self._read_clock() - self._start_time
            if self._measures_memory:
                record.peak_bytes = max(record.peak_bytes, host_memory.get_peak_bytes())
            if self._gpu:
                record.gpu_peak_bytes = max(record.gpu_peak_bytes, torch.cuda.max_memory_reserved(self._gpu))
        if self._measures_memory:
            host_memory.reset_peak()
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        self._stage = stage
        self._start_time = self._read_clock()

    def _read_clock(self) -> float:
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
        return time.perf_counter()
