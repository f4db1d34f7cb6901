import pytest
import torch

from sista_edge.runtime.train.ada import MAX_PROBABILITY, AdaptiveAugmentation


def run_updates(augmentation, mean_sign, step_count):
    for step in range(step_count):
        augmentation.update_probability(torch.tensor(mean_sign), step)


def test_probability_follows_the_mean_sign_of_real_logits():
    augmentation = AdaptiveAugmentation(1000, epoch_count=50)
    run_updates(augmentation, mean_sign=1.0, step_count=200)
    assert augmentation.probability == pytest.approx(MAX_PROBABILITY)
    run_updates(augmentation, mean_sign=0.0, step_count=200)
    assert augmentation.probability == 0


def test_augmentation_is_disabled_below_the_minimum_epoch_count():
    augmentation = AdaptiveAugmentation(1000, epoch_count=2)
    run_updates(augmentation, mean_sign=1.0, step_count=200)
    images = torch.randn(4, 3, 32, 32)
    assert augmentation.probability == 0
    assert augmentation(images) is images


def test_augmentation_changes_some_images_and_propagates_gradients_to_all():
    augmentation = AdaptiveAugmentation(1000, epoch_count=50)
    augmentation.chance.fill_(0.1)
    images = torch.randn(200, 3, 32, 32, requires_grad=True)
    augmented = augmentation(images)
    is_changed = (augmented - images).abs().amax((1, 2, 3)) > 1e-3
    assert 0.3 < is_changed.float().mean() < 0.6
    augmented.square().sum().backward()
    assert images.grad.flatten(1).any(1).all()
