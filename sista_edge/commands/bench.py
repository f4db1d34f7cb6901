"""The `bench` command. Run as a module, it times one backend and prints the result as JSON."""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from sista_edge.commands.backend_selection import open_runner, resolve_sampling_device
from sista_edge.diagnostics.timing import BackendSpeed, StageSpeed, measure_backend
from sista_edge.errors import BackendError, SistaError, format_command
from sista_edge.export.tensorrt.classifier_engine import get_classifier_cache_entry
from sista_edge.options import Backend, ExecutionConfig, PathLike, Precision, get_model_name
from sista_edge.progress import Progress, ProgressCallback, Stage
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.system.devices import find_gpu
from sista_edge.runtime.system.subprocesses import run_module


@dataclass(frozen=True)
class BenchmarkResult:
    backends: tuple[BackendSpeed, ...]
    stages: tuple[StageSpeed, ...]
    adapt_seconds: float | None  # the estimate for a default run
    skipped: dict[str, str]  # each backend that was not timed, and why


def bench(
    *,
    model: PathLike | None = None,
    backend: str = "auto",
    precision: str = "auto",
    stages: bool = True,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> BenchmarkResult:
    """Time the bundle `model`: prediction on each ready backend and, with `stages`, a brief `adapt`.

    No file is kept. Raise `BackendError` if an explicit `backend` fails, or if every backend does.
    """
    reporter = Progress.from_callback(progress)
    config = ExecutionConfig.parse(backend, device, precision)
    bundle = Bundle.open(get_model_name(model)).require_classifier()
    run_configs = list(_list_run_configs(bundle, config))
    backend_speeds = []
    skipped = {}
    for index in reporter.track_range(Stage.TIME_BACKENDS, len(run_configs)):
        run_config = run_configs[index]
        try:
            backend_speeds.append(_time_backend(bundle, run_config))
        except BackendError as error:
            if config.backend is not Backend.AUTO:
                raise
            skipped[f"{run_config.backend} ({run_config.device}) in {run_config.precision}"] = str(error)
    if not backend_speeds:
        raise BackendError(next(iter(skipped.values())))
    if not bundle.precisions:
        command = format_command("export", model=bundle.directory)
        skipped[Backend.ONNXRUNTIME.value] = f"Nothing is exported. Run: {command}"
    stage_speeds = _time_stages(bundle, config, reporter) if stages else ()
    adapt_seconds = sum(speed.full_seconds for speed in stage_speeds) or None
    return BenchmarkResult(tuple(backend_speeds), stage_speeds, adapt_seconds, skipped)


def _list_run_configs(bundle: Bundle, config: ExecutionConfig) -> Iterator[ExecutionConfig]:
    """An explicit backend or precision is tried even if it is not ready, so that its error says why."""
    is_auto_precision = config.precision is Precision.AUTO
    precisions = bundle.precisions if is_auto_precision else [config.precision]
    if config.backend is Backend.TORCH:
        yield replace(config, precision=Precision.FP32) if is_auto_precision else config
    elif config.backend is not Backend.AUTO:
        yield from (replace(config, precision=precision) for precision in precisions or [Precision.FP32])
    else:
        if config.precision in (Precision.AUTO, Precision.FP32):
            yield ExecutionConfig(Backend.TORCH, config.device, Precision.FP32)
        yield from (ExecutionConfig(Backend.ONNXRUNTIME, config.device, precision) for precision in precisions)
        gpu = find_gpu(config.device)
        for precision in precisions:
            if gpu and get_classifier_cache_entry(bundle, precision, gpu).was_built:
                yield ExecutionConfig(Backend.TENSORRT, config.device, precision)


def _time_backend(bundle: Bundle, config: ExecutionConfig) -> BackendSpeed:
    """Measure in a subprocess, so that the peak memory is that of this backend alone."""
    lines: list[str] = []
    argument = json.dumps([str(bundle.directory.resolve()), config.backend, str(config.device), config.precision])
    if failure := run_module(__name__, argument, lines.append):
        raise BackendError(f"{failure}.")
    return BackendSpeed(**json.loads(lines[-1]))


def _time_stages(bundle: Bundle, config: ExecutionConfig, progress: Progress) -> tuple[StageSpeed, ...]:
    # These import PyTorch, which must stay out of the subprocess that times ONNX Runtime.
    from sista_edge.commands.adapt import run_adaptation
    from sista_edge.diagnostics.stage_timing import extrapolate_stages, plan_brief_run
    from sista_edge.runtime.adapt.plan import AdaptationJob
    from sista_edge.runtime.system.profiling import StageRecorder

    paths, full_plan, brief_plan = plan_brief_run(bundle)
    job_config = ExecutionConfig(config.backend if full_plan.method.uses_generator else Backend.AUTO, config.device)
    recorder = StageRecorder(resolve_sampling_device(job_config))
    can_export = find_spec("onnxruntime") is not None
    with tempfile.TemporaryDirectory() as directory:
        job = AdaptationJob(str(bundle.directory), bundle, paths, brief_plan, Path(directory, "out"), job_config)
        run_adaptation(replace(job, export=can_export), Progress(recorder, *progress.listeners))
        return extrapolate_stages(recorder.finish_records(), brief_plan.method, full_plan.method)


if __name__ == "__main__":
    model_path, *options = json.loads(sys.argv[1])
    try:
        print(json.dumps(asdict(measure_backend(partial(open_runner, model_path, ExecutionConfig.parse(*options))))))
    except SistaError as error:
        sys.exit(str(error))
