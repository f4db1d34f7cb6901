"""A TensorRT engine, loaded on one GPU. Torch-free."""

from collections.abc import Mapping

from sista_edge.errors import DOCTOR_HINT, BackendError, StaleEngineError
from sista_edge.kernels.hardware.driver import use_primary_context
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.kernels.hardware.tensorrt_library import load_tensorrt
from sista_edge.kernels.hardware.tensorrt_logger import LOGGER
from sista_edge.kernels.pruning import plugin
from sista_edge.options import Backend
from sista_edge.runtime.infer.runner import Binding


class TensorRtEngine:
    """A `Program`. TensorRT reports a failure by returning None or False, and logs the cause."""

    backend = Backend.TENSORRT

    def __init__(self, content: bytes, gpu: Gpu) -> None:
        trt = load_tensorrt()
        plugin.register_plugin()
        self.gpu = gpu
        self.device = f"cuda:{gpu.index}"
        with use_primary_context(gpu.index):
            try:
                runtime = trt.Runtime(LOGGER)
            except TypeError as error:  # how the bindings report a constructor that returned null
                raise BackendError(self._format_failure("start")) from error
            # The bindings keep the runtime and the engine alive for as long as the context is.
            engine = runtime.deserialize_cuda_engine(content)
            if engine is None:
                raise StaleEngineError(self._format_failure("load its engine"))
            self.context = engine.create_execution_context()
        if self.context is None:
            raise BackendError(self._format_failure("start its engine", "Free some of the GPU's memory."))
        self.tensor_names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        input_mode = trt.TensorIOMode.INPUT
        self.inputs = tuple(name for name in self.tensor_names if engine.get_tensor_mode(name) == input_mode)

    def execute_graph(self, bindings: Mapping[str, Binding], stream: int) -> None:
        with use_primary_context(self.gpu.index):
            is_enqueued = (
                all(self.context.set_input_shape(name, bindings[name].shape) for name in self.inputs)
                and all(self.context.set_tensor_address(name, bindings[name].address) for name in self.tensor_names)
                and self.context.execute_async_v3(stream)
            )
        if not is_enqueued:
            raise BackendError(self._format_failure("run its engine"))

    def _format_failure(self, action: str, hint: str = DOCTOR_HINT) -> str:
        return f"TensorRT cannot {action} on the {self.gpu.name}: {LOGGER.pop_errors()}. {hint}"
