"""The host side of the GPU paths: buffers, kernel launches, the engine cache and backend selection.

ONNX Runtime on the CPU is the mock engine, so these tests do not cover inference by TensorRT.
"""

import ctypes
import gc
import os
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from sista_edge import api
from sista_edge.commands import backend_selection
from sista_edge.commands.backend_selection import open_runner
from sista_edge.errors import BackendError
from sista_edge.export.onnx_export import export_twins_graph
from sista_edge.export.tensorrt import classifier_engine, engine_cache
from sista_edge.kernels.hardware.driver import use_primary_context
from sista_edge.kernels.hardware.gpus import Driver, Gpu, find_driver
from sista_edge.kernels.hardware.tensorrt_library import find_tensorrt_package
from sista_edge.options import CPU_DEVICE, GRAPH_PRECISIONS, Backend, ExecutionConfig, Precision, PruneMode
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.infer.compiled_sampler import create_batch_inputs
from sista_edge.runtime.infer.gpu_runner import GpuRunner
from sista_edge.runtime.infer.onnx_runner import OnnxRunner, OnnxSession
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.cache import get_cache_directory
from sista_edge.runtime.system.torch_config import DTYPES
from tests.helpers import QUICK, edit_manifest
from tests.kernels.host_kernel import HostKernel

LIBC = ctypes.CDLL(None)
LIBCUDA = ctypes.CDLL("libcuda.so.1")
STREAM_HANDLE = 64
needs_tensorrt = pytest.mark.skipif(not find_tensorrt_package(), reason="needs TensorRT's Python classes")


class MockEngine(OnnxSession):
    backend = Backend.TENSORRT

    def __init__(self, content, gpu):
        super().__init__(content, "The mock engine")
        self.device = "cuda:0"

    def execute_graph(self, bindings, stream):
        assert bindings["images"].shape[0] <= 128, "batch size exceeds the engine's profile"
        assert LIBCUDA.cuStreamSynchronize(ctypes.c_void_p(stream)) == 0
        super().execute_graph(bindings, stream)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(os.environ["EXPORTED_BUNDLE"], tmp_path / "model")


@pytest.fixture
def tensorrt(monkeypatch):
    library = SimpleNamespace(__name__="tensorrt", __version__="10.3.0", build_count=0, edit_graph=bytes)

    def build_engine(graph, *_):
        library.build_count += 1
        return library.edit_graph(graph)

    monkeypatch.setattr(engine_cache, "load_tensorrt", lambda: library)
    monkeypatch.setattr(classifier_engine, "load_engine", MockEngine)
    monkeypatch.setattr(classifier_engine, "build_engine", build_engine)
    return library


def get_selection(model, shot, **options):
    """Return the backend, the device and the precision that `predict` selects."""
    result = api.predict(shot, model=model, **options)
    return result.backend, result.device, result.precision


def list_engines():
    return list(get_cache_directory().glob("engines/*.engine"))


def test_find_driver_reports_gpu_and_version():
    assert find_driver() == Driver((Gpu(0, "Mock GPU", "sm_87", 8 << 30),), (13, 2))


@pytest.mark.parametrize("precision", GRAPH_PRECISIONS)
def test_large_batches_are_split_over_the_same_buffers(model, tensorrt, precision):
    runner = open_runner(model, ExecutionConfig(Backend.TENSORRT, precision=precision))
    cpu_runner = open_runner(model, ExecutionConfig(Backend.TORCH, CPU_DEVICE))
    gc.collect()
    for count in (1, 128, 300, 2):
        pixels = np.random.default_rng(count).integers(96, size=(count, 32, 32, 3), dtype=np.uint8)
        actual = runner.compute_logits(pixels)
        expected = cpu_runner.compute_logits(pixels)
        assert np.abs(actual - expected).max() < (0.3 if precision is Precision.INT8 else 0.02)
        assert LIBCUDA.count_allocations() == 4
    del runner
    gc.collect()
    assert LIBCUDA.count_allocations() == 0


