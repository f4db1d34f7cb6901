import threading

import pytest
import torch

from sista_edge.kernels.pruning.cpu import run_in_parallel

THREAD_COUNT = 3


@pytest.fixture(autouse=True)
def multiple_threads():
    """`make test` sets OMP_NUM_THREADS=1, under which a serial loop would pass."""
    original_count = torch.get_num_threads()
    torch.set_num_threads(THREAD_COUNT)
    yield
    torch.set_num_threads(original_count)


def test_items_run_concurrently_and_once_each():
    barrier = threading.Barrier(THREAD_COUNT, timeout=30)
    processed_items = []

    def process_item(item):
        barrier.wait()
        processed_items.append(item)

    run_in_parallel(process_item, range(3 * THREAD_COUNT))
    assert sorted(processed_items) == list(range(3 * THREAD_COUNT))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_error_in_worker_thread_reaches_caller(error):
    barrier = threading.Barrier(THREAD_COUNT, timeout=30)
    caller = threading.get_ident()

    def raise_in_worker(item):
        barrier.wait()
        if threading.get_ident() != caller:
            raise error

    with pytest.raises(error):
        run_in_parallel(raise_in_worker, range(THREAD_COUNT))
