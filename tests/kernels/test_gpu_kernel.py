"""The kernel on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sista_edge.kernels.prune import prune
from sista_edge.kernels.pruning import reference
from tests.kernels.cases import DTYPES, create_edge_case_rows, is_bit_identical, iter_prune_arguments

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(4, 4), (5, 7), (33, 31), (64, 64), (128, 128), (113, 145), (1024, 1024)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gpu_result_matches_cpu(dtype, shape):
    x = create_edge_case_rows(*shape, dtype)
    for percentile, *tensors in iter_prune_arguments(x):
        expected = prune(x, percentile, *tensors)
        gpu_tensors = [None if tensor is None else tensor.cuda() for tensor in tensors]
        for consume in (False, True):
            assert is_bit_identical(prune(x.cuda(), percentile, *gpu_tensors, consume=consume), expected)


def test_concurrent_blocks_give_deterministic_result():
    x = torch.randn(1, 32, 1024, 1024, device="cuda")
    expected = reference.prune(x, 50)
    assert all(torch.equal(prune(x, 50), expected) for _ in range(200))


@pytest.mark.parametrize("size", [64, 256])
def test_prune_replays_in_cuda_graph(size):
    """Capture fails on a host synchronization, and omits any launch on another stream."""
    x = torch.randn(2, 8, size, size, device="cuda")
    prune(x, 50)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = prune(x, 50)
    x.normal_()
    graph.replay()
    assert torch.equal(output, reference.prune(x, 50))


def test_prune_runs_on_thread_without_cuda_context():
    x = torch.randn(2, 8, 32, 32, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(prune, x, 20).result(), reference.prune(x, 20))
