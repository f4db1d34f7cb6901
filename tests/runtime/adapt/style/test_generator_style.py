"""Inversion, style filters and fine-tuning on the built-in generator."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sista_edge.options import MethodName
from sista_edge.progress import SILENT
from sista_edge.runtime.adapt.content.generator import GeneratorSampling
from sista_edge.runtime.adapt.methods import NARROW_PRESET, create_method
from sista_edge.runtime.adapt.stage import AdaptationContext, AdaptationInputs
from sista_edge.runtime.adapt.style import DomainModel
from sista_edge.runtime.adapt.style.filters import FilterFitting
from sista_edge.runtime.adapt.style.finetuning import Finetuning
from sista_edge.runtime.adapt.style.inversion import apply_affine_transform
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_source_networks, serialize_network
from sista_edge.runtime.data.domain_shifts import apply_false_color
from sista_edge.runtime.data.pen_digits import draw_digit
from sista_edge.runtime.data.tensors import to_signed, to_tensor
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.torch_config import CPU


def to_image_tensor(pixels):
    """Convert H×W or H×W×3 bytes to 1×3×H×W from -1 to 1."""
    rgb = pixels if pixels.ndim == 3 else np.stack([pixels] * 3, -1)
    return to_signed(to_tensor(rgb[None], CPU))


GRAY_DIGIT = draw_digit(2, np.random.default_rng(0))
SHOT = to_image_tensor(apply_false_color(GRAY_DIGIT))


@pytest.fixture(scope="module")
def networks():
    return load_source_networks(Bundle.open("digits"), CPU)


@pytest.fixture(scope="module")
def domain(networks):
    return fit_domain(networks, SHOT)


def create_context(networks, shots):
    return AdaptationContext(networks, AdaptationInputs(shots), SILENT, Sampler(networks.generator))


def fit_domain(networks, shots):
    context = create_context(networks, shots)
    torch.manual_seed(0)
    content = GeneratorSampling().create_content(256, context)
    torch.manual_seed(0)
    return FilterFitting(restarts=3).fit_style(DomainModel(content), context)


def render_best_inversion(generator, style):
    return apply_affine_transform(generator(style.inversions.codes[:1]), style.inversions.poses[:1])


@pytest.mark.parametrize("has_encoder", [True, False])
def test_inversion_recovers_shape_under_false_color(networks, domain, has_encoder):
    style = domain.style if has_encoder else fit_domain(replace(networks, load_encoder=lambda: None), SHOT).style
    luma = render_best_inversion(networks.generator, style).mean(1)
    assert np.corrcoef(luma.flatten(), GRAY_DIGIT.flatten())[0, 1] > 0.7


def test_filter_transfers_style_to_other_content(domain):
    digit = draw_digit(7, np.random.default_rng(1))
    unstyled = to_image_tensor(digit)
    expected = to_image_tensor(apply_false_color(digit))
    actual = domain.style.filters(unstyled, torch.tensor([0]))
    assert (actual - expected).abs().mean() < 0.4 * (unstyled - expected).abs().mean()


def test_each_shot_gets_its_own_filter(networks):
    shots = torch.cat([SHOT, to_image_tensor(255 - GRAY_DIGIT)])
    domain = fit_domain(networks, shots)
    styled = to_signed(domain.style.apply_to_pixels(domain.content.held_out[:2]))
    color_distances = torch.cdist(styled.mean((2, 3)), shots.mean((2, 3)))
    assert color_distances.argmin(1).tolist() == [0, 1]


@pytest.mark.parametrize("name", [MethodName.SISTA, MethodName.TWINS])
def test_finetuning_reproduces_shot_without_changing_source(networks, domain, name):
    source = networks.generator
    source_weights = serialize_network(source)
    finetuning = create_method(name, source.spec).find_stage(Finetuning)
    target = finetuning.fit_style(domain, create_context(networks, SHOT)).content.sampler.target
    target_error, source_error = (
        (render_best_inversion(generator, domain.style) - SHOT).abs().mean() for generator in (target, source)
    )
    assert target_error < 0.5 * source_error
    assert serialize_network(source) == source_weights


def test_finetuning_does_not_depend_on_micro_batch_size(networks, domain, monkeypatch):
    finetuning = replace(NARROW_PRESET.twins_finetuning, steps=5)
    codes = networks.generator.sample_codes(4)
    images = []
    for batch_size in (1, 64):
        monkeypatch.setattr(GanSpec, "batch_size", batch_size)
        torch.manual_seed(0)
        images.append(finetuning.fit_style(domain, create_context(networks, SHOT)).content.sampler.target(codes))
    assert (images[0] - images[1]).abs().mean() < 1e-3


def test_sista_has_paper_settings_for_config_f():
    spec = GanSpec.create_config_f(1024)
    method = create_method(MethodName.SISTA, spec)
    finetuning = method.find_stage(Finetuning)
    assert (finetuning.steps, finetuning.learning_rate, method.sample_count) == (300, 2e-3, 1000)
    assert spec.get_style_index(finetuning.mixing_depth) == 8
    assert finetuning.get_feature_blocks(spec) == [1, 3, 4, 5]
    assert method.get_pruning(spec) == Pruning("zero", 50, 8)
