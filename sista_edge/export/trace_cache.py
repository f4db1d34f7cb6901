"""The cache of traced graphs. A trace takes seconds, and holds no weights."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import onnx
import onnx_ir as ir

from sista_edge.export.graph_passes import simplify_graph
from sista_edge.runtime.system.atomic_io import write_durably
from sista_edge.runtime.system.cache import compute_cache_key, get_cache_directory
from sista_edge.runtime.system.hashing import compute_sha256

PACKAGE_DIRECTORY = Path(__file__).parents[1]
TRACED_LIBRARIES = ("torch", "torchvision", "timm", "onnx", "onnx-ir", "onnxscript")
CHECKSUM_LENGTH = 64

_traces: dict[str, bytes] = {}  # so that a process traces once even if the cache directory is read-only


def load_trace(arguments: object, trace: Callable[[], ir.Model]) -> ir.Model:
    """Return a copy of the simplified result of `trace`, which the `repr` of `arguments` must determine."""
    key = compute_cache_key(arguments, _compute_code_key())
    if key not in _traces:
        path = get_cache_directory() / "traces" / f"{key}.trace"
        _traces[key] = _read_trace(path) or _write_trace(path, trace())
    return ir.from_proto(onnx.load_from_string(_traces[key]))


@cache
def _compute_code_key() -> str:
    versions = list(map(metadata.version, TRACED_LIBRARIES))
    source_hashes = list(map(compute_sha256, sorted(PACKAGE_DIRECTORY.rglob("*.py"))))
    return compute_cache_key(versions, source_hashes)


def _read_trace(path: Path) -> bytes | None:
    """Return None if `path` is missing or damaged."""
    with suppress(OSError):
        content = path.read_bytes()
        graph = content[CHECKSUM_LENGTH:]
        if content.startswith(compute_sha256(graph).encode()):
            return graph
    return None


def _write_trace(path: Path, model: ir.Model) -> bytes:
    simplify_graph(model)
    graph: bytes = ir.to_proto(model).SerializeToString()
    with suppress(OSError):  # a read-only cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, compute_sha256(graph).encode() + graph)
    return graph
