import pytest
import torch

from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.style.chain import PARAMETRIC_OPERATORS, OperatorStyle
from sista_edge.runtime.adapt.style.random_styles import MixedStyle, apply_mixed_styles, estimate_subject_mask
from sista_edge.runtime.system.torch_config import CPU


@pytest.mark.parametrize(("count", "size"), [(1, 16), (9, 45)])
def test_mixed_styles_change_every_image_and_stay_in_range(count, size):
    images = generate_dead_leaves(count, size, CPU)
    styled = apply_mixed_styles(images)
    assert styled.shape == images.shape and styled.abs().max() <= 1
    assert (styled != images).flatten(1).any(1).all()


def test_subject_mask_follows_an_object_that_is_off_center():
    images = torch.full((1, 3, 64, 64), 0.2)
    images[:, 0, 8:30, 34:56] = 0.9
    mask = estimate_subject_mask(images)[0, 0]
    assert mask[8:30, 34:56].min() > 0.9 and mask[-8:, :8].max() < 0.1


@pytest.mark.parametrize(("is_identity", "expected_count"), [(False, 2), (True, 8)])
def test_identity_style_is_replaced_by_random_ones(is_identity, expected_count):
    enabled = torch.tensor([[operator.name == "blur" and not is_identity for operator in PARAMETRIC_OPERATORS]])
    fitted = OperatorStyle(PARAMETRIC_OPERATORS, enabled, torch.zeros(1, len(PARAMETRIC_OPERATORS), 4))
    styled = MixedStyle(fitted, 0.25, torch.neg).apply_style(torch.ones(8, 3, 16, 16))
    assert (styled.mean((1, 2, 3)) < 0).sum() == expected_count
