"""Times the all-reduce beside other implementations. Every rank calls these functions."""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from statistics import median
from typing import Any, TypeVar

import paddle
import paddle.distributed as dist

from paddle_comm._communicator import Communicator
from paddle_comm._trial import clock, mpi

Name = TypeVar("Name")

# The implementations are timed in rounds, so that a slow period of the machine affects them all.
_ROUNDS = 7


def compare(sizes: Sequence[int], with_mpi: bool) -> dict[str, Any]:
    """Return the microseconds of each implementation's float32 all-reduce, for each size in bytes.

    Only rank 0's result includes Open MPI.
    """
    with Communicator(timeout=inf) as communicator:
        calls: dict[tuple[int, str], Callable[[], object]] = {}
        for size in sizes:
            tensor = paddle.zeros([size // 4], "float32")  # Zeros stay finite in repeated sums.
            calls[size, "paddle_comm_us"] = partial(communicator.all_reduce, tensor)
            calls[size, "gloo_us"] = partial(dist.all_reduce, tensor)
            calls[size, "memcpy_us"] = _memcpy(size)

        times, no_mpi = defaultdict(list), None
        for _ in range(_ROUNDS):
            for key, call in calls.items():
                times[key].append(median_microseconds(call, communicator))
            if with_mpi and not no_mpi and communicator.rank == 0:  # The other ranks sleep.
                try:
                    mpi_times = mpi.measure(communicator.size, sizes)
                    for size, microseconds in zip(sizes, mpi_times, strict=True):
                        times[size, "mpi_us"].append(microseconds)
                except mpi.UnavailableError as error:
                    no_mpi = str(error)
            communicator.barrier()

        rows: dict[int, dict[str, Any]] = {size: {"bytes": size} for size in sizes}
        for (size, name), samples in times.items():
            rows[size][name] = median(samples)
        for size, row in rows.items():
            row["agrees"] = _agrees_with_gloo(communicator, size // 4)
        result = {"ranks": communicator.size, "path": communicator.path, "sizes": [*rows.values()]}
        return result | {"no_mpi": no_mpi} if with_mpi else result


def time_interleaved(
    calls: Mapping[Name, Callable[[], object]], communicator: Communicator
) -> dict[Name, float]:
    """Return each call's median microseconds, timing the calls in rounds."""
    samples: dict[Name, list[float]] = defaultdict(list)
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            samples[name].append(median_microseconds(call, communicator))
    return {name: median(times) for name, times in samples.items()}


def median_microseconds(call: Callable[[], object], communicator: Communicator) -> float:
    return clock.median_microseconds(call, slowest_of(communicator))


def slowest_of(communicator: Communicator) -> Callable[[float], float]:
    """Return a collective that returns the largest of the ranks' numbers."""
    buffer = paddle.zeros([1], "float64")
    # Writing through a pointer is much faster than making a tensor.
    value = ctypes.c_double.from_address(buffer.data_ptr())

    def slowest(seconds: float) -> float:
        value.value = seconds
        communicator.all_reduce(buffer, "max")
        return value.value

    return slowest


def _memcpy(size: int) -> Callable[[], object]:
    # Align both to pages, since some processors copy several times slower at other offsets.
    source, target = (memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)) for _ in range(2))
    source[:] = bytes(size)
    return partial(target.__setitem__, slice(None), source)


def _agrees_with_gloo(communicator: Communicator, count: int) -> bool:
    paddle.seed(communicator.rank)
    # Small integers sum exactly in any order.
    result = paddle.randint(-1000, 1000, [count]).astype("float32")
    expected = result.clone()
    dist.all_reduce(expected)
    return bool((communicator.all_reduce(result) == expected).all())
