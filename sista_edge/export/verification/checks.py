"""One comparison of a backend with PyTorch."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sista_edge.errors import BackendError
from sista_edge.options import Precision
from sista_edge.runtime.infer.runner import Program, Runner
from sista_edge.runtime.models.sampler import Sampler

type Executor = Runner | Program | Sampler

FAILURE_HINTS = {
    Precision.FP32: "another backend",
    Precision.FP16: "a higher `precision`",
    Precision.INT8: "a higher `precision`, or `calibration` with typical images",
}


@dataclass(frozen=True)
class Check:
    """The field names are JSON keys. `backend` is for display, as in "tensorrt (cuda:0)"."""

    subject: str
    backend: str
    precision: Precision
    batch_size: int
    error: float
    tolerance: float
    passed: bool

    @classmethod
    def from_error(
        cls, subject: str, executor: Executor, precision: Precision, batch_size: int, error: float, tolerance: float
    ) -> Self:
        error = float(error) if math.isfinite(error) else sys.float_info.max  # JSON has no NaN or infinity
        backend = f"{executor.backend} ({executor.device})"
        return cls(subject, backend, precision, batch_size, error, tolerance, passed=error <= tolerance)


def require_passed(checks: Iterable[Check]) -> None:
    """Raise `BackendError` for the first of `checks` that failed."""
    for check in checks:
        if not check.passed:
            raise BackendError(
                f"The {check.precision} {check.subject} check fails on {check.backend} at batch size "
                f"{check.batch_size}: error {check.error:.2g} against PyTorch, limit {check.tolerance:g}. "
                f"The export was discarded. Try {FAILURE_HINTS[check.precision]}."
            )
