"""Edge-case inputs for every implementation of pruning, and an independent oracle in NumPy."""

import math
from fractions import Fraction

import numpy as np
import torch

DTYPES = [torch.float32, torch.float16]
PERCENTILES = [0, 20, 50, 99.5, 100]


def create_edge_case_rows(height, width, dtype):
    """Return 2×6×`height`×`width`, with a different edge case in each row."""
    generator = torch.Generator().manual_seed(height * width)
    row_length = height * width
    float_info = torch.finfo(dtype)

    def sample_normal():
        return torch.randn(row_length, generator=generator)

    def sample_choices(*values):
        return torch.tensor(values)[torch.randint(len(values), (row_length,), generator=generator)]

    rows = [
        sample_normal(),
        sample_normal().round(),
        torch.full((row_length,), -2.5),
        sample_choices(0.0, -0.0),
        sample_choices(0.0, -0.0, 1.0, -1.0),
        sample_choices(math.inf, -math.inf, 1.0, float_info.max, -float_info.max),
        sample_normal() * sample_choices(1.0, 1.0, 1.0, 1.0, math.nan, -math.nan),
        sample_normal() * sample_choices(1.0, math.nan, math.nan, math.nan),
        torch.full((row_length,), math.nan),
        (sample_normal() * 8).round() * float_info.tiny * float_info.eps,  # subnormal
        1 + sample_normal().abs().mul(4).round() * float_info.eps,  # equal except for the low mantissa bits
        torch.linspace(3, -3, row_length),
    ]
    return torch.stack(rows).to(dtype).view(2, 6, height, width)


def prune_with_numpy(x, percentile, fill=None, gate=None):
    rows = x.flatten(2).numpy()
    rank = math.ceil(Fraction(percentile) / 100 * (rows.shape[2] - 1))
    mask = rows < np.sort(rows.astype(np.float32))[:, :, rank, None]
    if gate is not None:
        mask &= gate.numpy()[:, None, None]
    replacement = rows.dtype.type(0) if fill is None else fill.flatten(2).numpy()
    return torch.from_numpy(np.where(mask, replacement, rows)).view(x.shape)


def iter_prune_arguments(x):
    """Yield (percentile, fill, gate) for `x`: with and without `fill`, and with each pattern of `gate`."""
    fill = x.flip(1, 2).contiguous()
    for percentile in PERCENTILES:
        yield percentile, None, None
        yield percentile, fill, torch.tensor([True, True])
    yield 50, None, torch.tensor([False, True])
    yield 20, fill, torch.tensor([True, False])
    yield 50, fill, torch.tensor([False, False])


def is_bit_identical(actual, expected):
    integer_dtype = torch.int32 if expected.dtype == torch.float32 else torch.int16
    return actual.dtype == expected.dtype and torch.equal(
        actual.cpu().view(integer_dtype), expected.view(integer_dtype)
    )
