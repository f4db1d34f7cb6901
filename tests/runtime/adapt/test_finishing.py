import copy

import pytest
import torch

from sista_edge.runtime.adapt.content import ImageContent
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.finishing import Finisher, TrainedGate
from sista_edge.runtime.adapt.guard import Guard
from sista_edge.runtime.adapt.stage import AdaptationInputs
from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.bundle.specs import ClassifierSpec, Preprocessing
from sista_edge.runtime.data.tensors import to_pixels, to_signed
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.domain_gate import DomainGate
from sista_edge.runtime.system.torch_config import CPU


def test_target_set_that_resembles_synthesized_content_does_not_capture_the_source_domain():
    content, target = to_pixels(generate_dead_leaves(96, 32, CPU)).chunk(2)
    source = Classifier(ClassifierSpec("test_resnet", ("a", "b"), Preprocessing(32))).requires_grad_(False).eval()
    trained = copy.deepcopy(source)
    trained.network.fc.bias += 1
    style = MixedStyle(None, apply_random=torch.neg)
    inputs = AdaptationInputs(shots=to_signed(target[:1]), target=target)
    guard = Guard(source, content[:8], style, inputs, is_synthesized=True)
    finisher = Finisher(ImageContent(content, content[:8], len(content)), style, guard, len(content), gate_steps=20)
    weights = finisher.finish_classifier(trained).compute_target_weights(content)
    assert (weights > 0.5).sum() <= 1


@pytest.mark.parametrize(
    ("max_log_odds", "is_strict", "expected_threshold"), [(8, False, -0.6), (8, True, 2), (100, True, 4)]
)
def test_strict_gate_demands_a_margin_and_covers_most_of_the_target_set(max_log_odds, is_strict, expected_threshold):
    trained = TrainedGate(
        DomainGate().requires_grad_(False), torch.full((10,), -9.0), torch.linspace(0, max_log_odds, 101)
    )
    gate = trained.create_gate(0.005, is_strict=is_strict)
    assert -float(gate.predictor[-1].bias) == pytest.approx(expected_threshold)


def test_downscaled_classifier_keeps_the_source_network_for_the_source_domain():
    content = to_pixels(generate_dead_leaves(16, 32, CPU))
    source = Classifier(ClassifierSpec("test_resnet", ("a", "b"), Preprocessing(32))).requires_grad_(False).eval()
    style = MixedStyle(None, apply_random=torch.neg)
    guard = Guard(source, content[:8], style, AdaptationInputs(shots=-to_signed(content[:1])), is_synthesized=True)
    finisher = Finisher(ImageContent(content, content[:8], len(content)), style, guard, len(content), gate_steps=2)
    finished = finisher.finish_classifier(source.with_input_size(32, network_size=24))
    assert finished.spec.gate == "network" and finished.source.spec.network_size is None
