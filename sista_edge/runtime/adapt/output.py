"""What an adaptation leaves: its result, the files and manifest of its bundle, its report and its preview."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from sista_edge import __version__
from sista_edge.options import Backend, MethodName, Precision, PruneMode
from sista_edge.progress import SILENT, Stage
from sista_edge.runtime.adapt.content import ContentKind
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.guard import ValidationResult
from sista_edge.runtime.adapt.inputs import InputStatistics
from sista_edge.runtime.adapt.pipeline import Adaptation
from sista_edge.runtime.adapt.plan import AdaptationJob
from sista_edge.runtime.adapt.stage import AdaptationContext
from sista_edge.runtime.adapt.style.filters import FilterStyle
from sista_edge.runtime.adapt.style.inversion import apply_affine_transform
from sista_edge.runtime.bundle.manifest import CLASSIFIER, SOURCE_CLASSIFIER, TARGET_GENERATOR, Manifest
from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.bundle.weights import serialize_network
from sista_edge.runtime.data.augmentation import apply_random_style
from sista_edge.runtime.data.decoding import Pixels
from sista_edge.runtime.data.tensors import resize_images, to_array, to_pixels, to_signed
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.sampler import Sampler, generate_batches
from sista_edge.runtime.report.files import ReportFiles
from sista_edge.runtime.report.page import Report
from sista_edge.runtime.system.profiling import StageRecord

COLUMN_COUNT = 10
MAX_SAMPLE_SIZE = 256
MAX_PATTERN_SIZE = 128

type StageRecords = Mapping[Stage, StageRecord]


@dataclass(frozen=True)
class AdaptationResult:
    out: Path
    model: str
    method: MethodName
    prune: PruneMode
    device: str
    content: ContentKind
    style: tuple[str, ...]  # the operators that match the shot. Empty if the generator was used
    preview: Path
    report: Path
    verified: bool
    seconds: float
    backend: Backend  # of the sampler
    precision: Precision
    images: int  # of the target domain that were read
    unreadable: int  # files that were skipped
    first_error: str | None
    unchanged: bool  # whether the classifier is still the initial one
    kept_source: bool  # whether that is the source classifier
    guard: ValidationResult
    pseudo_labels: tuple[dict[str, int], ...]  # for each epoch of DAPL, the images left after each filter
    notes: tuple[str, ...]

    @property
    def outcome(self) -> str:
        """One or two sentences that say whether the classifier changed, and why not."""
        reason = self.guard.objection
        if self.unchanged:
            summary = "Kept the source classifier" if self.kept_source else "Kept the classifier"
            return f"{summary}: {reason}." if reason else f"{summary}."
        if reason:
            return f"Adapted the classifier. The guard would have refused this result: {reason}."
        return "Adapted the classifier."


def create_result(
    job: AdaptationJob,
    context: AdaptationContext,
    adaptation: Adaptation,
    statistics: InputStatistics,
    files: ReportFiles,
) -> AdaptationResult:
    source = context.networks.classifier
    style = adaptation.domain.style
    return AdaptationResult(
        out=job.out,
        model=job.model,
        method=job.plan.name,
        prune=job.plan.method.prune,
        device=str(source.mean.device),
        content=job.plan.method.content.kind,
        style=style.operator_names if style and context.inputs.shots is not None else (),
        preview=files.preview,
        report=files.report,
        verified=job.export,
        seconds=0,
        backend=context.sampler.backend if context.sampler else Backend.TORCH,
        precision=(context.sampler or source).precision,
        images=statistics.image_count,
        unreadable=statistics.unreadable_count,
        first_error=statistics.first_error,
        unchanged=adaptation.classifier is adaptation.start,
        kept_source=adaptation.classifier is source,
        guard=adaptation.validation,
        pseudo_labels=tuple(selection.count_images() for selection in adaptation.selections),
        notes=(*statistics.notes, *adaptation.notes),
    )


def serialize_weights(source: Classifier, adapted: Classifier, sampler: Sampler | None) -> dict[str, bytes]:
    """Return the weight files that an adaptation adds to a bundle, by name."""
    files = {SOURCE_CLASSIFIER: serialize_network(source), CLASSIFIER: serialize_network(adapted)}
    if sampler and sampler.is_finetuned:
        files[TARGET_GENERATOR] = serialize_network(sampler.target)
    return files


def create_manifest(
    job: AdaptationJob, result: AdaptationResult, adaptation: Adaptation, sampler: Sampler | None, **checksums: str
) -> Manifest:
    """Return the manifest of `job.bundle` with the new classifier, the pruning and a provenance record."""
    dapl_record = {"pseudo_labels": result.pseudo_labels, "notes": adaptation.notes}
    record = {
        "command": "adapt",
        "version": __version__,
        "method": result.method,
        "content": result.content,
        "style": result.style,
        "settings": job.plan.method.to_record(),
        "seed": job.seed,
        "device": torch.device(result.device).type,
        "sampled_with": f"{result.backend} {result.precision}",
        "guard": asdict(result.guard),
        "kept_source": result.kept_source,
        **(dapl_record if job.plan.method.uses_source_labels or adaptation.notes else {}),
        **checksums,
    }
    pruning = sampler.pruning if sampler and sampler.is_finetuned else None
    provenance = (*job.bundle.manifest.provenance, record)
    return replace(job.bundle.manifest, classifier=adaptation.classifier.spec, pruning=pruning, provenance=provenance)


def create_report(
    job: AdaptationJob,
    result: AdaptationResult,
    spec: ClassifierSpec,
    rows: Mapping[str, Pixels],
    records: StageRecords,
) -> Report:
    facts = {
        "Classifier": str(spec),
        "Method": f"{result.method}, prune {result.prune}, seed {job.seed}",
        "Content": result.content.description,
        **({"Style": ", ".join(result.style)} if result.style else {}),
        "Your images": str(result.images),
        "Device": f"{result.device}, sampled with {result.backend} {result.precision}",
    }
    losses = {stage.value: list(map(float, record.losses)) for stage, record in records.items() if record.losses}
    seconds = {stage.value: record.seconds for stage, record in records.items()}
    has_target = job.paths.target is not None
    return Report(result.outcome, facts, result.notes, result.guard, spec.classes, has_target, rows, losses, seconds)


@torch.no_grad()
def render_preview(adaptation: Adaptation, shots: Tensor | None, content_kind: ContentKind) -> dict[str, Pixels]:
    """Return N×H×W×3 rows of images by caption. No row shows or derives from the user's source images."""
    style = adaptation.domain.style
    if sampler := adaptation.sampler:
        rows = _render_generator_rows(sampler, style if isinstance(style, FilterStyle) else None)
    else:
        rows = _render_style_rows(adaptation, shots, content_kind)
    return {caption: to_array(pixels) for caption, pixels in rows.items()}


