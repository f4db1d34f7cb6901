"""A Gaussian mixture classification head with the large-margin loss, L-GM (Wan et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MARGIN = 1.0
LIKELIHOOD_WEIGHT = 0.1  # γ
MIN_LOGIT = -16.0
MIN_LOG_DEVIATION = -1.0  # without this bound, the likelihood term shrinks the features toward 0


class GaussianMixture(nn.Module):
    """A linear layer, then one Gaussian per class, with a diagonal covariance and equal priors."""

    def __init__(self, feature_count: int, dimension_count: int, class_count: int) -> None:
        super().__init__()
        self.project = nn.Linear(feature_count, dimension_count)
        self.means = nn.Parameter(torch.zeros(class_count, dimension_count))
        self.log_deviations = nn.Parameter(torch.zeros(class_count, dimension_count))

    def forward(self, features: Tensor) -> Tensor:
        """Return N×C logits: the log likelihood of `features` under each class, up to a constant."""
        distances, log_determinants = self._compute_likelihood_terms(features)
        return -distances - log_determinants

    def compute_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the N per-sample losses: the margin cross-entropy plus the likelihood regularizer."""
        distances, log_determinants = self._compute_likelihood_terms(features)
        one_hot_labels = F.one_hot(labels, len(self.means))
        margin_logits = -distances * (1 + MARGIN * one_hot_labels) - log_determinants
        classification_loss = F.cross_entropy(margin_logits, labels, reduction="none")
        return classification_loss + LIKELIHOOD_WEIGHT * (one_hot_labels * (distances + log_determinants)).sum(1)

    def is_conforming(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return whether each sample is no farther from the mean of its label than the closest two means are.

        Distances are Chebyshev distances in units of the class's standard deviation.
        """
        scales = self._compute_inverse_deviations()
        rows = [((self.means - mean) * scale).abs().amax(1) for mean, scale in zip(self.means, scales, strict=True)]
        threshold = torch.stack(rows).fill_diagonal_(torch.inf).min()  # of the C×C distances between means
        return ((self.project(features) - self.means[labels]) * scales[labels]).abs().amax(1) <= threshold

    @torch.no_grad()
    def fit_discriminant(self, features: Tensor, labels: Tensor) -> None:
        """Initialize the projection and the means by linear discriminant analysis of `features`."""
        one_hot_labels = F.one_hot(labels, len(self.means)).double()
        center = features.mean(0).double()
        centered = features.double() - center
        means = one_hot_labels.T @ centered / one_hot_labels.sum(0)[:, None]
        residuals = centered - means[labels]
        within_covariance = residuals.T @ residuals / len(labels)
        total_covariance = centered.T @ centered / len(labels)
        # Shrinkage limits the amplification of directions that have little variance in the source domain.
        within_covariance.diagonal().add_(within_covariance.diagonal().mean() + 1e-8)
        whitening = torch.linalg.cholesky(within_covariance).inverse()
        eigenvectors = torch.linalg.eigh(whitening @ total_covariance @ whitening.T).eigenvectors
        axes = eigenvectors[:, -self.means.shape[1] :].T @ whitening
        self.project.weight.copy_(axes)
        self.project.bias.copy_(-axes @ center)
        self.means.copy_(means @ axes.T)

    def _compute_inverse_deviations(self) -> Tensor:
        return (-self.log_deviations.clamp(min=MIN_LOG_DEVIATION)).exp()

    def _compute_likelihood_terms(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return half the squared Mahalanobis distances (N×C), and half the log determinants (C)."""
        z_scores = (self.project(features)[:, None] - self.means) * self._compute_inverse_deviations()
        return (z_scores * z_scores).sum(2) / 2, self.log_deviations.clamp(min=MIN_LOG_DEVIATION).sum(1)


def bound_logits(logits: Tensor) -> Tensor:
    """Shift each row of `logits` to a maximum of 0, and clamp it at `MIN_LOGIT`.

    The probabilities barely change. Unbounded logits reach the hundreds and would dominate any error metric.
    """
    return torch.maximum(logits - logits.amax(1, keepdim=True), logits.new_tensor(MIN_LOGIT))
