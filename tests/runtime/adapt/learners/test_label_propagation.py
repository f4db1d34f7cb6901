import pytest
import torch
import torch.nn.functional as F

from sista_edge.runtime.adapt.learners.label_propagation import propagate_labels


def create_clusters(class_sizes, error_rate):
    """Return clustered features, their labels, and logits that give `error_rate` of them a random class."""
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    features = torch.randn(len(class_sizes), 32)[labels] + 0.8 * torch.randn(len(labels), 32)
    predictions = torch.where(
        torch.rand(len(labels)) < error_rate, torch.randint_like(labels, len(class_sizes)), labels
    )
    return features, labels, 4.0 * F.one_hot(predictions, len(class_sizes))


@pytest.mark.parametrize("class_sizes", [(60, 60, 60, 60), (320, 30, 30, 20), (200, 100, 0, 0)])
def test_errors_are_corrected_at_any_class_balance(class_sizes):
    features, labels, logits = create_clusters(class_sizes, error_rate=0.5)
    assert (logits.argmax(1) == labels).float().mean() < 0.7
    assert (propagate_labels(features, logits).argmax(1) == labels).float().mean() > 0.93


def test_identical_images_give_finite_logits():
    assert propagate_labels(torch.ones(20, 8), torch.randn(20, 3)).isfinite().all()
