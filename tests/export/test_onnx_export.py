"""Properties of the exported graphs that do not depend on the network."""

import logging
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from sista_edge.errors import SistaError
from sista_edge.export import onnx_export, trace_cache
from sista_edge.export.graph_passes import serialize_model, simplify_graph
from sista_edge.export.onnx_export import export_classifier_graph
from sista_edge.export.tracing import trace_module
from sista_edge.runtime.bundle.specs import ClassifierSpec, Preprocessing
from sista_edge.runtime.infer.onnx_runner import OnnxSession
from sista_edge.runtime.models.classifier import Classifier


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def create_classifier():
    return Classifier(ClassifierSpec("convnet6", ("a", "b"), Preprocessing(32))).eval().requires_grad_(False)


def trace_function(function) -> ir.Model:
    return trace_module(FunctionModule(function), {"x": torch.zeros(2, 3)}, ["y"])


def test_export_is_reproducible_and_has_no_side_effects(monkeypatch, capfd, caplog):
    classifier = create_classifier()
    random_state = torch.get_rng_state()
    cached_graph = export_classifier_graph(classifier)
    monkeypatch.setattr(trace_cache, "_traces", {})
    monkeypatch.setenv("SISTA_EDGE_CACHE", "empty-cache")
    graph = export_classifier_graph(classifier)
    assert graph == cached_graph
    assert torch.equal(torch.get_rng_state(), random_state)
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.levelno > logging.DEBUG]
    for text in (b"pkg.", b'.py"', bytes(Path(torch.__file__).parent)):
        assert text not in graph


def test_classifiers_of_same_architecture_share_trace_but_not_weights(monkeypatch):
    export_classifier_graph(create_classifier())
    monkeypatch.delattr(onnx_export, "trace_module")
    classifier = create_classifier()
    for tensor in classifier.state_dict().values():
        if tensor.ndim == 1:  # includes the batch norm statistics
            tensor.uniform_(0.5, 1.5)
    session = OnnxSession(export_classifier_graph(classifier), "graph")
    for batch_size in (1, 3):
        images = 255 * torch.rand(batch_size, 3, 32, 32)
        np.testing.assert_allclose(session.run(images=images.numpy()), classifier(images), rtol=1e-3)


def test_batch_norm_is_folded_and_node_names_match_stored_int8_graphs():
    graph = onnx.load_from_string(export_classifier_graph(create_classifier())).graph
    names = [node.name for node in graph.node]
    assert names[:4] == [
        "/Sub",
        "/Div",
        "/network/features/features.0/conv/Conv",
        "/network/features/features.0/bn/act/Relu",
    ]
    assert names[-1] == "/network/head/Gemm"
    for value in (*graph.input, *graph.output):
        assert value.type.tensor_type.shape.dim[0].dim_param == "batch"


def mutate_view(x):
    y = x + 1
    y[:, 0].mul_(2)
    return y


@pytest.mark.parametrize(
    "function",
    [mutate_view, lambda x: (x + 1).relu_().diff(), lambda x: (x * 0 + 1e-8).rsqrt()],
    ids=["mutated view", "operator without translation", "small epsilon"],
)
def test_graph_matches_function(function):
    model = trace_function(function)
    simplify_graph(model)
    x = torch.randn(5, 3)
    actual = OnnxSession(serialize_model(model, {}), "graph").run(x=x.numpy())
    np.testing.assert_allclose(actual, function(x), rtol=1e-5)


def test_tracing_preserves_application_logs_and_stdout(capsys, caplog):
    def log_and_double(x):
        logging.getLogger("application").warning("logged")
        print("printed")
        return 2 * x

    trace_function(log_and_double)
    assert "logged" in caplog.messages
    assert "printed" in capsys.readouterr().out


def test_untraceable_network_raises_one_line_error(capfd):
    with pytest.raises(SistaError, match=r"^The network does not export to ONNX: [^\n]+$"):
        trace_function(lambda x: x if x.sum() > 0 else -x)
    assert capfd.readouterr() == ("", "")
