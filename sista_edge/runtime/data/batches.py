"""Decoding image sources in a thread pool, in order and with bounded prefetching."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import batched
from pathlib import Path

from sista_edge.errors import ImageError, ImageMemoryError
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.data.decoding import ImageSource, Pixels, read_image

type DecodeResult = tuple[ImageSource, Pixels | ImageError]

THREAD_COUNT = min(8, os.cpu_count() or 1)
MAX_INLINE_FILE_SIZE = 4096  # in bytes. Such a file is mostly Python overhead, which GIL contention doubles
PROGRESS_BATCH_SIZE = 64


def read_batches(
    sources: Iterable[ImageSource], preprocessing: Preprocessing, batch_size: int
) -> Iterator[tuple[DecodeResult, ...]]:
    """Yield batches of each source with its pixels or its error. About one batch is prefetched."""
    yield from batched(_prefetch_images(sources, preprocessing, batch_size + THREAD_COUNT), batch_size)


def read_images(
    paths: Sequence[Path], preprocessing: Preprocessing, stage: Stage, progress: Progress
) -> Iterator[Pixels | ImageError]:
    """Yield the pixels or the error of each of `paths`, and report the count as the progress of `stage`."""
    for index, batch in enumerate(read_batches(paths, preprocessing, PROGRESS_BATCH_SIZE)):
        yield from (pixels for _, pixels in batch)
        progress.report_units(stage, index * PROGRESS_BATCH_SIZE + len(batch), len(paths))


def _prefetch_images(
    sources: Iterable[ImageSource], preprocessing: Preprocessing, prefetch_count: int
) -> Iterator[DecodeResult]:
    """Unlike `Executor.map`, this decodes small files and frames on the calling thread."""
    pending: deque[Future[DecodeResult] | ImageSource] = deque()

    def pop_result() -> DecodeResult:
        item = pending.popleft()
        source, pixels = item.result() if isinstance(item, Future) else _try_read_image(item, preprocessing)
        if not isinstance(pixels, ImageMemoryError):
            return source, pixels
        # Other threads may have held the memory, so retry once they are idle.
        wait([future for future in pending if isinstance(future, Future)])
        return _try_read_image(source, preprocessing)

    pool = ThreadPoolExecutor(THREAD_COUNT)
    try:
        for source in sources:
            pending.append(pool.submit(_try_read_image, source, preprocessing) if _is_large_file(source) else source)
            max_pending_count = prefetch_count if isinstance(source, Path) else 0  # a frame may be live
            while len(pending) > max_pending_count:
                yield pop_result()
        while pending:
            yield pop_result()
    finally:
        pool.shutdown(cancel_futures=True)


def _try_read_image(source: ImageSource, preprocessing: Preprocessing) -> DecodeResult:
    try:
        return source, read_image(source, preprocessing)
    except ImageError as error:
        error.__context__ = None  # both tracebacks would keep the decoded image in memory
        return source, error.with_traceback(None)


def _is_large_file(source: ImageSource) -> bool:
    try:
        return isinstance(source, Path) and source.stat().st_size > MAX_INLINE_FILE_SIZE
    except (OSError, ValueError):
        return False
