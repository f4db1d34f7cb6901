"""One trial of the photo benchmark: a task, a column and a choice of shots. Results are cached on disk."""

import json
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import memo
from benchmarks.photo_columns import COLUMNS, Column, make_imbalanced
from benchmarks.photo_tasks import PhotoTask
from sista_edge.progress import SILENT
from sista_edge.runtime.adapt.inputs import InputPaths, open_inputs
from sista_edge.runtime.adapt.methods import Method
from sista_edge.runtime.adapt.pipeline import Adaptation, run_method
from sista_edge.runtime.adapt.plan import create_plan
from sista_edge.runtime.adapt.stage import AdaptationContext, Overrides
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_classifier, load_source_networks
from sista_edge.runtime.data.datasets import Example
from sista_edge.runtime.data.decoding import read_image
from sista_edge.runtime.data.tensors import to_tensor
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.layers import to_channels_last
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.atomic_io import write_durably
from sista_edge.runtime.system.torch_config import CPU, use_seed

BATCH_SIZE = 8
CALIBRATION_BIN_COUNT = 10
MEMO_IMAGE_COUNT = 50


@dataclass(frozen=True)
class TrialResult:
    accuracy: float  # in %, on the target domain
    source_accuracy: float
    calibration_error: float  # on the target domain
    confidence: float  # the mean, on the target domain
    seconds: float = 0.0
    style: tuple[str, ...] = ()
    guard: dict[str, object] | None = None
    # What the guard's candidate, accepted or not, changes on the target and on the source domain, in points.
    candidate_gains: tuple[float, float] | None = None


@dataclass(frozen=True)
class Trial:
    task: PhotoTask
    column_name: str
    index: int
    directory: Path

    @property
    def result_path(self) -> Path:
        return self.directory / self.task.name / f"{self.column_name}-{self.index}-{len(self.task.target)}.json"

    def load_result(self) -> TrialResult:
        """Return the cached result, and compute it first if there is none."""
        if not self.result_path.exists():
            self.result_path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(self.result_path, json.dumps(asdict(self.compute_result())).encode())
        return TrialResult(**json.loads(self.result_path.read_bytes()))

    def compute_result(self) -> TrialResult:
        task = self.task
        column = COLUMNS[self.column_name]
        if self.column_name == "memo":
            return self._run_memo()
        if column.select_inputs is None:
            return _score_classifier(task, _load_source_classifier(task.model))
        adaptation, seconds = _adapt_model(task, column, self.index)
        if column.is_imbalanced:  # the camera goes on seeing the same classes
            task = replace(task, target=make_imbalanced(task.target, task))
        initial = replace(self, task=task, column_name="source", index=0).load_result()
        is_unchanged = adaptation.candidate is adaptation.start
        candidate = initial if is_unchanged else _score_classifier(task, adaptation.candidate)
        return replace(
            initial if adaptation.is_refused else candidate,
            seconds=seconds,
            style=adaptation.domain.style.operator_names if adaptation.domain.style else (),
            guard={key: value for key, value in asdict(adaptation.validation).items() if not key.startswith("labels")},
            candidate_gains=(
                candidate.accuracy - initial.accuracy,
                candidate.source_accuracy - initial.source_accuracy,
            ),
        )

    def _run_memo(self) -> TrialResult:
        """Add the change that MEMO makes on a few images to the source's accuracy: it costs 50 inferences each."""
        source = _load_source_classifier(self.task.model)
        pixels, labels = _load_examples(self.task.model, self.task.target[:MEMO_IMAGE_COUNT])
        with use_seed(0, CPU):
            is_correct = memo.predict_labels(source, pixels, memo.apply_augmix) == labels
        gain = is_correct.float().mean() - (source.predict_labels(pixels) == labels).float().mean()
        result = replace(self, column_name="source").load_result()
        return replace(result, accuracy=result.accuracy + 100 * float(gain))


def _adapt_model(task: PhotoTask, column: Column, index: int) -> tuple[Adaptation, float]:
    with tempfile.TemporaryDirectory() as directory:
        paths = replace(column.select_inputs(task, index, Path(directory)), source_data=task.source_data)
        method = create_plan(Bundle.open(task.model), paths, column.method, Overrides()).method
        return _run_adaptation(task.model, paths, column.edit_method(method, task))


@lru_cache(1)  # with no shot, the result serves every shift
def _run_adaptation(model: Path, paths: InputPaths, method: Method) -> tuple[Adaptation, float]:
    """Run what `adapt` runs before its export, and also return the seconds."""
    start_time = time.perf_counter()
    bundle = Bundle.open(model)
    with use_seed(0, CPU), open_inputs(paths, bundle, method, Path(tempfile.gettempdir()), CPU, SILENT) as (inputs, _):
        networks = load_source_networks(bundle, CPU)
        sampler = Sampler(networks.generator, None, method.get_pruning(bundle.gan)) if method.uses_generator else None
        adaptation = run_method(method, AdaptationContext(networks, inputs, SILENT, sampler))
    return adaptation, time.perf_counter() - start_time


@cache
def _load_source_classifier(model: Path) -> Classifier:
    return load_classifier(Bundle.open(model), CPU)


@lru_cache(4)
def _load_examples(model: Path, examples: tuple[Example, ...]) -> tuple[Tensor, Tensor]:
    spec = Bundle.open(model).classifier
    pixels = to_tensor(np.stack([read_image(example.path, spec.preprocessing) for example in examples]), CPU)
    return pixels, torch.tensor([spec.classes.index(example.label) for example in examples])


@cache
def _predict_source_labels(model: Path, examples: tuple[Example, ...]) -> Tensor:
    return _load_source_classifier(model).predict_labels(_load_examples(model, examples)[0])


@torch.no_grad()
def _score_classifier(task: PhotoTask, classifier: Classifier) -> TrialResult:
    pixels, labels = _load_examples(task.model, task.target)
    logits = torch.cat([classifier(to_channels_last(batch.float())) for batch in pixels.split(BATCH_SIZE)])
    confidences, predictions = logits.softmax(1).max(1)
    is_correct = (predictions == labels).float()

    source_pixels, source_labels = _load_examples(task.model, task.source)
    source_predictions = _predict_source_labels(task.model, task.source).clone()
    is_changed = torch.full((len(source_pixels),), classifier is not _load_source_classifier(task.model))
    if classifier.gate:  # a weight of 0 gives the source classifier's label
        is_changed = torch.cat(list(map(classifier.compute_target_weights, source_pixels.split(BATCH_SIZE)))) > 0
    if is_changed.any():
        source_predictions[is_changed] = classifier.predict_labels(source_pixels[is_changed])
    return TrialResult(
        accuracy=100 * float(is_correct.mean()),
        source_accuracy=100 * float((source_predictions == source_labels).float().mean()),
        calibration_error=compute_calibration_error(confidences, is_correct),
        confidence=float(confidences.mean()),
    )


def compute_calibration_error(confidences: Tensor, is_correct: Tensor) -> float:
    """Return the expected calibration error, over bins of equal width."""
    bins = (CALIBRATION_BIN_COUNT * confidences).long().clamp(max=CALIBRATION_BIN_COUNT - 1)
    return float(bins.bincount(confidences - is_correct).abs().sum() / len(bins))
