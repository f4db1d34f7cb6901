"""Verification of a bundle on every backend and in every precision that an `ExecutionConfig` selects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sista_edge.errors import BackendError, UsageError
from sista_edge.export.onnx_sampler import open_onnx_sampler
from sista_edge.export.tensorrt import generator_engine
from sista_edge.export.tensorrt.classifier_engine import get_classifier_cache_entry
from sista_edge.export.tensorrt.engine_cache import EngineCacheEntry
from sista_edge.export.verification.checks import Check
from sista_edge.export.verification.classifier import verify_runners
from sista_edge.export.verification.generator import verify_compiled_sampler, verify_generator_graph
from sista_edge.export.verification.images import VerificationImages
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.kernels.hardware.tensorrt_library import load_tensorrt
from sista_edge.options import CUDA_DEVICE, Backend, ExecutionConfig, Precision
from sista_edge.progress import Progress
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPHS, GENERATOR_GRAPH
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import find_sampler, load_classifier
from sista_edge.runtime.infer.runner import Runner
from sista_edge.runtime.system.devices import find_gpu, require_gpu
from sista_edge.runtime.system.torch_config import is_cuda, to_torch_device, use_seed

NO_ENGINE_REASON = "No engine has been built yet. Add `backend='tensorrt'` to build and check it."


def check_verifiable(bundle: Bundle, config: ExecutionConfig) -> None:
    """Raise if a file of `bundle` has a wrong checksum, or if `config` selects nothing to compare."""
    if config.backend is Backend.TENSORRT:
        require_gpu(config.device, "TensorRT")
        load_tensorrt()
    for name in bundle.manifest.files:
        bundle.verify_file(name)
    can_verify_generator = bundle.has_file(GENERATOR_GRAPH) and _is_selected(Backend.ONNXRUNTIME, config)
    if bundle.manifest.classifier is None and not can_verify_generator:
        raise bundle.create_missing_error("classifier", " To verify its generator, export it first.")
    if config.backend is Backend.TORCH and not is_cuda(to_torch_device(config.device)):
        raise UsageError(
            "`backend='torch'` on a CPU is the reference that verify compares with, so nothing would be "
            "checked. Omit `backend`, or use `device='cuda'`."
        )


@dataclass
class BundleVerifier:
    """One verification of `bundle`. The `open_` arguments are the functions of `commands.backend_selection`.

    An unavailable backend is an error if `config` requires it. Otherwise `skipped` records the reason.
    """

    bundle: Bundle
    config: ExecutionConfig
    progress: Progress
    open_backend_runner: Callable[[Bundle, ExecutionConfig, Progress], Runner]
    open_onnx_runner: Callable[[bytes, str, Gpu | None], Runner]

    def __post_init__(self) -> None:
        self.device = to_torch_device(self.config.device)
        self.skipped: dict[str, str] = {}
        is_auto = self.config.precision is Precision.AUTO
        precisions = (self.bundle.precisions or [Precision.FP32]) if is_auto else [self.config.precision]
        self._precisions = precisions if self.bundle.manifest.classifier else []
        self._sampler = find_sampler(self.bundle, self.device)
        # The classifier runners are collected first, so that all are checked on the same images.
        self._runners: list[Runner] = []
        self._engine_runners: dict[EngineCacheEntry, Runner] = {}
        self._generator_checks: list[Check] = []

    def run_checks(self) -> list[Check]:
        """Return the classifier's checks, then the generator's. An engine that fails is marked rejected."""
        gpu = find_gpu(self.config.device)
        with use_seed(0, self.device):
            if _is_selected(Backend.TORCH, self.config) and self._precisions and is_cuda(self.device):
                is_explicit = self.config.backend is Backend.TORCH and self.config.precision is not Precision.AUTO
                precision = self.config.precision if is_explicit else Precision.FP32
                self._runners.append(self._open_runner(Backend.TORCH, precision))
            if _is_selected(Backend.ONNXRUNTIME, self.config):
                self._add_onnxruntime_on_cpu()
                if gpu:
                    self._add_onnxruntime_on_gpu(gpu)
            if _is_selected(Backend.TENSORRT, self.config) and gpu:
                self._add_tensorrt(gpu)
            classifier_checks = self._verify_classifier() if self._precisions else []
        return [*classifier_checks, *self._generator_checks]

    def _add_onnxruntime_on_cpu(self) -> None:
        self._runners += self._open_onnx_runners(None)
        if self._sampler and self.bundle.has_file(GENERATOR_GRAPH):
            self._generator_checks += verify_generator_graph(self._sampler, self.bundle.read_file(GENERATOR_GRAPH))

    def _add_onnxruntime_on_gpu(self, gpu: Gpu) -> None:
        try:
            self._runners += self._open_onnx_runners(gpu)
            if self._sampler and self.bundle.has_file(GENERATOR_GRAPH) and is_cuda(self.device):
                sampler_gpu = find_gpu(replace(CUDA_DEVICE, index=self.device.index))
                compiled = open_onnx_sampler(self._sampler, Precision.FP32, sampler_gpu)
                self._generator_checks += verify_compiled_sampler(compiled)
        except BackendError as error:
            if self.config.backend is Backend.ONNXRUNTIME and self.config.device.is_cuda:
                raise
            self.skipped[f"{Backend.ONNXRUNTIME} (cuda:{gpu.index})"] = str(error)

    def _add_tensorrt(self, gpu: Gpu) -> None:
        """Add the cached engines. `backend='tensorrt'` builds the missing ones, and raises if one fails."""
        try:
            load_tensorrt()
        except BackendError as error:
            self.skipped[Backend.TENSORRT.value] = str(error)
            return
        for precision in self._precisions:
            entry = get_classifier_cache_entry(self.bundle, precision, gpu)
            if self.config.backend is Backend.TENSORRT or entry.was_built:
                self._engine_runners[entry] = self._open_runner(Backend.TENSORRT, precision)
        if not self._engine_runners:
            self.skipped[Backend.TENSORRT.value] = NO_ENGINE_REASON
        if self._sampler and is_cuda(self.device):
            self._add_generator_engines(gpu)
        elif self._sampler:
            self.skipped |= generator_engine.NO_GENERATOR_ENGINE

    def _add_generator_engines(self, gpu: Gpu) -> None:
        sampler = generator_engine.load_engine_sampler(self.bundle, self.device)
        implied_precisions = set(map(generator_engine.get_generator_precision, self._precisions))
        for precision in generator_engine.ENGINE_PRECISIONS:
            is_implied = precision in implied_precisions
            if not is_implied and self.config.precision is not Precision.AUTO:
                continue
            is_required = is_implied and self.config.backend is Backend.TENSORRT
            if is_required or generator_engine.has_generator_engine(sampler, precision, gpu):
                compiled = generator_engine.open_generator_engine(sampler, precision, gpu, self.progress)
                checks = list(generator_engine.verify_generator_engine(compiled, gpu))
                _reject_if_failed(generator_engine.get_generator_cache_entry(sampler, precision, gpu), checks)
                self._generator_checks += checks

    def _verify_classifier(self) -> list[Check]:
        classifier = load_classifier(self.bundle, self.device)
        images = VerificationImages.from_sampler(self._sampler, classifier)
        checks = verify_runners(self.bundle, classifier, [*self._runners, *self._engine_runners.values()], images)
        engine_checks = [check for check in checks if check.backend.startswith(Backend.TENSORRT)]
        for entry in self._engine_runners:
            _reject_if_failed(entry, [check for check in engine_checks if check.precision == entry.precision])
        return checks

    def _open_runner(self, backend: Backend, precision: Precision) -> Runner:
        config = replace(self.config, backend=backend, precision=precision)
        return self.open_backend_runner(self.bundle, config, self.progress)

    def _open_onnx_runners(self, gpu: Gpu | None) -> list[Runner]:
        names = [CLASSIFIER_GRAPHS[precision] for precision in self._precisions]
        return [self.open_onnx_runner(self.bundle.read_file(name), name, gpu) for name in names]


def _is_selected(backend: Backend, config: ExecutionConfig) -> bool:
    return config.backend in (Backend.AUTO, backend)


def _reject_if_failed(entry: EngineCacheEntry, checks: Sequence[Check]) -> None:
    if not all(check.passed for check in checks):
        entry.mark_rejected()
