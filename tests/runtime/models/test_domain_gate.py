"""A gated classifier, in PyTorch and as an exported graph."""

import copy
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from sista_edge.export.branches import load_flat_model
from sista_edge.export.onnx_export import export_classifier_graph
from sista_edge.export.quantization.quantize import convert_to_symmetric, quantize_classifier
from sista_edge.export.verification.classifier import verify_classifier
from sista_edge.export.verification.images import VerificationImages
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.finishing import DomainSamples, create_calibration, fit_temperature, train_gate
from sista_edge.runtime.bundle.specs import ClassifierSpec, Preprocessing
from sista_edge.runtime.data.tensors import to_pixels
from sista_edge.runtime.infer.onnx_runner import OnnxRunner, OnnxSession
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.system.torch_config import CPU, use_seed

SPEC = ClassifierSpec("convnet6", ("a", "b", "c"), Preprocessing(32))


@pytest.fixture(scope="module")
def images():
    """Clean and noisy images. The first 8 of each are not trained on."""
    with use_seed(0, CPU):
        clean = generate_dead_leaves(72, 32, CPU)
        return to_pixels(clean), to_pixels(clean + 0.6 * torch.randn_like(clean))


@pytest.fixture(scope="module")
def classifier(images):
    clean, noisy = (pixels[8:] for pixels in images)
    samples = DomainSamples(clean, noisy, noisy)
    with use_seed(0, CPU):
        source, adapted = (Classifier(SPEC).requires_grad_(False).eval() for _ in range(2))
        return adapted.with_gate(
            train_gate(samples, 100).create_gate(0.005), source, create_calibration(samples, temperature=2.0)
        )


def run_graph(graph, pixels):
    return OnnxSession(graph, "graph").run_all(images=pixels.float().contiguous().numpy())["logits"]


def test_each_domain_gets_its_own_network_and_temperature(classifier, images):
    clean, noisy = (pixels[:8] for pixels in images)
    logits = classifier(torch.cat([clean, noisy]))
    torch.testing.assert_close(logits[:8], classifier.source(clean))
    torch.testing.assert_close(logits[8:], classifier.with_gate(None)(noisy) / 2)


def test_threshold_limits_the_source_images_that_a_weak_gate_misroutes(images):
    clean = images[0]
    similar = clean.flip(3)
    trained = train_gate(DomainSamples(clean, similar, similar), 20)
    assert (trained.create_gate(0.05)(clean) > 0.5).float().mean() == pytest.approx(0.05, abs=0.02)


def test_removing_the_gate_leaves_the_original_whole(classifier):
    ungated = classifier.with_gate(None)
    assert ungated.spec == SPEC and ungated.state_dict().keys() == Classifier(SPEC).state_dict().keys()
    assert classifier.spec == replace(SPEC, gate="network", calibrated=True)
    assert classifier.state_dict().keys() == Classifier(classifier.spec).state_dict().keys()


def test_graph_runs_each_network_in_a_branch_and_matches_on_any_batch(classifier, images):
    graph = export_classifier_graph(classifier)
    onnx.checker.check_model(graph, full_check=True)
    operators = [node.op_type for node in onnx.load_from_string(graph).graph.node]
    assert operators.count("If") == 2 and "Conv" not in operators
    flat_graph = load_flat_model(graph).SerializeToString()
    clean, noisy = (pixels[:3] for pixels in images)
    for batch in (clean, noisy, noisy[:1], torch.cat([noisy, clean])):
        for candidate in (graph, flat_graph):
            np.testing.assert_allclose(run_graph(candidate, batch), classifier(batch), atol=1e-4)


def test_only_the_adapted_network_runs_at_the_network_size(classifier, images):
    network = Classifier(replace(SPEC, architecture="test_resnet")).requires_grad_(False).eval()
    for weight in network.parameters():
        weight += 0.1 * torch.randn_like(weight)
    gated = network.with_gate(classifier.gate, copy.deepcopy(network))
    export_classifier_graph(gated)  # its cached trace must not serve the downscaled classifier
    downscaled = gated.with_input_size(32, network_size=24)
    clean, noisy = (pixels[:2] for pixels in images)
    expected = torch.cat([network(clean), network(F.interpolate(noisy.float(), 24, mode="bilinear", antialias=True))])
    batch = torch.cat([clean, noisy])
    torch.testing.assert_close(downscaled(batch), expected)
    torch.testing.assert_close(downscaled.compute_outputs(noisy)[1], expected[2:])
    np.testing.assert_allclose(run_graph(export_classifier_graph(downscaled), batch), expected, atol=1e-4)
    int8_nodes = load_flat_model(quantize_classifier(downscaled, noisy)).graph.node
    products = [node for node in int8_nodes if node.name.startswith("/downscaler/MatMul")]
    assert len(products) == 2 and not any("Dequantize" in name for node in products for name in node.input)


@pytest.mark.parametrize("path", ["network", "source.network"])
def test_verification_detects_an_error_in_either_branch(classifier, images, path):
    damaged = copy.deepcopy(classifier)
    damaged.get_submodule(path).head.bias[0] += 1
    runner = OnnxRunner(export_classifier_graph(damaged), "graph")
    checks = verify_classifier(classifier, [runner], VerificationImages(images[0][:4]))
    assert not all(check.passed for check in checks)


def test_int8_calibration_on_the_target_domain_does_not_affect_the_source_domain(classifier, images):
    clean, noisy = (pixels[:8] for pixels in images)
    unsigned = quantize_classifier(classifier, noisy)
    for graph in (unsigned, convert_to_symmetric(unsigned)):
        assert b"QuantizeLinear" in graph
        np.testing.assert_allclose(run_graph(graph, clean), classifier(clean), atol=1e-4)
        np.testing.assert_allclose(run_graph(graph, noisy), classifier(noisy), atol=0.02)


@pytest.mark.parametrize(("top", "bottom", "noise"), [(0, 0, 0), (255, 255, 0), (12, 12, 2), (150, 190, 2)])
def test_blank_frame_keeps_its_label_and_is_not_confident(classifier, top, bottom, noise):
    frame = torch.linspace(top, bottom, 32).view(1, 1, 32, 1) + noise * torch.randn(1, 3, 32, 32)
    probabilities = classifier.calibration(torch.tensor([[0.0, 9.0, 1.0]]), frame.round(), 1.0).softmax(1)
    assert probabilities.argmax() == 1 and probabilities.max() < 0.4


def test_temperature_matches_confidence_to_accuracy():
    logits = torch.tensor([[8.0, 0.0]]).expand(100, 2)
    labels = (torch.arange(100) >= 80).long()
    assert (logits / fit_temperature(logits, labels)).softmax(1)[0, 0] == pytest.approx(0.8, abs=0.02)
    assert fit_temperature(logits / 8, torch.zeros(100).long()) == 1
