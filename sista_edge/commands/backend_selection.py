"""Resolution of an `ExecutionConfig`. An explicit backend, device or precision is used, or this raises.

PyTorch takes seconds to import, so only the functions that need it import it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sista_edge.errors import BackendError, SistaError, UsageError
from sista_edge.export.tensorrt.classifier_engine import get_classifier_cache_entry, open_classifier_engine
from sista_edge.kernels.hardware.cpu import has_bf16
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.kernels.hardware.tensorrt_library import load_tensorrt
from sista_edge.options import AUTO_DEVICE, CPU_DEVICE, CUDA_DEVICE, Backend, Device, ExecutionConfig, Precision
from sista_edge.progress import SILENT, Progress
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPHS
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.infer.onnx_runner import OnnxRunner, OnnxSession, has_cuda_provider, read_classifier_metadata
from sista_edge.runtime.infer.runner import Runner
from sista_edge.runtime.system.devices import find_gpu, require_gpu

if TYPE_CHECKING:
    import torch

    from sista_edge.runtime.models.sampler import Sampler


def open_runner(model: str | Path, config: ExecutionConfig, progress: Progress = SILENT) -> Runner:
    """Open the fastest runner that `config` permits for `model`, a bundle or a classifier's ONNX file."""
    path = Path(model)
    if path.suffix.lower() == ".onnx" and path.is_file():
        return _open_onnx_file(path, config)
    bundle = Bundle.open(model).require_classifier()
    *preferred_openers, last_opener = _list_runner_openers(bundle, config, progress)
    for opener in preferred_openers:
        with suppress(BackendError):
            return opener()
    return last_opener()


def _list_runner_openers(bundle: Bundle, config: ExecutionConfig, progress: Progress) -> Iterator[Callable[[], Runner]]:
    """Yield a function that opens each permitted runner, fastest first.

    The precision depends only on the options, the bundle and the device. A cached engine can replace
    another GPU backend in the same precision, and never changes the precision or the device.
    """
    device = config.device
    gpu = find_gpu(device)
    cpu_precision = _resolve_precision(config, Precision.FP32)
    has_fp16_graph = Precision.FP16 in bundle.precisions
    gpu_precision = _resolve_precision(config, Precision.FP16 if has_fp16_graph else Precision.FP32)

    def create_opener(backend: Backend, device: Device, precision: Precision) -> Callable[[], Runner]:
        return partial(open_backend_runner, bundle, ExecutionConfig(backend, device, precision), progress)

    open_torch = create_opener(Backend.TORCH, device, cpu_precision)
    open_engine = create_opener(Backend.TENSORRT, device, gpu_precision)
    open_cuda_graph = create_opener(Backend.ONNXRUNTIME, device if device.is_cuda else CUDA_DEVICE, gpu_precision)
    if config.backend in (Backend.TORCH, Backend.TENSORRT):
        yield open_torch if config.backend is Backend.TORCH else open_engine
        return

    engine = None
    if config.backend is Backend.AUTO and gpu and gpu_precision in bundle.precisions:
        engine = get_classifier_cache_entry(bundle, gpu_precision, gpu)
    requires_graph = config.backend is Backend.ONNXRUNTIME or cpu_precision is not Precision.FP32
    can_use_graph = requires_graph or (cpu_precision in bundle.precisions and find_spec("onnxruntime"))

    def build_unless_rejected() -> Runner:
        if engine and engine.was_rejected:
            raise BackendError(f"The {gpu_precision} engine has failed to build or to verify.")
        return open_engine()

    if engine and engine.was_built:
        yield open_engine
    if can_use_graph and (gpu or device.is_cuda) and gpu_precision is not Precision.INT8:
        yield open_cuda_graph
    # The remaining backends compute other values than a reduced-precision engine, so an empty cache
    # must not select them.
    if engine and not engine.was_built and gpu_precision is not Precision.FP32:
        yield build_unless_rejected
    if device.is_cuda and gpu_precision is Precision.INT8:  # the CUDA provider has no fast int8
        yield open_cuda_graph
    if can_use_graph and not device.is_cuda:
        yield create_opener(Backend.ONNXRUNTIME, CPU_DEVICE, cpu_precision)
    if not requires_graph:
        yield open_torch


def open_backend_runner(bundle: Bundle, config: ExecutionConfig, progress: Progress) -> Runner:
    """Open the classifier of `bundle` with the backend and precision of `config`, which are not "auto"."""
    if config.backend is Backend.TENSORRT:
        return open_classifier_engine(bundle, config.precision, require_gpu(config.device, "TensorRT"), progress)
    if config.backend is Backend.TORCH:
        if config.precision is not Precision.FP32:
            raise UsageError(f"`backend='torch'` runs in fp32, not {config.precision}. Use another backend.")
        from sista_edge.runtime.infer.torch_runner import TorchRunner

        return TorchRunner.from_bundle(bundle, config.device)

    gpu = None if config.device.is_cpu else require_gpu(config.device, "ONNX Runtime on CUDA")
    file_name = CLASSIFIER_GRAPHS[config.precision]
    runner = open_onnx_runner(bundle.read_file(file_name), str(bundle.directory / file_name), gpu)
    if runner.spec != bundle.manifest.classifier or runner.precision != config.precision:
        raise bundle.create_damage_error(file_name, "has other classes or preprocessing than the manifest")
    return runner


