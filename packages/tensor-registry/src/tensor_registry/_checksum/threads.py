"""A parallel `map` that also works while the interpreter is shutting down."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def thread_map(
    function: Callable[[T], R], items: Sequence[T], threads: int
) -> Iterator[Iterator[R]]:
    """Yield an iterator over the results, in order. No call is still running after the block."""
    with ExitStack() as stack:
        try:
            # The import can raise at shutdown too, since it registers an exit hook.
            from concurrent.futures import ThreadPoolExecutor

            pool = ThreadPoolExecutor(threads, "tensor-registry")
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(function, items)
        except RuntimeError:  # the main thread has ended, as for a last save at exit
            stack.close()
            results = map(function, items)
        yield results
