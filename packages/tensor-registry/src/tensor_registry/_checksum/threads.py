"""Work that is shared between threads where there can be any."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def thread_map(
    function: Callable[[T], R], items: Sequence[T], threads: int
) -> Iterator[Iterator[R]]:
    """Yield the results in order. No call is still running once the block has ended."""
    pool = ThreadPoolExecutor(threads, "tensor-registry")
    try:
        try:
            results = pool.map(function, items)
        except RuntimeError:  # the main thread has ended, as for a last save at exit
            pool.shutdown(cancel_futures=True)
            results = map(function, items)
        yield results
    finally:
        pool.shutdown(cancel_futures=True)
