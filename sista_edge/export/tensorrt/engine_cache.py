"""The cache of the engines that have passed verification on this machine. Torch-free."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from sista_edge.errors import BackendError, SistaError, StaleEngineError
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.kernels.hardware.tensorrt_library import load_tensorrt
from sista_edge.options import Precision
from sista_edge.runtime.infer.runner import Program
from sista_edge.runtime.system.atomic_io import is_writable, write_durably
from sista_edge.runtime.system.cache import CACHE_VARIABLE, compute_cache_key, get_cache_directory
from sista_edge.runtime.system.hashing import compute_sha256


class EngineKind(StrEnum):
    CLASSIFIER = "classifier"
    GENERATOR = "generator"


@dataclass(frozen=True)
class EngineCacheEntry:
    """A plain engine file, and a JSON record that is written only after the engine passes verification."""

    kind: EngineKind
    graph_key: str  # identifies the graph, and whatever else the verification depends on
    precision: Precision
    max_batch_size: int
    gpu: Gpu

    @property
    def file(self) -> Path:
        trt = load_tensorrt()
        return get_engine_directory() / f"{self._stem}-{trt.__name__}-{trt.__version__}.engine"

    @property
    def was_built(self) -> bool:
        """Whether any version of TensorRT has built this engine. This does not import TensorRT."""
        return bool(_list_records(self._stem))

    @property
    def was_rejected(self) -> bool:
        return not self.was_built and self.file.with_suffix(".rejected").exists()

    def mark_rejected(self) -> None:
        """Stop `backend='auto'` from using or rebuilding the engine. `backend='tensorrt'` rebuilds it."""
        for record_path in _list_records(self._stem):
            record_path.unlink(missing_ok=True)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.with_suffix(".rejected").touch()

    def load_or_build[Engine](
        self, load: Callable[[bytes], Engine], build: Callable[[], bytes], verify: Callable[[Engine], None], **info: Any
    ) -> Engine:
        """`load` the cached engine. If it is missing, damaged or stale, `build`, `load`, `verify` and store one.

        `verify` raises `SistaError` if the engine differs from PyTorch. `info` is added to the JSON record.
        """
        with suppress(StaleEngineError, OSError):
            content = self.file.read_bytes()
            if self._read_record().get("sha256") == compute_sha256(content):
                return load(content)
        directory = get_engine_directory()
        if not is_writable(self.file):
            raise BackendError(f"Cannot write an engine to {directory}. Set {CACHE_VARIABLE} to a writable directory.")
        try:
            content = build()
            engine = load(content)
            verify(engine)
        except SistaError:
            self.mark_rejected()
            raise
        directory.mkdir(parents=True, exist_ok=True)
        write_durably(self.file, content)
        record = {"gpu": self.gpu.name, "sha256": compute_sha256(content), **info}
        write_durably(self.file.with_suffix(".json"), json.dumps(record, indent=2).encode())
        return engine

    @property
    def _stem(self) -> str:
        key = compute_cache_key(self.graph_key, self.max_batch_size, self.gpu.name)
        return f"{self.kind}-{key}-{self.precision}-{self.gpu.architecture}"

    def _read_record(self) -> dict[str, Any]:
        """Return the JSON record, or an empty one if it is missing or damaged."""
        try:
            return dict(json.loads(self.file.with_suffix(".json").read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}


def has_cached_engine(kind: EngineKind, precision: Precision, gpu: Gpu) -> bool:
    """Whether the cache has a verified engine of `kind` and `precision` for any graph."""
    return bool(_list_records(f"{kind}-*-{precision}-{gpu.architecture}"))


def load_engine(content: bytes, gpu: Gpu) -> Program:
    """Deserialize `content` on `gpu`. The import is local because TensorRT is optional and slow to load."""
    from sista_edge.runtime.infer.tensorrt_engine import TensorRtEngine

    return TensorRtEngine(content, gpu)


def get_engine_directory() -> Path:
    return get_cache_directory() / "engines"


def _list_records(stem_pattern: str) -> list[Path]:
    with suppress(OSError):
        return list(get_engine_directory().glob(f"{stem_pattern}-*.json"))
    return []
