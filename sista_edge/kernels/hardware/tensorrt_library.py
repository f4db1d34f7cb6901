"""Import of TensorRT. TensorRT-RTX has the same API but supports fewer GPUs, so it is opt-in."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sista_edge.errors import DOCTOR_HINT, BackendError, get_first_line

RTX_PACKAGE = "tensorrt_rtx"
RTX_VARIABLE = "SISTA_EDGE_TENSORRT_RTX"
MIN_VERSION = (10, 3)


def find_tensorrt_package() -> str | None:
    """Return the name of the selected package, or None if it is absent. This avoids the slow import."""
    package = RTX_PACKAGE if os.environ.get(RTX_VARIABLE) == "1" else "tensorrt"
    return package if find_spec(package) else None


def load_tensorrt() -> Any:
    """Return the TensorRT module. Raise `BackendError` if it is absent, broken or too old."""
    package = find_tensorrt_package()
    if package is None:
        raise BackendError(f"TensorRT is not installed. {DOCTOR_HINT}")
    try:
        trt = import_module(package)
    except (ImportError, OSError) as error:
        raise BackendError(f"TensorRT does not load: {get_first_line(error)}. {DOCTOR_HINT}") from error
    if package != RTX_PACKAGE and tuple(map(int, trt.__version__.split(".")[:2])) < MIN_VERSION:
        raise BackendError(f"TensorRT {trt.__version__} is too old. Install 10.3 or later (JetPack 6.1).")
    return trt
