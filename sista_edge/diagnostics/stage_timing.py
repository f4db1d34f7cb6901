"""The stages of a default `adapt`, timed on a brief run and extrapolated to their full length."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sista_edge.diagnostics.timing import StageSpeed
from sista_edge.progress import Stage
from sista_edge.runtime.adapt.inputs import InputPaths
from sista_edge.runtime.adapt.methods import Method
from sista_edge.runtime.adapt.plan import AdaptationPlan, create_plan
from sista_edge.runtime.adapt.stage import MIN_HELD_OUT_COUNT, MIN_SAMPLES, Overrides
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.data.domain_shifts import apply_false_color
from sista_edge.runtime.data.pen_digits import draw_digit
from sista_edge.runtime.system.profiling import StageRecord

BRIEF_STEP_COUNT = 4
BRIEF_BATCH_COUNT = 4


def create_timing_inputs() -> InputPaths:
    """Return one synthetic shot. The time of a stage does not depend on what the shot shows."""
    return InputPaths.parse(apply_false_color(draw_digit(3, np.random.default_rng(0))), None, None)


def plan_brief_run(bundle: Bundle) -> tuple[InputPaths, AdaptationPlan, AdaptationPlan]:
    """Return inputs, the default plan of `bundle` for them, and that plan with a few steps per stage."""
    paths = create_timing_inputs()
    full_plan = create_plan(bundle, paths, None, Overrides())
    sample_count = MIN_HELD_OUT_COUNT
    if full_plan.method.uses_generator:
        sample_count = max(MIN_SAMPLES, BRIEF_BATCH_COUNT * bundle.gan.batch_size)
    for epochs in range(1, 1000):
        overrides = Overrides(steps=BRIEF_STEP_COUNT, samples=sample_count, epochs=epochs, guard=False)
        method = full_plan.method.with_overrides(overrides)
        if min(method.learners[0].count_work(sample_count).values()) >= BRIEF_STEP_COUNT:
            break
    return paths, full_plan, replace(full_plan, method=method)


def extrapolate_stages(records: Mapping[Stage, StageRecord], brief: Method, full: Method) -> tuple[StageSpeed, ...]:
    """Scale the `records` of a run of `brief` to the stage lengths of `full`."""
    brief_work = _count_work(brief)
    full_work = _count_work(full)
    speeds = []
    for stage, record in records.items():
        full_units = round(record.unit_count * full_work.get(stage, 1) / brief_work.get(stage, 1))
        speed = StageSpeed(
            stage=stage.value,
            seconds=record.seconds,
            units=record.unit_count,
            unit_seconds=record.unit_seconds,
            peak_bytes=record.peak_bytes,
            gpu_peak_bytes=record.gpu_peak_bytes,
            full_units=full_units,
            full_seconds=record.seconds + (full_units - record.unit_count) * record.unit_seconds,
        )
        speeds.append(speed)
    return tuple(speeds)


def _count_work(method: Method) -> dict[Stage, int]:
    work = {Stage.SAMPLE_HELD_OUT: method.held_out_count}
    for stage in method.stages:
        work |= stage.count_work(method.sample_count)
    return work
