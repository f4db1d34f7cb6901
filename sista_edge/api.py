"""The public commands, their result types and the errors. `import_` is the `import` command.

A command's module is imported on first use, so that `predict` on ONNX Runtime never imports PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sista_edge.commands.adapt import adapt
    from sista_edge.commands.bench import BenchmarkResult, bench
    from sista_edge.commands.demo import DemoResult, demo
    from sista_edge.commands.doctor import DiagnosisResult, doctor
    from sista_edge.commands.evaluate import EvaluationResult, eval
    from sista_edge.commands.export import ExportResult, export
    from sista_edge.commands.import_ import ImportResult, import_
    from sista_edge.commands.inspect import InspectionResult, inspect
    from sista_edge.commands.predict import PredictionResult, predict
    from sista_edge.commands.sample import SamplingResult, sample
    from sista_edge.commands.shift import ShiftResult, shift
    from sista_edge.commands.train import train
    from sista_edge.commands.verify import VerificationResult, verify
    from sista_edge.errors import BackendError, BundleError, ImageError, OutOfMemoryError, SistaError, UsageError
    from sista_edge.runtime.adapt.guard import ValidationResult
    from sista_edge.runtime.adapt.output import AdaptationResult
    from sista_edge.runtime.infer.predictor import Prediction
    from sista_edge.runtime.train.output import TrainingResult

_EXPORTS = {
    "commands.adapt": ("adapt", "AdaptationResult"),
    "commands.bench": ("bench", "BenchmarkResult"),
    "commands.demo": ("demo", "DemoResult"),
    "commands.doctor": ("doctor", "DiagnosisResult"),
    "commands.evaluate": ("eval", "EvaluationResult"),
    "commands.export": ("export", "ExportResult"),
    "commands.import_": ("import_", "ImportResult"),
    "commands.inspect": ("inspect", "InspectionResult"),
    "commands.predict": ("predict", "PredictionResult"),
    "commands.sample": ("sample", "SamplingResult"),
    "commands.shift": ("shift", "ShiftResult"),
    "commands.train": ("train", "TrainingResult"),
    "commands.verify": ("verify", "VerificationResult"),
    "errors": ("BackendError", "BundleError", "ImageError", "OutOfMemoryError", "SistaError", "UsageError"),
    "runtime.adapt.guard": ("ValidationResult",),
    "runtime.infer.predictor": ("Prediction",),
}
_MODULE_NAMES = {name: module_name for module_name, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"sista_edge.{_MODULE_NAMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
