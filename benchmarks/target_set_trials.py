"""Accuracy trials with a target set: adapt on a domain's train split, and score its test split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from benchmarks.datasets import LabeledArrays, load_digits, load_faces
from benchmarks.source_bundles import ensure_digit_bundle
from benchmarks.tasks import Directories, Task, apply_shift, make_imbalanced
from benchmarks.trials import METHODS, Column, Trial, TrialResult, create_context, load_networks, measure_accuracy
from sista_edge.options import MethodName
from sista_edge.runtime.adapt.inputs import LABELED_SOURCE_IMAGE_COUNT, TARGET_SHOT_COUNT
from sista_edge.runtime.adapt.learners.pseudo_labels import Selection
from sista_edge.runtime.adapt.pipeline import run_method
from sista_edge.runtime.adapt.stage import AdaptationInputs
from sista_edge.runtime.bundle.storage import BUILT_IN
from sista_edge.runtime.data.image_store import LabeledSet
from sista_edge.runtime.data.tensors import to_signed, to_tensor
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.system.torch_config import CPU

DIGIT_SETS = ("MNIST", "USPS", "SVHN")


@dataclass(frozen=True)
class TargetSetTask(Task):
    """`model` is one of `DIGIT_SETS`, or a face attribute."""

    def __str__(self) -> str:
        return super().__str__().replace(", ", "→", 1) if self.is_digits else super().__str__()

    @property
    def is_digits(self) -> bool:
        return self.model in DIGIT_SETS

    def get_bundle(self, directories: Directories) -> str | Path:
        if not self.is_digits:
            return super().get_bundle(directories)
        if self.model == "MNIST":
            return BUILT_IN
        return ensure_digit_bundle(directories.digits, self.model, directories.work / "bundles")

    def load_target_set(self, directories: Directories) -> LabeledArrays:
        """Its labels only score the pseudo labels."""
        if self.is_digits:
            return self._apply_imbalance(_load_digit_split(self.domain, "train", directories))
        faces = load_faces(directories.celeba, "val", self.model)
        return self._apply_imbalance(apply_shift(faces, self.domain, f"faces-val-{self.domain}", directories))

    def load_test_set(self, directories: Directories) -> LabeledArrays:
        if self.is_digits:
            return self._apply_imbalance(_load_digit_split(self.domain, "test", directories))
        return super().load_test_set(directories)

    def _apply_imbalance(self, data: LabeledArrays) -> LabeledArrays:
        return _shuffle_examples(make_imbalanced(data)) if self.is_imbalanced else data


@dataclass(frozen=True)
class TargetSetColumn(Column):
    shot_count: int = 0  # 1 adapts to one of the target images first
    is_guarded: bool = True
    has_source_data: bool = False
    max_image_count: int | None = None


@dataclass(frozen=True)
class TargetSetTrial(Trial):
    task: TargetSetTask
    column: TargetSetColumn

    def get_settings(self) -> tuple[object, ...]:
        return (*super().get_settings(), self.column.has_source_data, self.column.max_image_count)

    def compute_result(self, directories: Directories) -> TrialResult:
        task = self.task
        column = self.column
        start = _adapt_to_one_shot(task, self.index, directories) if column.shot_count else None
        networks = load_networks(task.get_bundle(directories))
        if column.method is None:
            accuracy = _score_classifier(start or networks.classifier, task, directories)
            return TrialResult(accuracy, accuracy)
        target = task.load_target_set(directories)[: column.max_image_count]
        pixels = to_tensor(target.images, CPU)
        shots = to_signed(pixels[self.index * TARGET_SHOT_COUNT :][:TARGET_SHOT_COUNT])
        inputs = AdaptationInputs(shots, pixels)
        if column.has_source_data:
            data = _load_digit_split(task.model, "train", directories)[:LABELED_SOURCE_IMAGE_COUNT]
            source = LabeledSet(to_tensor(data.images, CPU), torch.tensor(data.labels), torch.ones(len(data)))
            inputs = replace(inputs, labeled_source=source)
        context = replace(create_context(networks, inputs, column.method), adapted_classifier=start)
        torch.manual_seed(self.index)
        adaptation = run_method(column.method, context)
        return TrialResult(
            source=_score_classifier(adaptation.start, task, directories),
            adapted=_score_classifier(adaptation.candidate, task, directories),
            refusal_reason=adaptation.validation.objection,
            pseudo_labels=_score_pseudo_labels(adaptation.selections, torch.tensor(target.labels)),
        )


@cache
def _adapt_to_one_shot(task: TargetSetTask, index: int, directories: Directories) -> Classifier:
    shot = to_signed(to_tensor(task.load_target_set(directories).images[index, None], CPU))
    method = METHODS[MethodName.TWINS]
    context = create_context(load_networks(task.get_bundle(directories)), AdaptationInputs(shot), method)
    torch.manual_seed(index)
    return run_method(method, context).classifier


def _score_classifier(classifier: Classifier, task: TargetSetTask, directories: Directories) -> float:
    data = task.load_test_set(directories)
    return measure_accuracy(classifier, to_tensor(data.images, CPU), torch.tensor(data.labels))


def _score_pseudo_labels(selections: Sequence[Selection], labels: torch.Tensor) -> dict[str, list[float]]:
    """Return for each filter the % of images that remain after it, and the % of those that are correct."""
    if not selections:
        return {}
    is_correct = torch.cat([item.labels == labels[item.window.start : item.window.stop] for item in selections])
    masks = {name: torch.cat([item.masks[name] for item in selections]) for name in selections[0].masks}
    return {
        name: [100 * flags.float().mean().item() for flags in (mask, is_correct[mask])] for name, mask in masks.items()
    }


def _shuffle_examples(data: LabeledArrays) -> LabeledArrays:
    return data[np.random.default_rng(0).permutation(len(data))]


def _load_digit_split(name: str, split: str, directories: Directories) -> LabeledArrays:
    if name == "MNIST-M":  # only its test set is available, so each half serves as a split
        data = _shuffle_examples(load_digits(directories.digits, "mnist-m-test"))
        return data[: len(data) // 2] if split == "train" else data[len(data) // 2 :]
    file_stem = f"{name.lower()}-{split}"
    return _shuffle_examples(apply_shift(load_digits(directories.digits, file_stem), name, file_stem, directories))