def _render_style_rows(adaptation: Adaptation, shots: Tensor | None, content_kind: ContentKind) -> dict[str, Tensor]:
    originals = adaptation.domain.content.held_out[:COLUMN_COUNT]
    caption = "Images synthesized from the classifier"
    if content_kind is ContentKind.SOURCE_DATA:
        size = min(originals.shape[-1], MAX_PATTERN_SIZE)
        originals = to_pixels(generate_dead_leaves(COLUMN_COUNT, size, originals.device))
        caption = "Test patterns, in place of your source images"
    rows = {}
    if shots is not None:
        rows["The shot"] = to_pixels(shots[:COLUMN_COUNT])
        if adapter := adaptation.candidate.adapter:
            rows["The shot after the input adapter"] = to_pixels(adapter(shots[:COLUMN_COUNT]).nan_to_num())
    rows[caption] = originals
    styled_caption = "The same in random styles" if shots is None else "The same in the shot's style"
    assert adaptation.domain.style is not None
    return rows | {styled_caption: adaptation.domain.style.apply_to_pixels(originals)}


def _render_generator_rows(sampler: Sampler, style: FilterStyle | None) -> dict[str, Tensor]:
    source = sampler.source
    size = min(source.spec.size, MAX_SAMPLE_SIZE)
    latents = sampler.sample_latents(min(COLUMN_COUNT, 4 * source.spec.batch_size))

    def render_samples(row_sampler: Sampler) -> Tensor:
        return torch.cat(list(generate_batches(row_sampler, latents, size, SILENT, stored_noise=True)))

    originals = render_samples(Sampler(source))
    rows = {}
    if style:
        inversions = style.inversions
        generators = [source]
        caption = "The shot and its inversion"
        if sampler.is_finetuned:
            generators.append(sampler.target)
            caption = "The shot, its inversion, and the fine-tuned generator's copy"
        copies = [apply_affine_transform(network(inversions.codes[:1]), inversions.poses[:1]) for network in generators]
        rows[caption] = to_pixels(torch.cat([style.shots[inversions.shot_indices[:1]], *copies]), size)
    rows["Source samples"] = originals
    if style:
        indices = torch.arange(len(latents), device=latents.device) % len(style.filters)
        filtered = style.filters(resize_images(to_signed(originals), style.filters.size), indices)
        rows["The same through the shot's filters"] = to_pixels(filtered)
    else:
        rows["The same in random styles"] = to_pixels(apply_random_style(to_signed(originals)))
    if sampler.is_finetuned:
        rows["The same from the fine-tuned generator"] = render_samples(Sampler(source, sampler.target))
    if sampler.pruning.mode != PruneMode.NONE:
        rows[f"The same with {sampler.pruning.mode} pruning"] = render_samples(sampler)
    return rows
