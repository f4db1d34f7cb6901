"""The subprocess in which `doctor` runs one smoke test, since a broken library can crash its process.

Each test imports its libraries when it runs, so that an import error fails only the tests that need that library.
"""

import sys

import numpy as np

from sista_edge.diagnostics.findings import SmokeTest
from sista_edge.errors import DOCTOR_HINT, SistaError
from sista_edge.options import CPU_DEVICE, CUDA_DEVICE, Backend, ExecutionConfig, Precision, PruneMode

BUILT_IN_MODEL = "digits"
CLASSIFIER_CONFIGS = {
    SmokeTest.TORCH_CPU: ExecutionConfig(Backend.TORCH, CPU_DEVICE),
    SmokeTest.ONNXRUNTIME_CPU: ExecutionConfig(Backend.ONNXRUNTIME, CPU_DEVICE),
    SmokeTest.TORCH_CUDA: ExecutionConfig(Backend.TORCH, CUDA_DEVICE),
    SmokeTest.ONNXRUNTIME_CUDA: ExecutionConfig(Backend.ONNXRUNTIME, CUDA_DEVICE),
    SmokeTest.TENSORRT: ExecutionConfig(Backend.TENSORRT, CUDA_DEVICE),
}


def run_smoke_test(test: SmokeTest) -> None:
    if test is SmokeTest.TORCH_CUDA:
        _check_torch_cuda_build()
    if test in CLASSIFIER_CONFIGS:
        _check_classifier(CLASSIFIER_CONFIGS[test])
    elif test is SmokeTest.OPENCV:
        _check_opencv()
    else:
        _check_pruning(Backend.TENSORRT if test is SmokeTest.TENSORRT_PLUGIN else Backend.TORCH)


def _check_opencv() -> None:
    from sista_edge.runtime.data.domain_shifts import apply_false_color

    apply_false_color(np.zeros((2, 2), np.uint8))


def _check_classifier(config: ExecutionConfig) -> None:
    """Check that the built-in model classifies a synthetic image of the digit 7 under `config`."""
    from sista_edge.commands.backend_selection import open_runner

    pixels = np.zeros((1, 32, 32, 3), np.uint8)
    pixels[0, 8:11, 8:24] = 255  # the horizontal stroke
    for row in range(8, 28):  # the diagonal stroke
        pixels[0, row, 25 - row // 2 : 28 - row // 2] = 255
    runner = open_runner(BUILT_IN_MODEL, config)
    label = runner.spec.classes[int(runner.compute_logits(pixels).argmax())]
    if label != "7":
        raise SistaError(f"Wrong label from the model '{BUILT_IN_MODEL}': expected 7, got {label}.")


def _check_torch_cuda_build() -> None:
    import torch

    if torch.version.cuda is None:
        raise SistaError(f"PyTorch {torch.__version__} is built for the CPU only.")
    if not torch.cuda.is_available():
        raise SistaError(f"PyTorch is built for CUDA {torch.version.cuda}, and cannot use this driver.")


def _check_pruning(backend: Backend) -> None:
    """Compare the CUDA kernel, launched by `backend`, with the reference operator."""
    from sista_edge.export.tensorrt.generator_engine import verify_plugin
    from sista_edge.export.verification.checks import require_passed
    from sista_edge.export.verification.generator import verify_pruning
    from sista_edge.runtime.bundle.specs import Pruning
    from sista_edge.runtime.bundle.storage import Bundle
    from sista_edge.runtime.bundle.weights import load_sampler
    from sista_edge.runtime.system.devices import require_gpu
    from sista_edge.runtime.system.torch_config import to_torch_device

    pruning = Pruning(PruneMode.REWIND, percentile=20, first_layer=0)
    sampler = load_sampler(Bundle.open(BUILT_IN_MODEL), to_torch_device(CUDA_DEVICE), pruning)
    if backend is Backend.TENSORRT:
        require_passed(verify_plugin(sampler, Precision.FP32, require_gpu(CUDA_DEVICE, "TensorRT")))
    else:
        require_passed(verify_pruning(sampler, Precision.FP32))


if __name__ == "__main__":
    try:
        run_smoke_test(SmokeTest[sys.argv[1]])
    except SistaError as error:
        raise SystemExit(str(error).replace(DOCTOR_HINT, "").strip()) from None
