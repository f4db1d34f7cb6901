"""The `train` command."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from sista_edge.commands.backend_selection import resolve_training_precision
from sista_edge.errors import translate_memory_errors
from sista_edge.export.classifier_export import export_verified_graph
from sista_edge.export.verification.images import VerificationImages
from sista_edge.options import TRAINING_PRECISIONS, Backend, ExecutionConfig, PathLike
from sista_edge.progress import SILENT, Progress, ProgressCallback
from sista_edge.runtime.bundle.storage import check_destination
from sista_edge.runtime.data.bit_depth import parse_camera_range
from sista_edge.runtime.infer.onnx_runner import require_onnxruntime
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.torch_config import use_seed
from sista_edge.runtime.train.checkpointing import CheckpointedRun
from sista_edge.runtime.train.distributed import DistributedContext
from sista_edge.runtime.train.output import TrainingResult as TrainingResult
from sista_edge.runtime.train.output import write_source_bundle
from sista_edge.runtime.train.pipeline import train_networks
from sista_edge.runtime.train.plan import TrainingOptions, plan_training


def train(
    data: PathLike,
    *,
    out: PathLike,
    size: int | None = None,
    classifier: PathLike | None = None,
    classifier_size: int | None = None,
    generator: PathLike | None = None,
    gan: bool = True,
    width: int | None = None,
    camera_range: str | int | None = None,
    effort: float | None = None,
    precision: str = "auto",
    seed: int = 0,
    export: bool = True,
    device: str = "auto",
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> TrainingResult:
    """Train a source bundle on `data`, and write it to `out`.

    A `classifier` bundle or a `generator` is reused without training. After an interruption, a call with the
    same arguments resumes from the checkpoints in `<out>.training`.
    """
    start_time = time.perf_counter()
    options = TrainingOptions(
        data=Path(data),
        output_directory=Path(out),
        classifier=classifier,
        classifier_size=classifier_size,
        generator=generator,
        uses_gan=gan,
        gan_size=size,
        gan_width=width,
        camera_range=parse_camera_range(camera_range),
        effort=effort,
        seed=seed,
        force=force,
    )
    config = ExecutionConfig.parse(Backend.TORCH, device, precision, TRAINING_PRECISIONS)
    with translate_memory_errors("a smaller `size`, `width` or `classifier_size`"), ExitStack() as stack:
        distributed = stack.enter_context(DistributedContext.from_environment(config.device))
        stack.enter_context(use_seed(seed, distributed.device))
        with distributed.propagate_errors():
            if distributed.is_main_process:
                check_destination(options.output_directory, force=force)
                if export:
                    require_onnxruntime(", or add `export=False`")
            plan = plan_training(options, distributed.device)
            directory = Path(f"{options.output_directory.absolute()}.training")
            run_precision = resolve_training_precision(config, distributed.device)
            reporter = Progress.from_callback(progress) if distributed.is_main_process else SILENT
            run = CheckpointedRun(directory, distributed, run_precision, reporter, plan.effort)
            if distributed.is_main_process:
                stack.enter_context(run.lock_directory())
        components, record = train_networks(plan, run)
        result = None
        if distributed.is_main_process:
            result = write_source_bundle(components, record, plan, run, _export_graph if export else None, start_time)
        return replace(distributed.broadcast_object(result), rank=distributed.rank)


def _export_graph(classifier: Classifier, sampler: Sampler | None, progress: Progress) -> bytes:
    return export_verified_graph(classifier, VerificationImages.from_sampler(sampler, classifier), progress)
