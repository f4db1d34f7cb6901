"""The logger that every TensorRT call uses. Importing this module loads TensorRT."""

import sys
from typing import Any

from sista_edge.kernels.hardware.tensorrt_library import load_tensorrt

trt = load_tensorrt()
MAX_ERROR_COUNT = 3  # the first errors state the cause, and later ones follow from it


class ErrorLogger(trt.ILogger):  # type: ignore[misc,name-defined]
    """Collects errors for exception messages. `trt.Logger` writes them to stdout, which holds the results."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []
        self.echo_to_stderr = False

    def log(self, severity: Any, message: str) -> None:
        if severity not in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
            return
        line = " ".join(message.split()).rstrip(".")
        if self.echo_to_stderr:
            print(line, file=sys.stderr, flush=True)
        if len(self.errors) < MAX_ERROR_COUNT and line not in self.errors:
            self.errors.append(line)

    def pop_errors(self, default: str = "it logged no error") -> str:
        """Return the errors since the previous call as one line, or `default` if there are none."""
        text = "; ".join(self.errors)
        self.errors.clear()
        return text or default


LOGGER = ErrorLogger()  # TensorRT keeps the first logger that it receives in a process
