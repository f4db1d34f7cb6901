"""Real engines, built by TensorRT-RTX with no GPU. Nothing here loads or runs one."""

import platform
import signal
import subprocess

import onnx
import pytest
import torch

from sista_edge.errors import BackendError
from sista_edge.export.onnx_export import export_classifier_graph, export_pruning_graph, export_twins_graph
from sista_edge.export.tensorrt import builder
from sista_edge.export.tensorrt.builder import build_engine, get_workspace_bytes
from sista_edge.export.tensorrt.classifier_engine import read_tensorrt_graph
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.kernels.hardware.tensorrt_library import RTX_PACKAGE, RTX_VARIABLE, find_tensorrt_package
from sista_edge.options import AUTO_DEVICE, GRAPH_PRECISIONS, Backend, Precision, PruneMode
from sista_edge.progress import Progress
from sista_edge.runtime.bundle.specs import ClassifierSpec, GanSpec, Preprocessing, Pruning
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.system.devices import find_gpu
from tests.helpers import interrupt_at

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorRT-RTX is for x86-64")
ENGINE_MAGIC = (b"ftrt", b"vtrt")  # TensorRT, and TensorRT-RTX


@pytest.fixture(autouse=True)
def tensorrt_rtx_fallback(monkeypatch):
    if not (find_tensorrt_package() and find_gpu(AUTO_DEVICE)):
        monkeypatch.setenv(RTX_VARIABLE, "1")


def build_test_engine(graph, max_batch_size, callback=None):
    gpu = None if find_tensorrt_package() == RTX_PACKAGE else find_gpu(AUTO_DEVICE)
    return build_engine(graph, "test", max_batch_size, gpu, Progress.from_callback(callback))


@pytest.mark.parametrize("precision", GRAPH_PRECISIONS)
def test_classifier_builds_without_plugin(exported, precision):
    steps = []
    engine = build_test_engine(
        read_tensorrt_graph(Bundle.open(exported), precision), 128, lambda *step: steps.append(step)
    )
    assert engine.startswith(ENGINE_MAGIC) and b"PercentilePrune" not in engine
    assert len(steps) > 2 and steps[-1][1] == steps[-1][2]


def test_gated_classifier_with_input_adapter_builds():
    parts = {"adapter_widths": (8, 8, 8), "gate": "network", "calibrated": True, "network_size": 32}
    classifier = Classifier(ClassifierSpec("test_resnet", ("a", "b"), Preprocessing(45), **parts)).eval()
    assert build_test_engine(export_classifier_graph(classifier, Precision.FP16), 8).startswith(ENGINE_MAGIC)


@pytest.mark.parametrize(
    ("spec", "mode", "precision"),
    [
        (GanSpec.create_tapered(32, 96), PruneMode.REWIND, Precision.FP32),
        pytest.param(GanSpec.create_config_f(256), PruneMode.ZERO, Precision.FP16, marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "size", value),
)
def test_generator_builds_with_plugin(spec, mode, precision):
    pruning = Pruning(mode, 50, spec.get_style_index(8 / 18))
    graph = export_twins_graph(spec, pruning, Backend.TENSORRT, precision)
    nodes = [node for node in onnx.load_from_string(graph).graph.node if node.op_type == "PercentilePrune"]
    input_count = 3 if mode == PruneMode.REWIND else 2
    assert [len(node.input) for node in nodes] == [input_count] * (spec.style_count - 1 - pruning.first_layer)
    engine = build_test_engine(graph, spec.batch_size)
    assert engine.startswith(ENGINE_MAGIC) and b"PercentilePrune" in engine


def export_op_graph(backend):
    return export_pruning_graph(50, {"x": torch.zeros(2, 2, 256, 256), "gate": torch.ones(2).int()}, backend)


def test_op_builds_as_plugin_but_not_from_standard_ops():
    assert b"PercentilePrune" in build_test_engine(export_op_graph(Backend.TENSORRT), 3)
    with pytest.raises(BackendError, match=r"^TensorRT cannot build the test: [^\n]*3840[^\n]*$"):
        build_test_engine(export_op_graph(Backend.ONNXRUNTIME), 3)


def test_workspace_is_capped(monkeypatch):
    assert get_workspace_bytes(Gpu(0, "Orin", "sm_87", 8 << 30)) == 2 << 30
    assert get_workspace_bytes(Gpu(0, "H100", "sm_90", 80 << 30)) == 4 << 30
    monkeypatch.setattr(builder, "MAX_WORKSPACE_BYTES", 1024)  # less than the plugin requires
    with pytest.raises(BackendError, match=r"^TensorRT cannot build the test: [^\n]*Error Code[^\n]*$"):
        build_test_engine(export_op_graph(Backend.TENSORRT), 3)


def test_interrupted_build_leaves_no_process(monkeypatch):
    graph = export_op_graph(Backend.TENSORRT)
    workers = []

    class RecordedProcess(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            if "sista_edge.export.tensorrt.build_worker" in command:
                workers.append(self)

    monkeypatch.setattr(subprocess, "Popen", RecordedProcess)
    with pytest.raises(KeyboardInterrupt):
        build_test_engine(graph, 3, interrupt_at("Building an engine: test", 1))
    assert [worker.wait(timeout=30) for worker in workers] == [-signal.SIGKILL]
