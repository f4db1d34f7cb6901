"""Antialiased downscaling as two matrix products, because TensorRT has no antialiased resize."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class Downscaler(nn.Module):
    """Equals `resize_images`. Int8 export finds its products by this module's name, and leaves them in float."""

    def forward(self, images: Tensor, size: int) -> Tensor:
        weights = torch.tensor(_compute_weights(size, int(images.shape[-1])), device=images.device)
        return weights @ (images @ weights.T)


@cache
def _compute_weights(size: int, input_size: int) -> NDArray[np.float32]:
    """Return `size`×`input_size` triangular filters. An array, unlike a tensor, can be cached during an export."""
    scale = input_size / size
    centers = (np.arange(size) + 0.5) * scale - 0.5
    weights = (1 - np.abs(centers[:, None] - np.arange(input_size)) / max(scale, 1)).clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