def open_onnx_runner(graph: bytes, name: str, gpu: Gpu | None) -> Runner:
    """Open a classifier `graph` on `gpu`, or on the CPU if that is None. Errors refer to it as `name`."""
    if gpu is None:
        return OnnxRunner(graph, name)
    session = OnnxSession(graph, name, gpu)
    from sista_edge.runtime.infer.gpu_runner import GpuRunner  # NVIDIA's bindings are optional

    runner = GpuRunner(session, *read_classifier_metadata(session), gpu)
    size = runner.spec.preprocessing.size
    runner.compute_logits(np.zeros((1, size, size, 3), np.uint8))  # a build for other GPUs fails only here
    return runner


def _open_onnx_file(path: Path, config: ExecutionConfig) -> Runner:
    if config.backend not in (Backend.AUTO, Backend.ONNXRUNTIME):
        raise UsageError(f"`backend={config.backend!r}` needs the bundle directory, not its ONNX file.")
    open_on_device = partial(open_onnx_runner, path.read_bytes(), str(path))
    runner = None
    if config.device.is_cuda:
        runner = open_on_device(require_gpu(config.device, "ONNX Runtime on CUDA"))
    elif gpu := find_gpu(config.device):
        with suppress(BackendError):
            runner = open_on_device(gpu)
    runner = runner or open_on_device(None)
    if config.precision not in (Precision.AUTO, runner.precision):
        raise SistaError(f"{path} is in {runner.precision}, not {config.precision}. Name the bundle directory.")
    return runner


def resolve_sampling_device(config: ExecutionConfig) -> torch.device:
    """Return the device on which `config` samples. Raise now if its backend cannot run here."""
    from sista_edge.runtime.system.torch_config import CPU, to_torch_device

    if config.backend is Backend.TORCH and config.precision is Precision.FP16:
        raise UsageError("`backend='torch'` samples in fp32 or bf16, not fp16. Use `backend='tensorrt'`.")
    if config.backend not in (Backend.AUTO, Backend.TORCH) and config.precision is Precision.BF16:
        raise UsageError(f"`backend={config.backend!r}` samples in fp32 or fp16, not bf16. Use `backend='torch'`.")
    if _needs_generator_engine(config):
        gpu = require_gpu(config.device, "TensorRT" if config.backend is Backend.TENSORRT else "Sampling in fp16")
        load_tensorrt()
        return to_torch_device(replace(CUDA_DEVICE, index=gpu.index))
    if config.backend is Backend.ONNXRUNTIME and config.device == AUTO_DEVICE and not has_cuda_provider():
        return CPU
    return to_torch_device(config.device)


def resolve_torch_precision(config: ExecutionConfig, device: torch.device, *, prefers_bf16: bool = False) -> Precision:
    """Return fp32 or bf16 for the work that PyTorch does on `device`. "auto" follows `prefers_bf16`."""
    from sista_edge.runtime.system.torch_config import has_bf16_gpu, is_cuda

    if config.precision is Precision.BF16 and is_cuda(device) and not has_bf16_gpu(device):
        raise BackendError("This GPU has no bfloat16. Use `precision='fp32'`.")
    precision = _resolve_precision(config, Precision.BF16 if prefers_bf16 else Precision.FP32)
    return Precision.BF16 if precision is Precision.BF16 else Precision.FP32


def resolve_training_precision(config: ExecutionConfig, device: torch.device) -> Precision:
    """Return the precision of `train`, for which "auto" is bf16 if `device` is a GPU that has it."""
    from sista_edge.runtime.system.torch_config import has_bf16_gpu

    return resolve_torch_precision(config, device, prefers_bf16=has_bf16_gpu(device))


def resolve_adaptation_precision(config: ExecutionConfig, device: torch.device, bundle: Bundle) -> Precision:
    """Return the precision of `adapt`. The smallest networks gain little from bf16, so "auto" avoids it."""
    from sista_edge.runtime.system.torch_config import CPU

    has_wide_generator = bundle.manifest.gan is not None and bundle.gan.is_wide
    is_large = has_wide_generator or not bundle.classifier.is_convnet6
    prefers_bf16 = is_large and config.backend is not Backend.ONNXRUNTIME and device == CPU and has_bf16()
    return resolve_torch_precision(config, device, prefers_bf16=prefers_bf16)


def compile_sampler(sampler: Sampler, config: ExecutionConfig, progress: Progress) -> Sampler:
    """Return `sampler` on the backend of `config`. "auto" is PyTorch, or TensorRT in fp16."""
    from sista_edge.export.onnx_sampler import open_onnx_sampler
    from sista_edge.export.tensorrt.generator_engine import open_generator_engine

    device = Device.parse(str(sampler.device))
    if config.backend is Backend.ONNXRUNTIME:
        return open_onnx_sampler(sampler, _resolve_precision(config, Precision.FP32), find_gpu(device))
    if not _needs_generator_engine(config):
        return sampler
    precision = _resolve_precision(config, Precision.FP16)
    return open_generator_engine(sampler, precision, require_gpu(device, "TensorRT"), progress)


def _needs_generator_engine(config: ExecutionConfig) -> bool:
    is_auto_fp16 = config.backend is Backend.AUTO and config.precision is Precision.FP16
    return config.backend is Backend.TENSORRT or is_auto_fp16


def _resolve_precision(config: ExecutionConfig, default: Precision) -> Precision:
    return default if config.precision is Precision.AUTO else config.precision
