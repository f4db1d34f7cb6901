"""The `adapt` command."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from sista_edge import options
from sista_edge.commands.backend_selection import compile_sampler, resolve_adaptation_precision, resolve_sampling_device
from sista_edge.commands.model_resolution import resolve_model
from sista_edge.errors import OutOfMemoryError, UsageError, format_command, translate_memory_errors
from sista_edge.export.classifier_export import export_verified_graph
from sista_edge.export.verification.images import VerificationImages
from sista_edge.options import Backend, ExecutionConfig, MethodName, PathLike, Precision, PruneMode
from sista_edge.progress import Progress, ProgressCallback, Stage
from sista_edge.runtime.adapt import output
from sista_edge.runtime.adapt.inputs import InputPaths, apply_camera_range, open_inputs
from sista_edge.runtime.adapt.memory_estimate import check_memory
from sista_edge.runtime.adapt.output import AdaptationResult
from sista_edge.runtime.adapt.pipeline import run_method
from sista_edge.runtime.adapt.plan import AdaptationJob, create_plan
from sista_edge.runtime.adapt.stage import AdaptationContext, AdaptationInputs, Overrides
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPH, ENCODER, SOURCE_GAN
from sista_edge.runtime.bundle.storage import BUILT_IN, Bundle, check_destination, write_bundle
from sista_edge.runtime.bundle.weights import find_sampler, load_classifier, load_source_networks
from sista_edge.runtime.data.bit_depth import parse_camera_range
from sista_edge.runtime.data.input_sources import Sources
from sista_edge.runtime.infer.onnx_runner import require_onnxruntime
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.report.contact_sheet import render_contact_sheet
from sista_edge.runtime.report.files import SIGNATURE, ReportFiles
from sista_edge.runtime.system.atomic_io import find_existing_parent
from sista_edge.runtime.system.profiling import StageRecorder
from sista_edge.runtime.system.torch_config import use_seed


def adapt(
    shot: Sources = (),
    *,
    target: PathLike | None = None,
    source_data: PathLike | None = None,
    validation: PathLike | None = None,
    model: PathLike | None = None,
    out: PathLike = "adapted",
    method: str | None = None,
    prune: str | None = None,
    seed: int = 0,
    steps: int | None = None,
    samples: int | None = None,
    epochs: int | None = None,
    balanced: bool = False,
    camera_range: str | int | None = None,
    guard: bool = True,
    export: bool = True,
    backend: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> AdaptationResult:
    """Adapt the classifier of `model` to the domain of unlabeled images, and write a bundle to `out`.

    Args:
        shot: One or a few target-domain images: paths, PIL images, or arrays in RGB order.
        target: A directory of many such images, in place of `shot`.
        source_data: Images like those that the classifier was trained on. They need no labels.
        validation: A few labeled target images. They decide in place of the guard's estimate, and train nothing.
        model: A bundle, a timm name, a hub id or a checkpoint. The default is the built-in bundle.
        steps: Of the generator's fine-tuning or, with no generator, of the input adapter's training.
        samples: The number of synthetic images to train on, for `epochs` passes.
        balanced: Whether DAPL may assume that the target's classes are equally common.
        guard: Whether to keep the initial classifier if adaptation does not help.
        backend: Of the generator's sampler, as is `precision`.

    Raises:
        UsageError: An option is invalid, or has no effect on `method`.
        SistaError: An input is unusable, `out` exists without `force`, or the export does not verify.
    """
    start_time = time.perf_counter()
    reporter = Progress.from_callback(progress)
    config = ExecutionConfig.parse(backend, device, precision, options.SAMPLING_PRECISIONS)
    method_name = None if method is None else MethodName.parse("method", method)
    prune_mode = None if prune is None else PruneMode.parse("prune", prune)
    overrides = Overrides(prune=prune_mode, steps=steps, samples=samples, epochs=epochs, balanced=balanced, guard=guard)
    model_name = options.get_model_name(model, BUILT_IN)
    bundle = Bundle.open(resolve_model(model_name, reporter)).require_classifier()
    paths = InputPaths.parse(shot, target, source_data, validation)
    plan = create_plan(bundle, paths, method_name, overrides)
    parsed_range = parse_camera_range(camera_range)
    job = AdaptationJob(str(model_name), bundle, paths, plan, Path(out), config, parsed_range, seed, export, force)
    return replace(run_adaptation(job, reporter), seconds=round(time.perf_counter() - start_time, 1))


def run_adaptation(job: AdaptationJob, progress: Progress) -> AdaptationResult:
    """Check, run and write `job`. The `seconds` of the result are 0."""
    method = job.plan.method
    report_files = _check_job(job)
    device = resolve_sampling_device(job.config)
    precision = resolve_adaptation_precision(job.config, device, job.bundle)
    bundle, camera_notes = apply_camera_range(job.bundle, job.paths, job.camera_range)
    job = replace(job, bundle=bundle)
    recorder = StageRecorder()
    progress = Progress(recorder, *progress.listeners)
    with (
        use_seed(job.seed, device),
        translate_memory_errors("fewer shots or `samples`"),
        open_inputs(job.paths, bundle, method, find_existing_parent(job.out), device, progress) as (inputs, statistics),
    ):
        context = _load_context(job, inputs, device, precision, progress)
        gan_files = bundle.get_stored_files(*SOURCE_GAN)
        adaptation = run_method(method, context)
        # Int8 calibration uses the target generator, so a continuation keeps the earlier one.
        keeps_generator = job.plan.is_continuation or adaptation.classifier is context.adapted_classifier
        sampler = find_sampler(bundle, device) if keeps_generator else adaptation.sampler
        files = output.serialize_weights(context.networks.classifier, adaptation.classifier, sampler)
        with progress.report_stage(Stage.RENDER_PREVIEW):
            preview_rows = output.render_preview(adaptation, inputs.shots, method.content.kind)
            preview = render_contact_sheet([*preview_rows.items()], software=SIGNATURE)
        if job.export:
            with suppress(OutOfMemoryError), translate_memory_errors("`export=False`"):  # the weights are still written
                images = VerificationImages.from_sampler(sampler, adaptation.classifier)
                files[CLASSIFIER_GRAPH] = export_verified_graph(adaptation.classifier, images, progress)

    statistics.notes = camera_notes + statistics.notes
    result = output.create_result(job, context, adaptation, statistics, report_files)
    manifest = output.create_manifest(job, result, adaptation, sampler, **statistics.checksums)
    report = output.create_report(job, result, adaptation.classifier.spec, preview_rows, recorder.finish_records())
    with report_files.stage_contents(preview, report.render_html()):
        write_bundle(job.out, manifest, {**gan_files, **files}, force=job.force)
    if job.export and CLASSIFIER_GRAPH not in files:
        raise OutOfMemoryError(
            f"Memory ran out during the export, so {job.out} was written without {CLASSIFIER_GRAPH}. "
            f"Run: {format_command('export', model=job.out)}"
        )
    return result


def _check_job(job: AdaptationJob) -> ReportFiles:
    """Raise now what would otherwise fail after the work, and return the paths of the report."""
    is_compiled = job.config.backend not in (Backend.AUTO, Backend.TORCH) or job.config.precision is Precision.FP16
    if is_compiled and not job.plan.method.uses_sampler:
        raise UsageError(f"`method={job.plan.name!r}` samples no generator here. Leave out `backend` and `precision`.")
    check_destination(job.out, force=job.force, source=job.bundle)
    report_files = ReportFiles.from_bundle_directory(job.out)
    report_files.check_replaceable()
    if job.export:
        require_onnxruntime(", or pass `export=False`")
    return report_files


def _load_context(
    job: AdaptationJob, inputs: AdaptationInputs, device: torch.device, precision: Precision, progress: Progress
) -> AdaptationContext:
    bundle = job.bundle
    method = job.plan.method
    with progress.report_stage(Stage.LOAD_BUNDLE, f"built-in '{BUILT_IN}'" if bundle.is_built_in else ""):
        networks = load_source_networks(bundle, device, precision)
        with torch.random.fork_rng([]):  # an earlier adaptation must not change a seed's result
            adapted = load_classifier(bundle, device, precision=precision) if bundle.is_adapted else None
        context = AdaptationContext(
            networks, inputs, progress, adapted_classifier=adapted, is_continuation=job.plan.is_continuation
        )
        check_memory(method, context, bundle.get_checksum(ENCODER).bytes if bundle.has_file(ENCODER) else 0)
    if not (networks.generator and method.uses_generator):
        return context
    sampler = Sampler(networks.generator, None, method.get_pruning(networks.generator.spec))
    if method.uses_sampler:  # before the fine-tuning, so that a failed build loses no work
        sampler = compile_sampler(sampler, job.config, progress)
    return replace(context, sampler=sampler)