@needs_tensorrt
def test_auto_uses_exported_fp16_engine(model, shot, tensorrt):
    api.export(model=model, format="tensorrt", precision="fp16")
    assert (
        get_selection(model, shot) == get_selection(model, shot, backend="tensorrt") == ("tensorrt", "cuda:0", "fp16")
    )
    assert get_selection(model, shot, precision="fp32") == ("onnxruntime", "cpu", "fp32")
    assert get_selection(model, shot, device="cpu") == ("onnxruntime", "cpu", "fp32")
    assert get_selection(shutil.copytree(model, "moved"), shot)[0] == "tensorrt"
    assert get_selection("digits", shot)[0] == "onnxruntime"
    assert tensorrt.build_count == 1


@pytest.mark.parametrize("cached_precision", [None, "int8"])
def test_cached_engine_does_not_change_precision_or_device(model, shot, tensorrt, cached_precision):
    if cached_precision:
        get_selection(model, shot, backend="tensorrt", precision=cached_precision)
    assert (
        get_selection(model, shot) == get_selection(model, shot, backend="tensorrt") == ("tensorrt", "cuda:0", "fp16")
    )
    assert get_selection(model, shot, precision="int8") == ("tensorrt", "cuda:0", "int8")


def test_auto_is_fp32_without_fp16_graph(model, shot, tensorrt):
    edit_manifest(model, lambda manifest: manifest["files"].pop("classifier.fp16.onnx"))
    assert get_selection(model, shot) == ("onnxruntime", "cpu", "fp32")
    assert (
        get_selection(model, shot, backend="tensorrt") == get_selection(model, shot) == ("tensorrt", "cuda:0", "fp32")
    )


def test_auto_skips_build_if_cuda_provider_works(model, shot, tensorrt, monkeypatch):
    def open_graph(content, name, gpu):
        return OnnxRunner(content, name)

    monkeypatch.setattr(backend_selection, "open_onnx_runner", open_graph)
    assert open_runner(model, ExecutionConfig()).precision == "fp16"
    assert tensorrt.build_count == 0


@pytest.mark.parametrize("fault", ["truncated", "deleted", "bad record", "newer tensorrt"])
def test_stale_or_damaged_engine_is_rebuilt(model, shot, tensorrt, fault):
    get_selection(model, shot, backend="tensorrt")
    (engine,) = list_engines()
    {
        "truncated": lambda: engine.write_bytes(engine.read_bytes()[:-1]),
        "deleted": engine.unlink,
        "bad record": lambda: engine.with_suffix(".json").write_text("[1"),
        "newer tensorrt": lambda: setattr(tensorrt, "__version__", "11.1.0"),
    }[fault]()
    assert get_selection(model, shot)[0] == get_selection(model, shot)[0] == "tensorrt"
    assert tensorrt.build_count == 2


def test_engine_that_fails_verification_is_never_used(model, shot, tensorrt):
    def accumulate_logits_over_batch(graph):
        proto = onnx.load_from_string(graph)
        proto.graph.node[-1].output[0] = "row_logits"
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "axis"))
        proto.graph.node.append(onnx.helper.make_node("CumSum", ["row_logits", "axis"], ["logits"]))
        return proto.SerializeToString()

    get_selection(model, shot, backend="tensorrt")
    tensorrt.edit_graph = accumulate_logits_over_batch
    tensorrt.__version__ = "11.1.0"
    assert get_selection(model, shot)[0] == get_selection(model, shot)[0] == "onnxruntime"
    assert tensorrt.build_count == 2, "auto repeats a build that has failed"
    with pytest.raises(BackendError, match="check fails on tensorrt"):
        get_selection(model, shot, backend="tensorrt")
    assert len(list_engines()) == 1


