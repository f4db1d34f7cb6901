import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

from sista_edge import api
from sista_edge.errors import SistaError, UsageError
from sista_edge.export.branches import load_flat_model
from sista_edge.export.onnx_export import export_twins_graph
from sista_edge.export.quantization.quantize import convert_to_symmetric, quantize_classifier
from sista_edge.export.quantization.rounding import MAX_LEVEL, with_rounded_weights
from sista_edge.export.tensorrt.classifier_engine import read_tensorrt_graph
from sista_edge.runtime.bundle.specs import ClassifierSpec, GanSpec, Preprocessing, Pruning
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_classifier
from sista_edge.runtime.data.domain_shifts import apply_false_color
from sista_edge.runtime.infer.onnx_runner import OnnxSession
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.generator import Generator
from tests.helpers import mark_slow, write_digits


def get_initializer_types(graph, rank):
    tensors = load_flat_model(graph).graph.initializer
    return {tensor.data_type for tensor in tensors if len(tensor.dims) == rank}


def test_initializers_match_graph_precision(exported):
    bundle = Bundle.open(exported)
    for precision, expected_type in (
        ("fp32", TensorProto.FLOAT),
        ("fp16", TensorProto.FLOAT16),
        ("int8", TensorProto.INT8),
    ):
        weight_types = get_initializer_types(read_tensorrt_graph(bundle, precision), rank=4)
        assert weight_types - {TensorProto.FLOAT} == {expected_type} - {TensorProto.FLOAT}
    scalar_types = get_initializer_types(read_tensorrt_graph(bundle, "int8"), rank=0)
    assert scalar_types == {TensorProto.FLOAT, TensorProto.INT8, TensorProto.INT64}  # the gate has int64 indices
    result = api.verify(model=exported, device="cpu")
    assert result.passed and {check.precision for check in result.checks} == {"fp32", "fp16", "int8"}


@pytest.mark.slow
def test_lower_precisions_preserve_accuracy(shot, tmp_path):
    model = api.adapt(shot, device="cpu", steps=20, samples=400, epochs=8).out
    for precision in ("fp16", "int8"):
        api.export(model=model, precision=precision, device="cpu")
    target = write_digits(tmp_path / "target", count=30, shift=apply_false_color)
    results = {
        precision: api.eval(target, model=model, precision=precision, device="cpu")
        for precision in ("fp32", "fp16", "int8")
    }
    for precision, result in results.items():
        assert result.precision == precision
        assert result.accuracy >= results["fp32"].accuracy - 0.01 > 0.3


@pytest.mark.parametrize("architecture", ["mobilenetv2_035", *mark_slow("resnet10t", "test_vit")])
def test_unsigned_and_symmetric_int8_graphs_match_pytorch(architecture):
    classifier = Classifier(ClassifierSpec(architecture, tuple("abcdefgh"), Preprocessing(32)))
    images = torch.randint(256, (16, 3, 32, 32)).float()
    with torch.no_grad():
        for _ in range(30):  # estimates the batch norm statistics
            classifier(images)
        expected = classifier.eval()(images).numpy()
    unsigned = quantize_classifier(classifier, images)
    for graph in (unsigned, convert_to_symmetric(unsigned)):
        actual = OnnxSession(graph, architecture).run(images=images.numpy())
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.8


def test_rounded_weights_are_on_grid_with_lower_error_than_round_to_nearest():
    classifier, nearest = (load_classifier(Bundle.open("digits"), torch.device("cpu")) for _ in range(2))
    images = torch.nn.functional.interpolate(255 * torch.rand(64, 3, 6, 6), 32, mode="bilinear")
    calibration_images, held_out_images = images.chunk(2)
    rounded = with_rounded_weights(classifier, calibration_images)
    for rounded_weight, weight in zip(rounded.parameters(), nearest.parameters(), strict=True):
        if weight.ndim == 4:
            step = weight.abs().amax((1, 2, 3), keepdim=True) / MAX_LEVEL
            weight.copy_((weight / step).round() * step)
            assert torch.allclose(rounded_weight / step, (rounded_weight / step).round(), atol=1e-3)
            assert torch.allclose(rounded_weight.abs().amax((1, 2, 3)), weight.abs().amax((1, 2, 3)))
    errors = [(network(held_out_images) - classifier(held_out_images)).std() for network in (rounded, nearest)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_auto_precision_is_fp32_on_cpu(adapted, exported, shot, backend):
    expected = api.predict(shot, model=adapted, backend=backend, device="cpu")
    actual = api.predict(shot, model=exported, backend=backend, device="cpu")
    assert actual.precision == "fp32"
    assert actual.predictions == expected.predictions


def test_explicit_precision_is_used_or_rejected(adapted, exported, shot):
    with pytest.raises(SistaError, match=r"export --model \S+ --precision int8"):
        api.predict(shot, model=adapted, precision="int8")
    with pytest.raises(UsageError, match="runs in fp32"):
        api.predict(shot, model=exported, backend="torch", precision="fp16")
    graph_path = exported / "classifier.int8.onnx"
    assert api.predict(shot, model=graph_path).precision == "int8"
    with pytest.raises(SistaError, match="is in int8, not fp32"):
        api.predict(shot, model=graph_path, precision="fp32")


def test_fp16_demodulates_in_float32():
    spec = GanSpec.create_tapered(32, 16)
    model = onnx.load_from_string(export_twins_graph(spec, Pruning("zero", 30, 3), "onnxruntime", "fp16"))
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    for op, expected_type in (("Sqrt", TensorProto.FLOAT), ("LeakyRelu", TensorProto.FLOAT16)):
        nodes = [node for node in graph.node if node.op_type == op and "layers" in node.name]
        assert len(nodes) == 14 and {types[node.output[0]] for node in nodes} == {expected_type}


@torch.no_grad()
def test_fp16_generator_does_not_overflow_on_large_styles():
    generator = Generator(GanSpec.create_tapered(32, 16))
    for layer in generator.layers:
        layer.affine.weight *= 1e5
    codes = generator.sample_codes(2)
    expected = generator(codes)
    assert (generator(codes, dtype=torch.float16) - expected).abs().mean() < 0.01 * expected.abs().mean()
