"""The bundle and the result of a completed training run, with the class coverage of its generator."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sista_edge import __version__
from sista_edge.options import Precision
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPH, SAMPLE_GRID
from sista_edge.runtime.bundle.storage import write_bundle
from sista_edge.runtime.data.tensors import to_array
from sista_edge.runtime.importers.components import BundleComponents
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.sampler import Sampler, generate_batches, get_sample_size
from sista_edge.runtime.report.contact_sheet import render_contact_sheet
from sista_edge.runtime.train.checkpointing import CheckpointedRun
from sista_edge.runtime.train.plan import TrainingPlan

SAMPLE_COUNT = 1000  # at effort 0.1 or more
MIN_SAMPLES_PER_CLASS = 20
# Of a class's frequency in the samples to that in the data. The twins learner's maximum sample weight is 5.
MIN_FREQUENCY_RATIO = 0.2
GRID_SIDE = 10


@dataclass(frozen=True)
class TrainingResult:
    """The field names are the keys of the JSON output of `train`."""

    out: Path
    images: int
    classes: tuple[str, ...]
    held_out_images: int
    held_out_accuracy: float | None  # None with no labels, or with fewer than 10 images
    sample_shares: dict[str, float]  # the fraction of generated images that is predicted as each class
    covers_every_class: bool
    missing_classes: tuple[str, ...]  # generated at no more than a fifth of their frequency in the data
    sample_grid: Path | None  # None with no generator
    device: str
    precision: Precision
    processes: int
    seconds: float
    notes: tuple[str, ...]
    rank: int = 0  # of this process under torchrun. Only rank 0 writes the bundle


def write_source_bundle(
    components: BundleComponents,
    record: Mapping[str, Any],
    plan: TrainingPlan,
    run: CheckpointedRun,
    export_graph: Callable[[Classifier, Sampler | None, Progress], bytes] | None,
    start_time: float,
) -> TrainingResult:
    """Write the `components` and `record` of `train_networks`, with the ONNX graph from `export_graph` if given.

    `start_time` is a value of `time.perf_counter`.
    """
    contents = dict(components.contents)
    sampler = Sampler(components.generator.to(run.device)) if components.generator else None
    class_fractions: dict[str, float] = {}
    if sampler:
        class_fractions, contents[SAMPLE_GRID] = _measure_class_coverage(sampler, plan, run.progress)
    if export_graph:
        contents[CLASSIFIER_GRAPH] = export_graph(plan.classifier, sampler, run.progress)
    counts = plan.split.class_counts or Counter(class_fractions.keys())  # unlabeled data has a uniform prior
    min_fractions = {name: MIN_FREQUENCY_RATIO * counts[name] / counts.total() for name in class_fractions}
    missing_classes = tuple(name for name, fraction in class_fractions.items() if fraction <= min_fractions[name])
    provenance = {"command": "train", "version": __version__, "device": run.device.type, "precision": run.precision}
    manifest = components.create_manifest({**provenance, **record, "missing_classes": missing_classes})
    output_directory = plan.options.output_directory
    write_bundle(output_directory, manifest, contents, force=plan.options.force)
    return TrainingResult(
        out=output_directory,
        images=plan.split.class_counts.total() or len(plan.split.training_examples),
        classes=tuple(plan.classifier.spec.classes),
        held_out_images=len(plan.split.held_out_examples),
        held_out_accuracy=record["held_out_accuracy"],
        sample_shares=class_fractions,
        covers_every_class=sampler is not None and not missing_classes,
        missing_classes=missing_classes,
        sample_grid=output_directory / SAMPLE_GRID if sampler else None,
        device=str(run.device),
        precision=run.precision,
        processes=run.distributed.world_size,
        seconds=round(time.perf_counter() - start_time, 1),
        notes=components.notes,
    )


@torch.no_grad()
def _measure_class_coverage(sampler: Sampler, plan: TrainingPlan, progress: Progress) -> tuple[dict[str, float], bytes]:
    """Return the fraction of random samples that is predicted as each class, and a PNG of the first `GRID_SIDE`²."""
    classes = plan.classifier.spec.classes
    size = get_sample_size(sampler.target.spec, plan.classifier.spec)
    sample_count = max(MIN_SAMPLES_PER_CLASS * len(classes), round(SAMPLE_COUNT * min(1, 10 * plan.effort)))
    latents = sampler.sample_latents(sample_count)
    label_counts: Counter[int] = Counter()
    grid_images: list[torch.Tensor] = []
    for batch in generate_batches(sampler, latents, size, progress, stage=Stage.MEASURE_COVERAGE):
        label_counts.update(plan.classifier.predict_labels(batch).tolist())
        grid_images += batch[: GRID_SIDE**2 - len(grid_images)]
    rows = [("", to_array(row)) for row in torch.stack(grid_images).split(GRID_SIDE)]
    class_fractions = {name: label_counts[index] / sample_count for index, name in enumerate(classes)}
    return class_fractions, render_contact_sheet(rows, min(128, max(64, size)))
