"""Percentile pruning in standard PyTorch operators: the definition, and the form that exports to ONNX."""

import math

import torch
from torch import Tensor


def compute_threshold_rank(percentile: float, row_length: int) -> int:
    """Return the rank for which `row < sorted(row)[rank]` equals `row < np.percentile(row, percentile)`."""
    return math.ceil(percentile * (row_length - 1) / 100)


def prune(x: Tensor, percentile: float, fill: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    """See `kernels.prune.prune`. NaN sorts last and is never pruned, and a NaN threshold prunes nothing."""
    # `int` makes H and W constants under torch.export. N stays dynamic.
    rank = compute_threshold_rank(percentile, int(x.shape[2]) * int(x.shape[3]))
    smallest_values = x.flatten(2).topk(rank + 1, largest=False, sorted=False).values  # N×C×(rank + 1)
    mask = x < smallest_values.amax(2)[:, :, None, None]
    if gate is not None:
        mask = mask & gate[:, None, None, None]
    return torch.where(mask, x.new_zeros(()) if fill is None else fill, x)
