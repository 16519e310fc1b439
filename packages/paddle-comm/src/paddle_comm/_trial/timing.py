"""Times all-reduces beside their peers. Every rank calls these."""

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

# The peers take turns, so that a machine's slow spell falls on all of them.
_ROUNDS = 7


def compare(sizes: Sequence[int], with_mpi: bool) -> dict[str, Any]:
    """For each size in bytes, the microseconds of our float32 all-reduce and of its peers.

    Only rank 0 has Open MPI's.
    """
    with Communicator(timeout=inf) as communicator:
        calls: dict[tuple[int, str], Callable[[], object]] = {}
        for size in sizes:
            tensor = paddle.zeros([size // 4], "float32")  # finite however often it is summed
            calls[size, "paddle_comm_us"] = partial(communicator.all_reduce, tensor)
            calls[size, "gloo_us"] = partial(dist.all_reduce, tensor)
            calls[size, "memcpy_us"] = _memcpy(size)

        times, no_mpi = defaultdict(list), None
        for _ in range(_ROUNDS):
            for key, call in calls.items():
                times[key].append(median_microseconds(call, communicator))
            if with_mpi and not no_mpi and communicator.rank == 0:  # while the others sleep
                try:
                    for size, time in zip(
                        sizes, mpi.measure(communicator.size, sizes), strict=True
                    ):
                        times[size, "mpi_us"].append(time)
                except mpi.UnavailableError as error:
                    no_mpi = str(error)
            communicator.barrier()

        rows: dict[int, dict[str, Any]] = {size: {"bytes": size} for size in sizes}
        for (size, name), turns in times.items():
            rows[size][name] = median(turns)
        for size, row in rows.items():
            row["agrees"] = _agrees_with_gloo(communicator, size // 4)
        result = {"ranks": communicator.size, "path": communicator.path, "sizes": [*rows.values()]}
        return result | {"no_mpi": no_mpi} if with_mpi else result


def time_interleaved(
    calls: Mapping[Name, Callable[[], object]], communicator: Communicator
) -> dict[Name, float]:
    """Each call's median microseconds."""
    turns = [
        [median_microseconds(call, communicator) for call in calls.values()] for _ in range(_ROUNDS)
    ]
    return dict(zip(calls, map(median, zip(*turns, strict=True)), strict=True))


def median_microseconds(call: Callable[[], object], communicator: Communicator) -> float:
    box = paddle.zeros([1], "float64")
    value = ctypes.c_double.from_address(box.data_ptr())  # far quicker than making a tensor

    def slowest(seconds: float) -> float:
        value.value = seconds
        communicator.all_reduce(box, "max")
        return value.value

    return clock.median_microseconds(call, slowest)


def _memcpy(size: int) -> Callable[[], object]:
    # Whole pages, since some processors copy several times slower at a chance offset.
    source, target = (memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)) for _ in range(2))
    source[:] = bytes(size)
    return partial(target.__setitem__, slice(None), source)


def _agrees_with_gloo(communicator: Communicator, count: int) -> bool:
    paddle.seed(communicator.rank)
    ours = paddle.randint(-1000, 1000, [count]).astype("float32")  # exact in any order
    theirs = ours.clone()
    dist.all_reduce(theirs)
    return bool((communicator.all_reduce(ours) == theirs).all())
