"""The results of `bench`, and the measurement of one backend's speed. Torch-free."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sista_edge.runtime.infer.runner import Runner, get_default_batch_size
from sista_edge.runtime.system.host_memory import get_peak_bytes

MIN_SECONDS = 0.5  # for each batch size
MIN_CALL_COUNT = 3


@dataclass(frozen=True)
class StageSpeed:
    stage: str
    seconds: float  # in the brief run
    units: int  # steps or images
    unit_seconds: float
    peak_bytes: int  # of the whole process
    gpu_peak_bytes: int
    full_units: int  # in a default run
    full_seconds: float  # estimated


@dataclass(frozen=True)
class BackendSpeed:
    backend: str
    device: str
    precision: str
    load_seconds: float
    image_seconds: float  # at batch size 1
    batch_size: int
    images_per_second: float  # at `batch_size`
    peak_bytes: int


def measure_backend(open_runner: Callable[[], Runner]) -> BackendSpeed:
    """Time `open_runner`, and the runner that it returns on random images."""
    start_time = time.perf_counter()
    runner = open_runner()
    load_seconds = time.perf_counter() - start_time
    batch_size = get_default_batch_size(runner.spec.preprocessing.size)
    return BackendSpeed(
        backend=runner.backend,
        device=runner.device,
        precision=runner.precision,
        load_seconds=load_seconds,
        image_seconds=_time_batch(runner, 1),
        batch_size=batch_size,
        images_per_second=batch_size / _time_batch(runner, batch_size),
        peak_bytes=get_peak_bytes(),
    )


def _time_batch(runner: Runner, batch_size: int) -> float:
    size = runner.spec.preprocessing.size
    pixels = np.random.default_rng(0).integers(0, 256, (batch_size, size, size, 3), np.uint8)
    runner.compute_logits(pixels)  # warm-up
    durations: list[float] = []
    while len(durations) < MIN_CALL_COUNT or sum(durations) < MIN_SECONDS:
        start_time = time.perf_counter()
        runner.compute_logits(pixels)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)
