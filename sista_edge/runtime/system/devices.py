"""The NVIDIA GPU that a `Device` denotes. Torch-free."""

from sista_edge.errors import DOCTOR_HINT, BackendError
from sista_edge.kernels.hardware.gpus import Gpu, find_driver
from sista_edge.options import Device


def find_gpu(device: Device) -> Gpu | None:
    """Return the GPU at the index of `device`, 0 by default, or None for the CPU and for an absent GPU."""
    index = device.index or 0
    gpus = () if device.is_cpu else find_driver().gpus
    return gpus[index] if index < len(gpus) else None


def require_gpu(device: Device, feature: str) -> Gpu:
    """Return `find_gpu(device)`, or raise a `BackendError` which says that `feature` needs a GPU."""
    if gpu := find_gpu(device):
        return gpu
    if device.is_cpu:
        raise BackendError(f"{feature} runs only on an NVIDIA GPU. Leave out `device='cpu'`.")
    cause = find_driver().problem or f"there is no device '{device}'"
    raise BackendError(f"{feature} needs an NVIDIA GPU, and {cause}. {DOCTOR_HINT}")
