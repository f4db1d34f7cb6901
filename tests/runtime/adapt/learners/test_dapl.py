import math

import pytest
import torch
from torch.distributions import Normal

from sista_edge.runtime.adapt.label_statistics import compute_prior_weights, rank_within_class
from sista_edge.runtime.adapt.learners.pseudo_labels import compute_supervision, select_pseudo_labels
from sista_edge.runtime.bundle.specs import ClassifierSpec, Preprocessing
from sista_edge.runtime.models.mixture import GaussianMixture


def create_mixture(means):
    """Unit Gaussians on the features themselves."""
    means = torch.tensor(means)
    mixture = GaussianMixture(means.shape[1], *means.shape[::-1]).requires_grad_(False)
    mixture.project.weight.copy_(torch.eye(means.shape[1]))
    mixture.project.bias.zero_()
    mixture.means.copy_(means)
    return mixture


def test_mixture_logits_and_loss_match_reference():
    mixture = create_mixture(torch.randn(3, 4).tolist())
    x = torch.randn(5, 4)
    labels = torch.tensor([0, 1, 2, 0, 1])
    mixture.log_deviations.uniform_(-0.5, 0.5)
    deviations = mixture.log_deviations.exp()
    likelihoods = Normal(mixture.means, deviations).log_prob(x[:, None]).sum(2) + 2 * math.log(2 * math.pi)
    assert torch.allclose(mixture(x), likelihoods, atol=1e-5)
    for row, label in enumerate(labels):
        logits = likelihoods[row].clone()
        logits[label] -= ((x[row] - mixture.means[label]) / deviations[label]).square().sum() / 2
        expected = -logits.log_softmax(0)[label] - 0.1 * likelihoods[row, label]
        assert mixture.compute_loss(x, labels)[row] == pytest.approx(float(expected), rel=1e-4)


def test_discriminant_fit_ignores_high_variance_noise():
    labels = torch.arange(600) % 3
    features = torch.cat([3 * torch.randn(600, 2), torch.eye(3)[labels] * 4 + 0.1 * torch.randn(600, 3)], 1)
    mixture = GaussianMixture(5, 2, 3)
    mixture.fit_discriminant(features, labels)
    assert torch.equal(mixture(features).argmax(1), labels)


def test_supervision_follows_cosine_schedule():
    assert [compute_supervision(epoch, 6) for epoch in (0, 2, 3, 6)] == pytest.approx([0, 0.25, 0.5, 1])


def test_each_filter_rejects_its_own_case():
    accepted = [0.0, 0.0]
    unconfident = [1.9, 0.0]
    outlier = [0.0, 5.0]
    inconsistent = [4.0, 0.0]
    features = torch.tensor([accepted, unconfident, outlier, inconsistent])
    previous_labels = torch.zeros(6, dtype=torch.long)
    selection = select_pseudo_labels(
        create_mixture([accepted, inconsistent]), features, range(2, 6), previous_labels, 1.0
    )
    assert [mask.tolist() for mask in selection.masks.values()] == [
        [1, 1, 1, 1],
        [1, 0, 1, 1],
        [1, 0, 0, 1],
        [1, 0, 0, 0],
    ]


@pytest.mark.parametrize(("balanced", "expected"), [(True, [25, 10]), (False, [45, 5])])
def test_schedule_selects_most_confident_of_each_class(balanced, expected):
    features = torch.cat([-torch.linspace(1, 2, 90), torch.linspace(1, 2, 10)])[:, None]
    selection = select_pseudo_labels(
        create_mixture([[-2.0], [2.0]]), features, range(100), torch.zeros(100), 0.5, balanced=balanced, filters=()
    )
    assert selection.labels[selection.final_mask].bincount().tolist() == expected
    assert selection.final_mask[89] and not selection.final_mask[0]


def test_neighbors_correct_outlier_label_and_keep_rare_class():
    means = [[1.0, 5.0], [-1.0, -5.0], [6.0, -1.0]]
    mislabeled = [0.0, 0.0]
    rare = means[2]
    features = torch.tensor([means[0]] * 9 + [means[1]] * 9 + [mislabeled, rare]) + torch.tensor([0.0, 0.01])
    features = torch.cat([features, torch.tensor([[20.0]] * 9 + [[-20.0]] * 10 + [[0.0]])], 1)
    mixture = create_mixture([[*mean, 0.0] for mean in means])  # it ignores the third feature
    unsmoothed, smoothed = (
        select_pseudo_labels(mixture, features, range(20), torch.zeros(20), 1.0, filters=(), neighbor_count=count)
        for count in (1, 5)
    )
    assert unsmoothed.labels[-2:].tolist() == [0, 2] and smoothed.labels[-2:].tolist() == [1, 2]


def test_rank_within_class():
    ranks = rank_within_class(torch.tensor([2, 0, 2, 0, 2]), torch.tensor([0.1, 0.2, 0.9, 0.7, 0.5]))
    assert ranks.tolist() == [2, 1, 0, 0, 1]


@pytest.mark.parametrize(("counts", "expected_fraction"), [((300, 100), 0.25), (None, 0.6)])
def test_prior_weights_restore_recorded_class_counts(counts, expected_fraction):
    labels = torch.tensor([0, 0, 1, 1, 1])
    weights = compute_prior_weights(labels, ClassifierSpec("convnet6", ("a", "b"), Preprocessing(32), counts))
    assert weights[labels == 1].sum() / weights.sum() == pytest.approx(expected_fraction)
