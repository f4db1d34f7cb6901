import copy

import pytest
import torch

from sista_edge.runtime.adapt.estimators import FeatureSimilarity, LabelConsistency
from sista_edge.runtime.adapt.guard import Guard
from sista_edge.runtime.adapt.stage import AdaptationInputs
from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_classifier, load_generator
from sista_edge.runtime.data.image_store import LabeledSet
from sista_edge.runtime.data.tensors import to_pixels, to_signed
from sista_edge.runtime.models.domain_gate import DomainGate
from sista_edge.runtime.system.torch_config import CPU, use_seed

INVERSION = MixedStyle(None, apply_random=torch.neg)


@pytest.fixture(scope="module")
def source():
    return load_classifier(Bundle.open("digits"), CPU)


@pytest.fixture(scope="module")
def pixels():
    generator = load_generator(Bundle.open("digits"), CPU)
    with use_seed(0, CPU):
        return to_pixels(generator(generator.sample_codes(256)))


def validate_adaptation(source, adapted, held_out, **inputs):
    result = Guard(source, held_out[:64], INVERSION, AdaptationInputs(**inputs)).validate_classifier(adapted, source)
    if result.objection is None:
        assert result.estimate_after > result.estimate_before
    elif "gain" in result.objection:
        assert result.estimate_after < result.estimate_before + 0.05
    return result


def create_variant(source, predict_labels):
    variant = copy.deepcopy(source)
    variant.predict_labels = predict_labels
    return variant


def create_polarity_invariant(source):
    """Return a classifier that is right about inverted digits and about plain ones."""

    def predict_labels(pixels):
        is_inverted = pixels.float().mean((1, 2, 3), keepdim=True) > 127
        return source.predict_labels(torch.where(is_inverted, 255 - pixels, pixels))

    return create_variant(source, predict_labels)


@pytest.mark.parametrize("evidence", ["twins", "target"])
def test_gain_is_accepted_and_an_unchanged_classifier_is_not(source, pixels, evidence):
    inputs = {"target": 255 - pixels} if evidence == "target" else {}
    accepted = validate_adaptation(source, create_polarity_invariant(source), pixels, **inputs)
    assert (accepted.objection, accepted.evidence, accepted.source_agreement) == (None, evidence, 1)
    refused = validate_adaptation(source, source, pixels, **inputs)
    assert refused.objection and refused.estimate_before == refused.estimate_after


def test_gain_at_the_cost_of_the_source_domain_is_refused(source, pixels):
    inverting = create_variant(source, lambda images: source.predict_labels(255 - images))
    result = validate_adaptation(source, inverting, pixels)
    assert result.estimate_after == 1 and "source images" in result.objection


@pytest.mark.parametrize("class_count", [1, 2])
def test_collapse_on_a_target_set_is_refused(source, pixels, class_count):
    collapsed = create_variant(source, lambda images: source.predict_labels(images).clamp(max=class_count - 1))
    result = validate_adaptation(source, collapsed, pixels, target=pixels)
    assert "no clear gain on the target images" in result.objection


def test_collapse_is_refused_when_scrambled_images_get_another_label(source, pixels):
    def predict_labels(images):
        return torch.full((len(images),), int(len(images) < 100))  # there are fewer scrambled images

    result = validate_adaptation(source, create_variant(source, predict_labels), pixels, target=pixels)
    assert result.estimate_after == 0


def test_splitting_a_one_class_set_is_refused(source, pixels):
    threes = pixels[source.predict_labels(pixels) == 3].repeat(3, 1, 1, 1)
    splitting = create_variant(source, lambda images: source.predict_labels(images) + images.sum((1, 2, 3)) % 2)
    result = validate_adaptation(source, splitting, pixels, target=threes)
    assert result.evidence == "target" and result.estimate_before > 0.8 > result.estimate_after


