import pytest
import torch

from sista_edge.progress import SILENT
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.style.chain import apply_operators, create_operators
from sista_edge.runtime.adapt.style.operators import PARAMETER_COUNT, apply_defocus
from sista_edge.runtime.adapt.style.search import StyleSearch, estimate_target_style
from sista_edge.runtime.data.image_statistics import compute_statistics
from sista_edge.runtime.data.tensors import to_pixels
from sista_edge.runtime.system.torch_config import CPU, use_seed


@pytest.fixture(scope="module")
def images():
    with use_seed(0, CPU):
        return generate_dead_leaves(48, 48, CPU)


def estimate_style(shots, images):
    return estimate_target_style(shots.clamp(-1, 1), to_pixels(images[2:]), StyleSearch(), SILENT)


def add_noise(images):
    return images + 0.4 * torch.randn_like(images)


def reduce_contrast(images):
    return torch.lerp(images.mean((2, 3), keepdim=True), images, 0.05)


def test_search_recovers_the_noise_level(images):
    style = estimate_style(add_noise(images[:1]), images)
    assert "noise" in style.operator_names
    assert style.apply_style(torch.zeros(32, 3, 48, 48)).std() == pytest.approx(0.4, rel=0.3)


def test_search_recovers_the_defocus_radius(images):
    shot = apply_defocus(images[:1], torch.tensor(0.2).expand(PARAMETER_COUNT, 1, 1, 1, 1))
    style = estimate_style(shot, images)
    column = [operator.name for operator in style.operators].index("defocus")
    assert style.enabled[:, column].float().mean() > 0.5
    assert style.values[style.enabled[:, column], column, 0].median() == pytest.approx(0.2, abs=0.03)


def test_source_domain_shot_gives_the_identity(images):
    style = estimate_style(images[:1], images)
    assert style.is_identity
    assert torch.equal(style.apply_to_pixels(to_pixels(images)), to_pixels(images))


def test_different_shots_each_keep_their_style(images):
    style = estimate_style(torch.cat([add_noise(images[:1]), reduce_contrast(images[1:2])]), images)
    detail = style.apply_style(images).diff(dim=2).abs().mean((1, 2, 3))
    assert (detail > 0.2).float().mean() > 0.25 and (detail < 0.03).float().mean() > 0.25


@pytest.mark.parametrize("size", [8, 33])
@pytest.mark.parametrize("value", [0.0, 0.5, 1.0])
def test_operators_and_statistics_are_finite_at_the_limits(size, value):
    images = torch.cat([torch.zeros(1, 3, size, size), torch.ones(1, 3, size, size), torch.randn(1, 3, size, size)])
    operators = create_operators(images)
    enabled = torch.eye(len(operators), dtype=torch.bool).repeat_interleave(len(images), 0)
    values = torch.full((len(enabled), len(operators), PARAMETER_COUNT), value)
    styled = apply_operators(images.repeat(len(operators), 1, 1, 1), operators, enabled, values)
    assert compute_statistics(styled).isfinite().all()
