"""The int8 checks, and which graphs an export keeps."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

from sista_edge import api
from sista_edge.errors import BackendError, SistaError
from sista_edge.export.branches import load_flat_model
from sista_edge.export.bundle_export import INT8_GRAPH, merge_graphs_of_copy
from sista_edge.export.quantization import calibration
from sista_edge.export.quantization.calibration import CALIBRATION_KEY
from sista_edge.export.quantization.quantize import quantize_classifier
from sista_edge.runtime.bundle.manifest import GENERATOR_GRAPH
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY, Bundle
from sista_edge.runtime.bundle.weights import load_classifier
from sista_edge.runtime.system.torch_config import CPU
from tests.helpers import edit_manifest, read_directory, replace_file, write_digits


@pytest.fixture(scope="module")
def classifier_only(tmp_path_factory):
    """The built-in classifier with no generator. Read only."""
    return api.import_(classifier="digits", out=tmp_path_factory.mktemp("int8") / "classifier").out


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory, classifier_only, labeled):
    """That bundle with an int8 graph calibrated on a directory. Read only."""
    out = tmp_path_factory.mktemp("int8") / "calibrated"
    return api.export(model=classifier_only, out=out, precision="int8", calibration=labeled, device="cpu").out


def get_failed_subjects(model, graph):
    copy = shutil.copytree(model, Path("copy"))
    edit_manifest(copy, lambda manifest: manifest["files"].pop(GENERATOR_GRAPH, None))  # slow to verify
    replace_file(copy, INT8_GRAPH, graph)
    result = api.verify(model=copy, precision="int8", device="cpu")
    return {check.subject for check in result.checks if not check.passed}


def multiply_scales(model, is_per_channel, indices, factor):
    names = {node.input[1] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    scales = [tensor for tensor in model.graph.initializer if tensor.name in names]
    for tensor in [tensor for tensor in scales if bool(tensor.dims) == is_per_channel][indices]:
        values = numpy_helper.to_array(tensor) * np.float32(factor)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def write_blank_frames(directory, level, noise_deviation):
    directory.mkdir(exist_ok=True)
    frames = np.random.default_rng(0).normal(level, noise_deviation, (20, 32, 32, 3))
    for index, frame in enumerate(frames.clip(0, 255).astype(np.uint8)):
        Image.fromarray(frame).save(directory / f"blank-{index}.png")
    return directory


@pytest.mark.parametrize(
    ("is_per_channel", "indices", "factor", "expected_subject"),
    [
        (False, slice(None), 0.5, "logits"),
        (False, slice(4, 5), 0.25, "tensors"),
        (False, slice(4, 5), 30, "tensors"),
        (True, slice(1, 2), 1.25, "tensors"),
    ],
)
def test_verify_rejects_damaged_scales(calibrated, is_per_channel, indices, factor, expected_subject):
    model = onnx.load(calibrated / INT8_GRAPH)
    multiply_scales(model, is_per_channel, indices, factor)
    assert expected_subject in get_failed_subjects(calibrated, model.SerializeToString())


@pytest.mark.parametrize(("fixture_name", "level"), [("classifier_only", 127), ("adapted", 255)])
def test_verify_rejects_graph_calibrated_on_blank_frames(request, fixture_name, level):
    model = request.getfixturevalue(fixture_name)
    graph = quantize_classifier(load_classifier(Bundle.open(model), CPU), torch.full((4, 3, 32, 32), level))
    assert get_failed_subjects(model, graph)


def test_verify_rejects_graph_that_mixes_rows_of_batch(calibrated):
    model = onnx.load(calibrated / INT8_GRAPH)
    model.graph.node[-1].output[0] = "unmixed"
    model.graph.initializer.append(numpy_helper.from_array(np.array(0), "axis"))
    model.graph.node.append(helper.make_node("CumSum", ["unmixed", "axis"], ["logits"]))
    assert get_failed_subjects(calibrated, model.SerializeToString()) == {"logits"}


def test_verify_rejects_swapped_class_names(calibrated):
    graph = (calibrated / INT8_GRAPH).read_bytes().replace(b'["0", "1"', b'["1", "0"')
    assert get_failed_subjects(calibrated, graph) == {"labels"}


def test_verify_accepts_graph_calibrated_on_dark_images(classifier_only):
    dark = write_digits(Path("dark"), count=5, shift=lambda pixels: pixels // 6)
    api.export(model=classifier_only, out="night", precision="int8", calibration=dark, device="cpu")
    assert api.verify(model="night", precision="int8", device="cpu").passed


def test_export_does_not_keep_badly_calibrated_graph(bundle, monkeypatch):
    monkeypatch.setattr(calibration, "generate_random_images", lambda *unused: torch.full((1, 3, 32, 32), 127))
    monkeypatch.setattr(calibration, "apply_random_style", lambda images: images)
    before = read_directory(bundle)
    with pytest.raises(BackendError, match="int8 tensors check fails"):
        api.export(model=bundle, precision="int8")
    assert read_directory(bundle) == before


@pytest.mark.parametrize(("level", "noise_deviation"), [(0, 0), (127, 3), (255, 0)])
def test_export_rejects_blank_calibration_images(level, noise_deviation):
    directory = write_blank_frames(Path("frames"), level, noise_deviation)
    with pytest.raises(SistaError, match="20 of the 20 in frames are blank"):
        api.export(model="digits", precision="int8", calibration=directory)


def test_calibration_excludes_blank_images():
    directory = write_blank_frames(write_digits(Path("mixed")), 0, 0)
    pixels, images = calibration.read_calibration_images(directory, Preprocessing(32), CPU)
    assert (len(pixels), len(images.pixels)) == (20, 10)


def test_copy_keeps_other_precisions(calibrated):
    api.export(model=calibrated, out="copy", precision="fp16", device="cpu")
    assert Bundle.open("copy").precisions == ["fp32", "fp16", "int8"]
    assert Path("copy", INT8_GRAPH).read_bytes() == (calibrated / INT8_GRAPH).read_bytes()


def test_export_without_calibration_keeps_graph_calibrated_on_directory(calibrated):
    model = shutil.copytree(BUILT_IN_DIRECTORY, Path("model"))
    graph = (calibrated / INT8_GRAPH).read_bytes()
    replace_file(model, INT8_GRAPH, graph)
    api.export(model=model, precision="int8", device="cpu")
    assert (model / INT8_GRAPH).read_bytes() == graph


def test_replaced_copy_keeps_its_graphs_only_if_weights_are_equal(classifier_only, calibrated, exported):
    copy = shutil.copytree(calibrated, Path("copy"))
    api.export(model=classifier_only, out=copy, force=True, device="cpu")
    assert (copy / INT8_GRAPH).read_bytes() == (calibrated / INT8_GRAPH).read_bytes()

    synthetic_graphs = {INT8_GRAPH: (exported / INT8_GRAPH).read_bytes()}
    merged_graphs = merge_graphs_of_copy(synthetic_graphs, Bundle.open(classifier_only), copy)
    assert merged_graphs[INT8_GRAPH] == (calibrated / INT8_GRAPH).read_bytes()
    assert merge_graphs_of_copy({}, Bundle.open(exported), copy) == {}


def test_export_rejects_failing_graph_of_unknown_calibration(exported):
    model = load_flat_model((exported / INT8_GRAPH).read_bytes())
    assert model.metadata_props.pop().key == CALIBRATION_KEY
    multiply_scales(model, False, slice(None), 0.25)
    copy = shutil.copytree(exported, Path("copy"))
    replace_file(copy, INT8_GRAPH, model.SerializeToString())
    with pytest.raises(SistaError, match="Give `calibration` to replace it"):
        api.export(model=copy, precision="int8", device="cpu")
