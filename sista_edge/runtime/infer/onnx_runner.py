"""Graphs and the classifier on ONNX Runtime. Torch-free."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sista_edge.errors import DOCTOR_HINT, BackendError, BundleError, get_first_line
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.options import Backend, Precision
from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.data.decoding import Pixels
from sista_edge.runtime.infer.runner import Binding, Logits

METADATA_KEY = "sista_edge.classifier"
PRECISION_KEY = "sista_edge.precision"
CUDA_PROVIDER = "CUDAExecutionProvider"


def require_onnxruntime(alternative: str = "") -> None:
    """Raise `BackendError` if ONNX Runtime is missing. `alternative` continues the hint's sentence."""
    if not find_spec("onnxruntime"):
        raise BackendError(f"ONNX Runtime is not installed. Run 'pip install onnxruntime'{alternative}.")


def load_onnxruntime() -> Any:
    require_onnxruntime()
    # Official builds upload usage events under a device ID, unless this is set before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime

        onnxruntime.set_default_logger_severity(4)
    except (AttributeError, ImportError) as error:  # after one of its two packages is uninstalled
        raise BackendError(f"ONNX Runtime does not load: {get_first_line(error)}. {DOCTOR_HINT}") from error
    return onnxruntime


class OnnxSession:
    """A session for the serialized graph `content`, on `gpu` or the CPU. Errors refer to it as `name`."""

    backend = Backend.ONNXRUNTIME

    def __init__(self, content: bytes, name: str, gpu: Gpu | None = None, *, optimize: bool = True) -> None:
        onnxruntime = load_onnxruntime()
        self.name = name
        self.gpu = gpu
        self.device = f"cuda:{gpu.index}" if gpu else "cpu"
        providers = [_configure_cuda_provider(onnxruntime, gpu) if gpu else "CPUExecutionProvider"]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Spinning workers would take the cores from the image decoders.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with self._translate_errors("load"):
            self.session = onnxruntime.InferenceSession(content, options, providers, enable_fallback=0)
        self.session.disable_fallback()
        if gpu and CUDA_PROVIDER not in self.session.get_providers():  # it falls back to the CPU silently
            raise BackendError(f"ONNX Runtime cannot load its CUDA and cuDNN libraries. {DOCTOR_HINT}")
        self.inputs = tuple(argument.name for argument in self.session.get_inputs())
        self.outputs = tuple(argument.name for argument in self.session.get_outputs())
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map

    def run(self, **inputs: NDArray[Any]) -> NDArray[Any]:
        """Return the first output."""
        return next(iter(self.run_all(**inputs).values()))

    def run_all(self, **inputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return every output by name. `inputs` that the exporter removed as unused are ignored."""
        with self._translate_errors("run"):
            values = self.session.run(None, {name: inputs[name] for name in self.inputs})
        return dict(zip(self.outputs, values, strict=True))

    def execute_graph(self, bindings: Mapping[str, Binding], stream: int) -> None:
        """ONNX Runtime cannot use `stream`, so this synchronizes the device before and after the run."""
        location = ("cuda", self.gpu.index) if self.gpu else ("cpu", 0)
        with self._translate_errors("run"):
            io_binding = self.session.io_binding()
            for bind, names in ((io_binding.bind_input, self.inputs), (io_binding.bind_output, self.outputs)):
                for name in names:
                    address, shape, dtype = bindings[name]
                    bind(name, *location, np.dtype(dtype).type, shape, address)
            io_binding.synchronize_inputs()
            self.session.run_with_iobinding(io_binding)
            io_binding.synchronize_outputs()

    @contextmanager
    def _translate_errors(self, verb: str) -> Iterator[None]:
        """Re-raise a failure to `verb` as a `BackendError` on a GPU, and as a `BundleError` on the CPU."""
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions share no base
            message = f"{self.name} does not {verb} on {self.device}: {get_first_line(error)}"
            if self.gpu:
                raise BackendError(f"{message} {DOCTOR_HINT}") from error
            raise BundleError(f"{message} Export it again.") from error


def has_cuda_provider() -> bool:
    return CUDA_PROVIDER in load_onnxruntime().get_available_providers()


def _configure_cuda_provider(onnxruntime: Any, gpu: Gpu) -> tuple[str, dict[str, Any]]:
    if not has_cuda_provider():
        raise BackendError(f"This ONNX Runtime is built for the CPU only. {DOCTOR_HINT}")
    if hasattr(onnxruntime, "preload_dlls"):  # JetPack's builds are older than 1.21
        with redirect_stdout(io.StringIO()):  # it prints what it cannot find
            onnxruntime.preload_dlls()  # CUDA and cuDNN from pip, which a torch-free run has not loaded
    # The default times every cuDNN algorithm again for each new batch size.
    return CUDA_PROVIDER, {"device_id": gpu.index, "cudnn_conv_algo_search": "HEURISTIC"}


def read_classifier_metadata(graph: OnnxSession) -> tuple[ClassifierSpec, Precision]:
    """Return the spec and the precision that the exporter stored in `graph`."""
    try:
        spec = ClassifierSpec.from_json(json.loads(graph.metadata[METADATA_KEY]))
        return spec, Precision(graph.metadata.get(PRECISION_KEY, Precision.FP32))
    except (KeyError, TypeError, ValueError) as error:
        raise BundleError(f"{graph.name} names no classes. Use a classifier.onnx from sista-edge.") from error


class OnnxRunner:
    """The classifier graph `content` on the CPU."""

    backend = Backend.ONNXRUNTIME
    device = "cpu"

    def __init__(self, content: bytes, name: str) -> None:
        self.graph = OnnxSession(content, name)
        self.spec, self.precision = read_classifier_metadata(self.graph)

    def compute_logits(self, pixels: Pixels) -> Logits:
        return self.graph.run(images=np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32))
