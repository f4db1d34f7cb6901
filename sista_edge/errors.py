"""Expected failures. Each message is one line with the cause and the fix.

A message names a parameter of the API in backticks: `source_data`, `device='cpu'` or `export=False`.
The command line renders these as its flags.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

PARAMETER_PATTERN = re.compile(r"`(?P<name>[a-z][a-z_]*)(?:=(?P<value>[^`]+))?`")
OUT_OF_MEMORY_PATTERN = re.compile(
    r"out.of.memory|(can't|cannot|failed to) allocate|bad.alloc|alloc.failed", re.IGNORECASE
)
DOCTOR_HINT = "Run 'sista-edge doctor' for the fix, or use `device='cpu'`."


class SistaError(Exception):
    """The base class of all expected failures."""

    @property
    def parameters(self) -> tuple[str, ...]:
        """The API parameters that the message names, in order."""
        return tuple(dict.fromkeys(match["name"] for match in PARAMETER_PATTERN.finditer(str(self))))


class UsageError(SistaError):
    """An option is out of range, or conflicts with another."""


class ImageError(SistaError):
    """A file cannot be decoded as an image."""


class ImageMemoryError(ImageError):
    """An allocation failed while one image was decoded."""


class BundleError(SistaError):
    """A bundle is missing, damaged or lacks a required network."""


class BackendError(SistaError):
    """A backend is unavailable on this machine. Automatic selection skips it."""


class StaleEngineError(BackendError):
    """TensorRT rejects an engine file, which a rebuild may fix."""


class OutOfMemoryError(SistaError):
    """An allocation failed on the host or the GPU."""


def format_flag(parameter: str) -> str:
    """Return the command-line flag of an API `parameter`."""
    return "--" + parameter.replace("_", "-")


def format_command(command: str, *arguments: object, **options: object) -> str:
    """Return a shell-quoted `sista-edge` command line for a hint. Options that are None are omitted."""
    words = ["sista-edge", command, *map(str, arguments)]
    for parameter, value in options.items():
        if value is not None:
            words += [format_flag(parameter), str(value)]
    return shlex.join(words)


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name if the message is empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def is_out_of_memory(error: BaseException | None) -> bool:
    """Check `error` and its causes. PyTorch's CPU allocator, ONNX Runtime and CUDA have no such type."""
    if error is None:
        return False
    # A SistaError can quote the user's text, so its message is not matched.
    has_message = not isinstance(error, SistaError) and bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
    return isinstance(error, MemoryError) or has_message or is_out_of_memory(error.__cause__)


@contextmanager
def translate_memory_errors(hint: str) -> Iterator[None]:
    """Re-raise any allocation failure in the block as an `OutOfMemoryError` that suggests `hint`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"Memory ran out. Close other programs, or use {hint}.") from error
