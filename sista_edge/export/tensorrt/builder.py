"""TensorRT builds. Each runs in a subprocess, whose exit releases all of its memory. Torch-free."""

import json
import os
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

from sista_edge.errors import BackendError
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.kernels.hardware.tensorrt_library import RTX_PACKAGE, load_tensorrt
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.system.subprocesses import run_module

MAX_WORKSPACE_BYTES = 4 << 30
STEP_PATTERN = re.compile(r"step (?P<done>\d+) (?P<total>\d+)")  # printed by `build_worker`


def get_workspace_bytes(gpu: Gpu | None) -> int:
    """Return at most a quarter of the memory of `gpu`, because a Jetson's is also its system memory."""
    return min(MAX_WORKSPACE_BYTES, gpu.memory_bytes // 4) if gpu else MAX_WORKSPACE_BYTES


def build_engine(graph: bytes, name: str, max_batch_size: int, gpu: Gpu | None, progress: Progress) -> bytes:
    """Return the serialized engine of `graph`, for batch sizes from 1 to `max_batch_size`.

    Progress events and errors refer to it as `name`. Only TensorRT-RTX can build if `gpu` is None.
    """
    step_count = 1

    def report_step(line: str) -> None:
        nonlocal step_count
        if match := STEP_PATTERN.fullmatch(line):
            step_count = int(match["total"])
            progress.report_units(Stage.BUILD_ENGINE, int(match["done"]), step_count, name)

    progress.report_units(Stage.BUILD_ENGINE, 0, step_count, name)
    with tempfile.TemporaryDirectory() as directory:
        graph_path = Path(directory, "graph.onnx")
        engine_path = Path(directory, "graph.engine")
        graph_path.write_bytes(graph)
        gpu_index = gpu.index if gpu else None
        arguments = [str(graph_path), str(engine_path), max_batch_size, get_workspace_bytes(gpu), gpu_index]
        environment = _create_rtx_symlink(Path(directory))
        failure = run_module(f"{__package__}.build_worker", json.dumps(arguments), report_step, environment)
        if failure:
            raise BackendError(f"TensorRT cannot build the {name}: {failure}. Use another backend.")
        # TensorRT does not report the steps that it skips.
        progress.report_units(Stage.BUILD_ENGINE, step_count, step_count, name)
        return engine_path.read_bytes()


def _create_rtx_symlink(directory: Path) -> dict[str, str]:
    """Create TensorRT-RTX's unversioned library name in `directory`, and return the environment for it.

    The wheel lacks that name, and without it the parser aborts on a plugin node.
    """
    module_spec = find_spec(f"{RTX_PACKAGE}_libs") if load_tensorrt().__name__ == RTX_PACKAGE else None
    if module_spec is None:
        return {}
    library_path = next(Path(str(module_spec.origin)).parent.glob(f"lib{RTX_PACKAGE}.so.*"))
    (directory / f"lib{RTX_PACKAGE}.so").symlink_to(library_path)
    search_paths = filter(None, (str(directory), os.environ.get("LD_LIBRARY_PATH")))
    return {"LD_LIBRARY_PATH": os.pathsep.join(search_paths)}
