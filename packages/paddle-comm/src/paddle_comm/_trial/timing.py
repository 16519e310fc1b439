"""Times all-reduces beside their peers. Every rank calls these."""

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_comm._communicator import Communicator

_BATCH_SECONDS, _TOTAL_SECONDS, _MIN_BATCHES = 1e-4, 0.2, 21


def compare_with_gloo(sizes: Sequence[int]) -> dict[str, Any]:
    """For each size in bytes, the microseconds of our float32 all-reduce, gloo's and a memcpy."""
    with Communicator() as communicator:
        rows = []
        for size in sizes:
            # Zeros stay finite however often they are summed.
            tensor = paddle.zeros([size // 4], "float32")
            other = tensor.clone()
            calls: dict[str, Callable[[], object]] = {
                "paddle_comm_us": partial(communicator.all_reduce, tensor),
                "gloo_us": partial(dist.all_reduce, tensor),
                "memcpy_us": partial(ctypes.memmove, other.data_ptr(), tensor.data_ptr(), size),
            }
            times = {name: microseconds(call, communicator) for name, call in calls.items()}
            agrees = _agrees_with_gloo(communicator, tensor.shape[0])
            rows.append({"bytes": size, **times, "agrees": agrees})
        return {"ranks": communicator.size, "path": communicator.path, "sizes": rows}


def microseconds(call: Callable[[], object], communicator: Communicator) -> float:
    """A call's median time. Calls too short for the clock are timed in batches of 0.1 ms."""

    def seconds_each(count: int) -> float:
        communicator.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    # The ranks must make the same number of calls, so they share one estimate.
    estimate = paddle.to_tensor(min(seconds_each(2) for _ in range(3)))
    seconds = float(communicator.all_reduce(estimate)) / communicator.size
    count = max(1, int(_BATCH_SECONDS / seconds))
    batches = max(_MIN_BATCHES, int(_TOTAL_SECONDS / (count * seconds)))
    return median(seconds_each(count) for _ in range(batches)) * 1e6


def _agrees_with_gloo(communicator: Communicator, count: int) -> bool:
    paddle.seed(communicator.rank)
    ours = paddle.randint(-1000, 1000, [count]).astype("float32")  # exact in any order
    theirs = ours.clone()
    dist.all_reduce(theirs)
    return bool((communicator.all_reduce(ours) == theirs).all())
