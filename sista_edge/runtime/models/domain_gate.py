"""The parts that surround an adapted network: a domain gate, the blend that it controls, and calibration."""

import torch
from torch import Tensor, nn

from sista_edge.runtime.data.image_ops import crop_center
from sista_edge.runtime.data.image_statistics import compute_statistics, count_statistics, measure_structure
from sista_edge.runtime.models.equalizer import create_mlp

MAX_WINDOW_SIZE = 224
LEVEL_COUNT = 2  # of the statistics' pyramid
BLANK_LOGIT_SCALE = 0.01  # positive, so that a blank frame keeps its label


class DomainGate(nn.Module):
    """Maps N×3×H×W pixels from 0 to 255 to N×1 weights: 0 for the source domain, and 1 for the target domain."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        statistic_count = count_statistics(LEVEL_COUNT)
        self.register_buffer("mean", torch.zeros(statistic_count))
        self.register_buffer("std", torch.ones(statistic_count))
        self.predictor = create_mlp(statistic_count, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        # Unlike a sigmoid, this reaches 0 and 1. Unlike a step, it cannot amplify a backend's rounding error.
        return (self.compute_log_odds(pixels) / 2 + 0.5).clamp(0.0, 1.0)

    def compute_log_odds(self, pixels: Tensor) -> Tensor:
        return self.predictor((self.describe_images(pixels) - self.mean) / self.std)

    @staticmethod
    def describe_images(pixels: Tensor) -> Tensor:
        """Return the statistics of each image's central window."""
        return compute_statistics(crop_center(pixels, MAX_WINDOW_SIZE) / 255, LEVEL_COUNT)


class Router(nn.Module):
    """Blends two networks' logits. The export finds each product by this module's name, and makes it conditional."""

    def forward(self, weights: Tensor, target_logits: Tensor, source_logits: Tensor) -> Tensor:
        return weights * target_logits + (1 - weights) * source_logits


class Calibration(nn.Module):
    """Scales each row of logits by a positive number, which changes its confidence and never its label."""

    temperature: Tensor  # for the target domain
    min_structure: Tensor  # in gray levels. The logits shrink below it, and a frame is blank at half of it

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(1))
        self.register_buffer("min_structure", torch.ones(1))

    def forward(self, logits: Tensor, pixels: Tensor, target_weights: Tensor | float) -> Tensor:
        scales = (2 * measure_structure(pixels)[:, None] / self.min_structure - 1).clamp(BLANK_LOGIT_SCALE, 1.0)
        return logits * (scales / (1 + target_weights * (self.temperature - 1)))