def test_recovery_from_collapse_is_accepted_on_a_one_class_set(source, pixels):
    threes = 255 - pixels[source.predict_labels(pixels) == 3].repeat(3, 1, 1, 1)
    guard = Guard(source, pixels[:64], INVERSION, AdaptationInputs(target=threes))
    collapsed = create_variant(source, lambda images: torch.full((len(images),), 8))
    assert guard.validate_classifier(create_polarity_invariant(source), collapsed).objection is None


def test_weights_that_are_not_finite_are_refused(source, pixels):
    adapted = create_polarity_invariant(source)
    adapted.network.head.bias[0] = torch.nan
    assert "not finite" in validate_adaptation(source, adapted, pixels).objection


def test_validation_labels_decide_unless_they_tie(source, pixels):
    adapted = create_polarity_invariant(source)
    inverted = 255 - pixels[:20]
    accepted = validate_adaptation(
        source, adapted, pixels, validation=LabeledSet(inverted, source.predict_labels(pixels[:20]))
    )
    assert (accepted.objection, accepted.estimate_after, accepted.evidence) == (None, 1, "labels")
    refused = validate_adaptation(
        source, adapted, pixels, validation=LabeledSet(inverted, source.predict_labels(inverted))
    )
    assert "validation images" in refused.objection and refused.estimate_before == 1
    tied = validate_adaptation(source, adapted, pixels, validation=LabeledSet(pixels[:20], torch.zeros(20).long()))
    assert (tied.objection, tied.evidence) == (None, "twins")


def test_statistics_are_judged_on_the_shot(source, pixels):
    guard = Guard(source, pixels[:16], INVERSION, AdaptationInputs(shots=-to_signed(pixels[:1])))
    matched = copy.deepcopy(source).train()
    for _ in range(30):
        matched.compute_features(255 - pixels[:8])
    result = guard.validate_classifier(matched.eval(), source, prefers_shots=True)
    assert result.evidence == "shot" and result.estimate_after > result.estimate_before + 0.1


def create_inverting_adapter(source):
    gate = DomainGate().requires_grad_(False)
    gate.predictor[-1].bias.fill_(1000)
    adapted = source.with_gate(gate)
    adapted.apply_adapter = lambda pixels: 255 - pixels
    return adapted


@pytest.mark.parametrize(("shot_sign", "expected"), [(-1, "twins"), (1, "shot")])
def test_adapter_is_refused_if_it_lowers_the_shot_match(source, pixels, shot_sign, expected):
    guard = Guard(source, pixels[:32], INVERSION, AdaptationInputs(shots=shot_sign * to_signed(pixels[:1])))
    result = guard.validate_classifier(create_inverting_adapter(source), source)
    assert result.evidence == expected
    assert (result.estimate_after > result.estimate_before) == (expected == "twins")


def test_feature_similarity_needs_a_relative_gain(source, pixels):
    estimator = FeatureSimilarity(pixels[:2], source, depth=1.0)
    assert estimator.is_clear_gain(0.14, 0.19)
    assert not estimator.is_clear_gain(0.5, 0.55)
    assert not estimator.is_clear_gain(0.05, 0.06)


@pytest.mark.parametrize(("weight", "is_gate_ignored"), [(0.4, True), (0.1, False)])
def test_label_consistency_ignores_a_gate_that_passes_enough_of_the_target_set(source, pixels, weight, is_gate_ignored):
    gate = DomainGate().requires_grad_(False)
    gate.predictor[-1].bias.fill_(2 * weight - 1)
    collapsed = copy.deepcopy(source)
    collapsed.network.head.bias[0] += 1000
    estimate = LabelConsistency(pixels[:64]).estimate_quality(source.with_gate(gate, collapsed))
    assert (estimate.value > 0.8) == is_gate_ignored


def test_label_consistency_needs_a_smaller_gain_near_one(pixels):
    estimator = LabelConsistency(pixels[:4])
    assert estimator.is_clear_gain(0.88, 0.895)
    assert not estimator.is_clear_gain(0.5, 0.515)
    assert not estimator.is_clear_gain(0.99, 0.995)
