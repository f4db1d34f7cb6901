"""The pruning op against its usual alternatives, on one image, in milliseconds."""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import baseline
from benchmarks.common import print_table, time_call
from sista_edge.kernels.prune import prune
from sista_edge.kernels.pruning.reference import compute_threshold_rank
from sista_edge.options import Device, PruneMode
from sista_edge.runtime.adapt.methods import PRUNING_PERCENTILES
from sista_edge.runtime.models.layers import to_channels_last
from sista_edge.runtime.system.host_memory import retain_freed_memory
from sista_edge.runtime.system.torch_config import to_torch_device

SHAPES = ((512, 64, 64), (256, 128, 128), (128, 256, 256), (32, 1024, 1024))
ROUND_COUNT = 11
HEADER = ("Shape", "Mode", "Ours", "`np.percentile` loop", "`kthvalue`", "`kthvalue`, channels first", "A copy")


def prune_with_kthvalue(x: Tensor, percentile: float, fill: Tensor | None) -> Tensor:
    rank = compute_threshold_rank(percentile, x[0, 0].numel())
    threshold = x.flatten(2).kthvalue(rank + 1).values[:, :, None, None]
    return torch.where(x < threshold, 0 if fill is None else fill, x)


def compare_implementations(x: Tensor, percentile: float, fill: Tensor | None) -> list[str]:
    """Return the table cells for `x`. The implementations run interleaved, each on a fresh copy of it."""
    copy_destination = to_channels_last(torch.empty_like(x))
    implementations = (  # each with its memory layout
        (partial(prune, consume=True), to_channels_last),
        (baseline.prune_with_numpy, Tensor.contiguous),  # the layout that the authors sample in
        (prune_with_kthvalue, to_channels_last),
        (prune_with_kthvalue, Tensor.contiguous),
        (lambda x, *_: copy_destination.copy_(x), to_channels_last),
    )
    if not torch.equal(prune(to_channels_last(x), percentile, fill), prune_with_kthvalue(x, percentile, fill)):
        raise SystemExit(f"Wrong result at {tuple(x.shape)}")
    durations = [[] for _ in implementations]
    for _ in range(ROUND_COUNT):
        for (function, to_layout), values in zip(implementations, durations, strict=True):
            call = partial(function, to_layout(x.clone()), percentile, None if fill is None else to_layout(fill))
            values.append(time_call(call, str(x.device)))
    product_ms, *other_ms = (1e3 * statistics.median(values) for values in durations)
    return [f"{product_ms:.3g}", *(f"{ms:.3g} ({ms / product_ms:.3g}x)" for ms in other_ms)]


def measure_rows(device: torch.device) -> Iterator[list[str]]:
    for shape in SHAPES:
        x, source = torch.nn.functional.leaky_relu(torch.randn(2, 1, *shape, device=device), 0.2)
        for mode, fill in ((PruneMode.ZERO, None), (PruneMode.REWIND, source)):
            yield ["×".join(map(str, shape)), mode, *compare_implementations(x, PRUNING_PERCENTILES[mode], fill)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    torch.manual_seed(0)
    with retain_freed_memory():
        print_table(HEADER, measure_rows(to_torch_device(Device.parse(parser.parse_args().device))))