def test_load_failure_keeps_cached_engine(model, shot, tensorrt, monkeypatch):
    def raise_out_of_memory(content, gpu):
        raise BackendError("No memory.")

    get_selection(model, shot, backend="tensorrt")
    with monkeypatch.context() as patch:
        patch.setattr(classifier_engine, "load_engine", raise_out_of_memory)
        assert get_selection(model, shot)[0] == "onnxruntime"
    assert get_selection(model, shot)[0] == "tensorrt" and tensorrt.build_count == 1


@needs_tensorrt
def test_verify_rejects_cached_engine_that_fails(model, shot, tensorrt, monkeypatch):
    result = api.export(model=model, format="tensorrt", precision="fp16")
    assert result.skipped.keys() == {"tensorrt generator"}
    with monkeypatch.context() as patch:
        patch.setattr(MockEngine, "execute_graph", lambda *_: None)
        assert not api.verify(model=model).passed
    assert get_selection(model, shot)[0] == "onnxruntime"


@needs_tensorrt
def test_verify_rejects_only_the_failing_precision(model, shot, tensorrt, monkeypatch):
    assert api.verify(model=model, backend="tensorrt").passed
    assert tensorrt.build_count == 3

    compute_logits = GpuRunner.compute_logits

    def negate_fp16_logits(runner, pixels):
        logits = compute_logits(runner, pixels)
        return -logits if runner.precision is Precision.FP16 else logits

    monkeypatch.setattr(GpuRunner, "compute_logits", negate_fp16_logits)
    assert not api.verify(model=model).passed
    assert get_selection(model, shot)[0] == "onnxruntime"
    assert get_selection(model, shot, precision="fp32")[0] == "tensorrt"
    assert tensorrt.build_count == 3


def test_bundle_without_graph_runs_on_torch(shot):
    api.adapt(shot, export=False, device="cpu", **QUICK)
    assert get_selection("adapted", shot, precision="fp32")[0] == "torch"


def test_unwritable_cache_raises_before_build(model, shot, tensorrt, monkeypatch):
    monkeypatch.setenv("SISTA_EDGE_CACHE", str(shot))
    with pytest.raises(BackendError, match="Set SISTA_EDGE_CACHE"):
        get_selection(model, shot, backend="tensorrt")
    assert tensorrt.build_count == 0 and get_selection(model, shot)[0] == "onnxruntime"


def test_explicit_device_never_falls_back_to_cpu(model, shot):
    for source in (model, model / "classifier.onnx"):
        with pytest.raises(BackendError, match="ONNX Runtime"):
            get_selection(source, shot, backend="onnxruntime", device="cuda")
    with pytest.raises(BackendError, match="no device 'cuda:1'"):
        get_selection(model, shot, backend="tensorrt", device="cuda:1")


@needs_tensorrt
def test_verify_checks_cached_engines_and_reports_skipped_backends(model, shot, tensorrt):
    assert "No engine has been built" in api.verify(model=model, precision="fp16").skipped["tensorrt"]
    get_selection(model, shot, backend="tensorrt", precision="fp16")
    result = api.verify(model=model)
    engine_checks = [check for check in result.checks if check.backend == "tensorrt (cuda:0)"]
    assert result.passed
    assert {(check.precision, check.batch_size) for check in engine_checks} == {
        ("fp16", size) for size in (1, 2, 7, 32, 129)
    }
    assert "onnxruntime (cuda:0)" in result.skipped


@needs_tensorrt
def test_engine_load_error_has_logged_cause_and_leaves_stdout_empty(capfd):
    """This is the real TensorRT-RTX, which rejects either the mock driver or the content."""
    with pytest.raises(BackendError, match=r"^TensorRT cannot [^\n]+ on the Mock GPU: [^\n]*Error Code"):
        engine_cache.load_engine(b"not an engine", find_driver().gpus[0])
    LIBC.fflush(None)
    assert capfd.readouterr().out == ""


