"""The CUDA driver API, through NVIDIA's Python bindings. Torch-free."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from sista_edge.errors import DOCTOR_HINT, BackendError

try:
    from cuda.bindings import driver, nvrtc
except ImportError as error:
    raise BackendError(f"This GPU path needs the cuda-bindings package. {DOCTOR_HINT}") from error

__all__ = ["check_result", "driver", "nvrtc", "use_primary_context"]


def check_result(result: tuple[Any, ...]) -> Any:
    """Return the value of a binding's `(status, value)` result, if any. Raise `BackendError` on failure."""
    status, *values = result
    if status != 0:
        raise BackendError(f"A CUDA call failed with {status.name}. {DOCTOR_HINT}")
    return values[0] if values else None


@cache
def _retain_primary_context(device_index: int) -> Any:
    """Return the context that PyTorch, ONNX Runtime and TensorRT also use on this GPU."""
    check_result(driver.cuInit(0))
    return check_result(driver.cuDevicePrimaryCtxRetain(check_result(driver.cuDeviceGet(device_index))))


@contextmanager
def use_primary_context(device_index: int) -> Iterator[None]:
    """Make the GPU's primary context current. A new thread has none, and another GPU's may be current."""
    check_result(driver.cuCtxPushCurrent(_retain_primary_context(device_index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
