"""Decode the data, identify the run, and train the networks of a plan."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch

from sista_edge.errors import SistaError
from sista_edge.runtime.bundle.manifest import SOURCE_GAN
from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.bundle.weights import serialize_network
from sista_edge.runtime.data.datasets import Example
from sista_edge.runtime.data.image_store import ImageStore, LabeledSet
from sista_edge.runtime.importers.components import BundleComponents, wrap_classifier
from sista_edge.runtime.system.atomic_io import find_existing_parent
from sista_edge.runtime.system.hashing import compute_sha256
from sista_edge.runtime.train.checkpointing import CheckpointedRun
from sista_edge.runtime.train.plan import TrainingPlan
from sista_edge.runtime.train.stages import train_classifier, train_source_gan


def train_networks(plan: TrainingPlan, run: CheckpointedRun) -> tuple[BundleComponents, dict[str, Any]]:
    """Run the stages of `plan` that `run` has not completed. Every rank must call this.

    Return the reused and the trained networks, and the settings and held-out accuracy for the provenance record.
    """
    _check_distribution(plan, run)
    distributed = run.distributed
    classifier = plan.classifier.to(run.device)
    input_size = classifier.spec.preprocessing.size
    shard = plan.split.training_examples[distributed.rank :: distributed.world_size]
    with ExitStack() as stack:
        # Decode every file first, so that an unreadable one fails the run before any training.
        with distributed.propagate_errors():
            size = plan.gan.size if plan.gan else input_size
            data, checksum = stack.enter_context(_decode_examples(shard, classifier.spec, size, run))
            classifier_data = data
            if plan.classifier_schedule and input_size != size:
                classifier_data, _ = stack.enter_context(_decode_examples(shard, classifier.spec, input_size, run))
            held_out_data = None
            if distributed.is_main_process and (examples := plan.split.held_out_examples):
                held_out_data, _ = stack.enter_context(_decode_examples(examples, classifier.spec, input_size, run))
        settings = _record_settings(plan, run, checksum)

        components = plan.reused_components
        if plan.classifier_schedule:
            train_classifier(classifier, classifier_data, plan.classifier_schedule, run)
            components |= wrap_classifier(classifier)
        if plan.gan:
            networks = train_source_gan(plan.gan, data, run)
            contents = dict(zip(SOURCE_GAN, map(serialize_network, networks), strict=True))
            components |= BundleComponents(generator=networks[0], contents=contents)
        accuracy = None
        if held_out_data:
            is_correct = classifier.predict_labels(held_out_data.images) == held_out_data.labels
            accuracy = round(is_correct.double().mean().item(), 4)
    return components, settings | {"held_out_accuracy": accuracy}


def _check_distribution(plan: TrainingPlan, run: CheckpointedRun) -> None:
    """Raise `SistaError` unless all ranks have the same plan and at least one example each."""
    example_count = len(plan.split.training_examples)
    configuration = (example_count, plan.split.class_counts, plan.gan, plan.classifier.spec, plan.effort)
    if any(other != configuration for other in run.distributed.gather_objects(configuration)):
        raise SistaError("The processes have different data or options. Use the same on every machine.")
    if example_count < run.distributed.world_size:
        raise SistaError(
            f"{plan.options.data} has {example_count} training images for {run.distributed.world_size} "
            "processes. Use fewer processes."
        )


@contextmanager
def _decode_examples(
    examples: Sequence[Example], spec: ClassifierSpec, size: int, run: CheckpointedRun
) -> Iterator[tuple[LabeledSet, str]]:
    """Yield `examples` at `size`×`size` with the class indices of `spec`, and their SHA-256 checksum."""
    class_indices = {name: index for index, name in enumerate(spec.classes)}
    labels = torch.tensor([class_indices.get(example.label, -1) for example in examples])
    paths = [example.path for example in examples]
    directory = find_existing_parent(run.settings_path)  # only the main process creates `run.directory`
    with ImageStore.from_paths(paths, spec.preprocessing.with_size(size), directory, run.device, run.progress) as store:
        yield LabeledSet(store, labels.to(run.device)), compute_sha256(labels.numpy().tobytes() + store.digest.digest())


def _record_settings(plan: TrainingPlan, run: CheckpointedRun, shard_checksum: str) -> dict[str, Any]:
    """Store the values that identify `run`, and return those that belong in the manifest."""
    checksums = run.distributed.gather_objects(shard_checksum)
    settings = {
        "effort": plan.effort,
        "seed": plan.options.seed,
        "images": len(plan.split.training_examples),
        "processes": run.distributed.world_size,
        "data_sha256": compute_sha256("".join(checksums).encode()),
    }
    with run.distributed.propagate_errors():
        if run.distributed.is_main_process:
            specs = {"gan": plan.gan and asdict(plan.gan), "classifier": asdict(plan.classifier.spec)}
            initial_checksum = compute_sha256(serialize_network(plan.classifier))
            run.record_settings({**settings, **specs, "start": initial_checksum})
    return settings