@needs_tensorrt
@pytest.mark.parametrize(
    ("size", "mode", "precision"),
    [
        pytest.param(32, PruneMode.ZERO, Precision.FP32, marks=pytest.mark.slow),
        (32, PruneMode.REWIND, Precision.FP16),
        pytest.param(256, PruneMode.ZERO, Precision.FP32, marks=pytest.mark.slow),
    ],
)
def test_plugin_graph_matches_torch_twins(tmp_path, size, mode, precision):
    """ONNX's reference evaluator calls the plugin's `enqueue`, whose launches run prune.cu on the host."""
    from sista_edge.kernels.pruning import plugin

    kernel = HostKernel(tmp_path, 8 * DTYPES[precision].itemsize).library
    streams = set()
    pointer = ctypes.c_void_p

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, pointer, pointer)
    def launch_kernel(name, blocks, threads, stream, job):
        streams.add(stream)
        kernel.launch(getattr(kernel, name.decode()), blocks, threads, pointer(job), False)

    pointer.in_dll(LIBCUDA, "launch_hook").value = ctypes.cast(launch_kernel, pointer).value

    class PercentilePrune(OpRun):
        op_domain = "sista_edge"

        def _run(self, *inputs, rank, **_):
            original = plugin.PrunePlugin(rank)
            deserialized = plugin.PruneCreator().create_plugin("", original.get_fields_to_serialize(), None)
            inputs = [np.ascontiguousarray(array) for array in inputs]
            x = inputs[0]
            descriptor = plugin.trt.DynamicPluginTensorDesc()
            descriptor.desc.dims = plugin.trt.Dims(x.shape)
            descriptor.max = plugin.trt.Dims(x.shape)
            descriptor.desc.type = plugin.trt.float16 if x.dtype == np.float16 else plugin.trt.float32
            workspace = np.empty(deserialized.get_workspace_size([descriptor], None), np.uint8)
            out = np.empty_like(x)
            addresses = [array.ctypes.data for array in inputs]
            with use_primary_context(0):
                deserialized.enqueue(
                    [descriptor.desc], None, addresses, [out.ctypes.data], workspace.ctypes.data, STREAM_HANDLE
                )
            return (out,)

    spec = GanSpec((2,) * (size.bit_length() - 2), 8, 1)
    pruning = Pruning(mode, 30, spec.style_count - (3 if size == 32 else 2))
    sampler = Sampler(Generator(spec), Generator(spec), pruning).requires_grad_(False)
    latents = sampler.sample_latents(2)
    gates = sampler.sample_gates(2)
    noise = sampler.target.sample_noise(2)
    gates[0] = True
    gates[1, -1] = False
    evaluator = ReferenceEvaluator(
        export_twins_graph(spec, pruning, Backend.TENSORRT, precision), new_ops=[PercentilePrune, *FAST_OPS]
    )
    tensors = sampler.state_dict() | create_batch_inputs(latents, gates, noise)
    actual = evaluator.run(None, {name: tensors[name].numpy() for name in evaluator.input_names})
    for images, expected in zip(actual, sampler.generate_twins(latents, gates, noise), strict=True):
        assert np.abs(images - expected.numpy()).mean() < 0.01 * expected.abs().mean()
    assert streams == {STREAM_HANDLE}


class _Convolution(OpRun):
    """Calls PyTorch, because the evaluator's convolutions are slow Python loops."""

    def _run(self, x, weight, *, strides, pads, group, **_):
        tensors = (torch.from_numpy(array.astype(np.float32)) for array in (x, weight))
        return (self.function(*tensors, stride=strides, padding=pads[:2], groups=group).numpy().astype(x.dtype),)


FAST_OPS = [
    type(name, (_Convolution,), {"op_domain": "", "function": staticmethod(function)})
    for name, function in (("Conv", torch.conv2d), ("ConvTranspose", torch.conv_transpose2d))
]
