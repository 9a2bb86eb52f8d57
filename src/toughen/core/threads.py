"""A parallel map over threads. Decoding, the landmark models and the renderer all release the GIL."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

MAX_CHUNK_SIZE = 32


def get_thread_count() -> int:
    """Return torch's thread count if torch is already imported, else `OMP_NUM_THREADS`, else the CPU count.

    Using torch's count gives one thread in a DataLoader worker.
    """
    torch = sys.modules.get("torch")
    if torch is not None:
        return torch.get_num_threads()
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    if requested_count.isdecimal() and int(requested_count) > 0:
        return int(requested_count)
    return os.process_cpu_count() or 1


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Apply a function on `get_thread_count()` threads, with a bounded number of pending results.

    No thread pool outlives the iterator, so the process can fork safely afterwards.

    Args:
        function: A thread-safe function of one item.
        items: Its arguments.

    Yields:
        The results, in the order of `items`.
    """
    thread_count = min(get_thread_count(), len(items))
    if thread_count <= 1:
        yield from map(function, items)
        return
    chunk_size = max(1, min(MAX_CHUNK_SIZE, len(items) // (4 * thread_count)))
    chunks = (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))
    pool = ThreadPoolExecutor(thread_count)
    try:
        for results in pool.map(lambda chunk: list(map(function, chunk)), chunks, buffersize=2 * thread_count):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead[T, R](function: Callable[[T], R], items: Sequence[T]) -> Generator[R]:
    """Apply a function on one background thread, one item ahead of the consumer, if there are several threads.

    Args:
        function: A function of one item. Its calls never overlap each other.
        items: Its arguments.

    Yields:
        The results, in the order of `items`. Closing the generator waits for the call in progress.
    """
    if get_thread_count() == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(function, items, buffersize=1)
