"""Labels for unlabeled images, from a classifier's predictions and from the labels of images with similar features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

ITERATION_COUNT = 20
STEP_SIZE = 0.7
RIDGE_PENALTY = 1.0  # for features of unit length
# The weights of the three terms of an image's logits. The first two are per unit of ln(class count).
PROBE_WEIGHT = 3.1
CLASS_SIZE_PENALTY = 0.26  # keeps a large class from absorbing the others. A higher one splits it
PREDICTION_WEIGHT = 0.4
PREDICTION_SMOOTHING = 0.03  # so that the other images can overrule a confident error


def propagate_labels(features: Tensor, logits: Tensor) -> Tensor:
    """Return N×C logits that agree with the N×C `logits`, and with a linear probe of the N×D `features`.

    The probe is a ridge regression on the current labels of all other images. Unlike a vote of nearest neighbors,
    it finds a label such as "smiling" on which the distance between images hardly depends.
    """
    class_count = logits.shape[1]
    directions = F.normalize(features - features.mean(0))
    regularizer = RIDGE_PENALTY * torch.eye(features.shape[1], device=features.device)
    pseudoinverse = torch.linalg.solve(directions.T @ directions + regularizer, directions.T)
    leverages = (directions * pseudoinverse.T).sum(1, keepdim=True)
    probabilities = logits.softmax(1)
    prediction_terms = PREDICTION_WEIGHT * (probabilities + PREDICTION_SMOOTHING / class_count).log()
    for _ in range(ITERATION_COUNT):
        class_fractions = probabilities.mean(0)
        centered = probabilities - class_fractions
        leave_one_out = (directions @ (pseudoinverse @ centered) - leverages * centered) / (1 - leverages)
        size_penalties = CLASS_SIZE_PENALTY * (class_fractions + 1e-3).log()
        probe_terms = PROBE_WEIGHT * (class_fractions + leave_one_out) - size_penalties
        logits = prediction_terms + math.log(class_count) * probe_terms
        probabilities = torch.lerp(probabilities, logits.softmax(1), STEP_SIZE)
    return logits
