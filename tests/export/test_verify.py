import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from sista_edge import api
from sista_edge.errors import BundleError, UsageError
from sista_edge.export.branches import load_flat_model
from sista_edge.export.onnx_export import export_generator_graph
from sista_edge.export.verification.generator import verify_generator_graph
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler
from tests.helpers import mark_slow, read_directory, replace_file


def collect_failures(bundle, name, corrupt_graph):
    """Return the subject and batch size of each check that fails after `corrupt_graph` edits file `name`."""
    model = load_flat_model((bundle / name).read_bytes())
    corrupt_graph(model)
    replace_file(bundle, name, model.SerializeToString())
    result = api.verify(model=bundle, device="cpu")
    assert not result.passed
    return {(check.subject, check.batch_size) for check in result.checks if not check.passed}


def test_intact_bundle_passes_every_check(adapted):
    result = api.verify(model=adapted, device="cpu")
    assert result.passed
    assert {check.subject for check in result.checks} == {"logits", "labels", "pruning", "generator"}
    for name in ("classifier.onnx", "generator.onnx"):
        model = onnx.load(adapted / name)
        onnx.checker.check_model(model)
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]


@pytest.mark.parametrize(("name", "subject"), [("classifier.onnx", "logits"), ("generator.onnx", "generator")])
def test_detects_changed_weights(bundle, name, subject):
    def corrupt_graph(model):
        weight = [tensor for tensor in model.graph.initializer if tensor.dims[2:] == [3, 3]][-1]
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(0.8), weight.name))

    assert (subject, 1) in collect_failures(bundle, name, corrupt_graph)


def test_detects_graph_that_is_correct_only_at_batch_size_one(bundle):
    def corrupt_graph(model):
        model.graph.node[-1].output[0] = "row_logits"
        model.graph.initializer.append(numpy_helper.from_array(np.array(0), "axis"))
        model.graph.node.append(helper.make_node("CumSum", ["row_logits", "axis"], ["logits"]))

    assert {size for _, size in collect_failures(bundle, "classifier.onnx", corrupt_graph)} == {2, 7, 32}


def test_detects_swapped_class_names(bundle):
    def corrupt_graph(model):
        spec = json.loads(model.metadata_props[0].value)
        spec["classes"].reverse()
        model.metadata_props[0].value = json.dumps(spec)

    assert {subject for subject, _ in collect_failures(bundle, "classifier.onnx", corrupt_graph)} == {"labels"}


def test_detects_generator_without_pruning(bundle):
    def corrupt_graph(model):
        for node in model.graph.node:
            if node.op_type == "Less":
                node.input[1] = node.input[0]

    assert ("generator", 1) in collect_failures(bundle, "generator.onnx", corrupt_graph)


def test_torch_backend_on_cpu_is_rejected():
    with pytest.raises(UsageError, match="nothing would be checked"):
        api.verify(model="digits", backend="torch", device="cpu")


def test_export_repairs_a_graph_that_does_not_load(bundle):
    replace_file(bundle, "classifier.onnx", b"not a graph")
    with pytest.raises(BundleError, match="does not load"):
        api.verify(model=bundle)
    api.export(model=bundle)
    assert api.verify(model=bundle).passed


@pytest.mark.parametrize("mode", ["zero", *mark_slow("none", "rewind")])
def test_generators_export_in_every_mode(mode):
    source, target = (Generator(GanSpec.create_tapered(128, 16)).requires_grad_(False) for _ in range(2))
    sampler = Sampler(source, target, Pruning(mode, 50, 5))
    assert all(check.passed for check in verify_generator_graph(sampler, export_generator_graph(sampler)))


def test_built_in_bundle_exports_to_copy():
    original_files = read_directory(BUILT_IN_DIRECTORY)
    assert api.export(model="digits").out == Path("digits-onnx")
    assert read_directory(BUILT_IN_DIRECTORY) == original_files
    assert api.verify(model="digits-onnx").passed
