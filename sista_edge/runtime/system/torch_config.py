"""The PyTorch equivalents of the device, precision and seed options."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sista_edge.errors import DOCTOR_HINT, BackendError
from sista_edge.options import Device, Precision, check_range

CPU = torch.device("cpu")
DTYPES = {Precision.FP32: torch.float32, Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}


def to_torch_device(device: Device) -> torch.device:
    """Convert `device`. "auto" is CUDA if it is available, and an absent GPU raises `BackendError`."""
    if device.is_cpu or not (device.is_cuda or torch.cuda.is_available()):
        return CPU
    if (device.index or 0) >= torch.cuda.device_count():
        raise BackendError(f"PyTorch {torch.__version__} finds no device '{device}' here. {DOCTOR_HINT}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def has_bf16_gpu(device: torch.device) -> bool:
    """Whether `device` is a GPU of the Ampere generation, which includes Orin, or later."""
    return is_cuda(device) and torch.cuda.get_device_capability(device) >= (8, 0)


def use_autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Return a context that runs third-party networks on `device` in bfloat16, if `precision` is that.

    Mixed precision uses bfloat16 because it has the range of float32, so gradients need no scaling.
    """
    return torch.autocast(device.type, torch.bfloat16, enabled=precision is Precision.BF16)


def get_random_generators(device: torch.device) -> list[torch.Generator]:
    """Return the default random generators that work on `device` consumes."""
    gpu_generators = [torch.cuda.default_generators[device.index]] if is_cuda(device) else []
    return [torch.default_generator, *gpu_generators]


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU and `device` inside the block, and restore their random state afterwards."""
    check_range("seed", seed, 0, 2**63 - 1)
    with torch.random.fork_rng([device] if is_cuda(device) else []):
        for generator in get_random_generators(device):
            generator.manual_seed(seed)
        yield
