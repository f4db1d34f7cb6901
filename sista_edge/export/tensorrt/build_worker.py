"""The subprocess that builds one engine. It prints progress to stdout, and a failure to stderr."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from sista_edge.errors import get_first_line
from sista_edge.kernels.hardware.tensorrt_library import load_tensorrt
from sista_edge.kernels.hardware.tensorrt_logger import LOGGER
from sista_edge.kernels.pruning import plugin

trt = load_tensorrt()


class _ProgressMonitor(trt.IProgressMonitor):  # type: ignore[misc,name-defined]
    """Prints `step DONE TOTAL` for the outermost phase."""

    def __init__(self) -> None:
        trt.IProgressMonitor.__init__(self)
        self.step_counts: dict[str, int] = {}

    def phase_start(self, phase: str, parent_phase: str | None, step_count: int) -> None:
        if parent_phase is None:
            self.step_counts[phase] = step_count

    def step_complete(self, phase: str, step: int) -> bool:
        # Every step prints. If the parent process has exited, the write raises and cancels the build.
        print(f"step {step + 1} {self.step_counts[phase]}" if phase in self.step_counts else "", flush=True)
        return True

    def phase_finish(self, phase: str) -> None:
        self.step_counts.pop(phase, None)


def build_serialized_engine(graph: bytes, max_batch_size: int, workspace_bytes: int) -> Any:
    """Return TensorRT's buffer with the engine of `graph`, or exit with the logged error."""
    plugin.register_plugin()
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse(graph):
        raise SystemExit("it cannot parse the graph: " + " ".join(parser.get_error(0).desc().split()))
    profile = builder.create_optimization_profile()
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        shape = tuple(tensor.shape)
        if shape[:1] == (-1,):
            max_shape = (max_batch_size, *shape[1:])
            profile.set_shape(tensor.name, (1, *shape[1:]), max_shape, max_shape)  # min, optimal, max
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
    config.progress_monitor = _ProgressMonitor()
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise SystemExit(LOGGER.pop_errors())
    return engine


def main(graph_path: str, engine_path: str, max_batch_size: int, workspace_bytes: int, gpu_index: int | None) -> None:
    LOGGER.echo_to_stderr = True  # so that the parent process has the last error if TensorRT aborts
    context: Any = nullcontext()
    if gpu_index is not None:
        from sista_edge.kernels.hardware.driver import use_primary_context

        context = use_primary_context(gpu_index)
    try:
        with context:
            content = build_serialized_engine(Path(graph_path).read_bytes(), max_batch_size, workspace_bytes)
    except Exception as error:  # the bindings raise generic exceptions, and log the cause
        raise SystemExit(LOGGER.pop_errors(default=get_first_line(error))) from error
    Path(engine_path).write_bytes(content)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
