"""One trial of the accuracy benchmark: a method, a task and a choice of shots. Results are cached on disk."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import memo
from benchmarks.tasks import Directories, Task
from sista_edge.options import MethodName
from sista_edge.progress import SILENT
from sista_edge.runtime.adapt.methods import InputKind, Method, create_method
from sista_edge.runtime.adapt.pipeline import fit_domain_model, run_learners
from sista_edge.runtime.adapt.stage import AdaptationContext, AdaptationInputs
from sista_edge.runtime.adapt.style import DomainModel
from sista_edge.runtime.bundle.storage import BUILT_IN, Bundle
from sista_edge.runtime.bundle.weights import load_source_networks
from sista_edge.runtime.data.tensors import to_signed, to_tensor
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.models.source import SourceNetworks
from sista_edge.runtime.system.atomic_io import write_durably
from sista_edge.runtime.system.torch_config import CPU

MEMO_IMAGE_COUNT = 200
METHODS = {name: create_method(name, Bundle.open(BUILT_IN).gan) for name in MethodName}  # the narrow preset

_domain_models: dict[object, DomainModel] = {}  # the face bundles share a generator, and so their style models


@dataclass(frozen=True)
class Column:
    name: str
    method: Method | None = None
    memo_augmentation: str | None = None
    shot_count: int = 1  # per trial
    trial_count: int = 3
    is_guarded: bool = False


@dataclass(frozen=True)
class TrialResult:
    """Values are in %. `adapted` is the accuracy whether or not the guard objects."""

    source: float
    adapted: float
    estimate_before: float = 0
    estimate_after: float = 0
    refusal_reason: str | None = None
    pseudo_labels: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    task: Task
    column: Column
    index: int

    def get_settings(self) -> tuple[object, ...]:
        """Return everything on which the result depends."""
        return (self.task, self.column.method, self.column.memo_augmentation, self.column.shot_count, self.index)

    def get_result_path(self, directories: Directories) -> Path:
        key = hashlib.sha256(repr(self.get_settings()).encode()).hexdigest()[:20]
        return directories.work / "results" / f"{key}.json"

    def load_result(self, directories: Directories) -> TrialResult:
        """Return the cached result, and compute it first if there is none."""
        path = self.get_result_path(directories)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(path, json.dumps(asdict(self.compute_result(directories))).encode())
        return TrialResult(**json.loads(path.read_bytes()))

    def get_accuracy(self, directories: Directories) -> float:
        result = self.load_result(directories)
        return result.source if self.column.is_guarded and result.refusal_reason else result.adapted

    def compute_result(self, directories: Directories) -> TrialResult:
        column = self.column
        method = column.method
        networks = load_networks(self.task.get_bundle(directories))
        test_set = self.task.load_test_set(directories)
        pixels = to_tensor(test_set.images, CPU)
        labels = torch.tensor(test_set.labels)
        source_accuracy = measure_accuracy(networks.classifier, pixels, labels)
        torch.manual_seed(self.index)
        if column.memo_augmentation:
            gain = _measure_memo_gain(networks.classifier, pixels[:MEMO_IMAGE_COUNT], labels[:MEMO_IMAGE_COUNT], column)
            return TrialResult(source_accuracy, source_accuracy + gain)
        if method is None:
            return TrialResult(source_accuracy, source_accuracy)

        shots = None
        if column.shot_count:
            start = self.index * column.shot_count
            shots = to_signed(to_tensor(self.task.load_shots(directories)[start : start + column.shot_count], CPU))
        inputs = AdaptationInputs(shots, pixels if method.inputs == (InputKind.TARGET,) else None)
        context = create_context(networks, inputs, method)
        domain = self._get_domain_model(method, context)
        torch.manual_seed(1000 + self.index)  # so that a shared domain model changes no result
        adaptation = run_learners(method, domain, context)
        return TrialResult(
            source=source_accuracy,
            adapted=measure_accuracy(adaptation.candidate, pixels, labels),
            estimate_before=100 * adaptation.validation.estimate_before,
            estimate_after=100 * adaptation.validation.estimate_after,
            refusal_reason=adaptation.validation.objection,
        )

    def _get_domain_model(self, method: Method, context: AdaptationContext) -> DomainModel:
        """Return a shared domain model, with the source generator and the pruning of `context`."""
        shot_key = (self.task.is_digits, self.task.domain, self.column.shot_count, self.index)
        key = (shot_key, method.held_out_count, method.style_stages)
        if key not in _domain_models:
            _domain_models[key] = fit_domain_model(method, context)
        domain = _domain_models[key]
        shared_sampler = domain.content.sampler
        sampler = context.sampler.with_target(shared_sampler.target) if shared_sampler.is_finetuned else context.sampler
        return replace(domain, content=replace(domain.content, sampler=sampler))


def _measure_memo_gain(classifier: Classifier, pixels: Tensor, labels: Tensor, column: Column) -> float:
    predictions = memo.predict_labels(classifier, pixels, memo.AUGMENTATIONS[column.memo_augmentation])
    return 100 * (predictions == labels).float().mean().item() - measure_accuracy(classifier, pixels, labels)


def create_context(networks: SourceNetworks, inputs: AdaptationInputs, method: Method) -> AdaptationContext:
    sampler = Sampler(networks.generator, None, method.get_pruning(networks.generator.spec))
    return AdaptationContext(networks, inputs, SILENT, sampler)


@cache
def load_networks(model: str | Path) -> SourceNetworks:
    return load_source_networks(Bundle.open(model), CPU)


def measure_accuracy(classifier: Classifier, pixels: Tensor, labels: Tensor) -> float:
    return 100 * (classifier.predict_labels(pixels) == labels).float().mean().item()
