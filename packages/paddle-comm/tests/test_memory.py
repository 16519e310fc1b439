"""Tensors in shared memory, and the memory of results."""

import os
import resource
from itertools import product
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError, Communicator

from .groups import on_hosts
from .tensors import assert_same, expected_sum, ones, own_tensor, values

CALLS = {
    "all_reduce": lambda c, x: c.all_reduce(x),
    "average": lambda c, x: c.all_reduce(x, "avg"),
    "rms_norm": lambda c, x: c.all_reduce_rms_norm(x, x + 1, x[0] + 2)[0],
    "reduce": lambda c, x: c.reduce(x, 1),
    "broadcast": lambda c, x: c.broadcast(x, 1),
    "reduce_scatter": lambda c, x: c.reduce_scatter(x, axis=1),
    "all_gather": lambda c, x: c.all_gather(x, 1),
    "gather": lambda c, x: c.gather(x, 1, 1),
    "scatter": lambda c, x: c.scatter(x, 1),
    "all_to_all": lambda c, x: c.all_to_all(x),
}


def shared(communicator, shape, dtype="float32"):
    tensor = communicator.empty(shape, dtype)
    address = tensor.data_ptr()
    paddle.assign(own_tensor(shape, dtype), tensor)
    assert tensor.data_ptr() == address
    return tensor


def compare_with_private_memory(layout, name):
    communicator, call = on_hosts(layout), CALLS[name]
    size, rank = communicator.size, communicator.rank
    for shape in (size, size), (2 * size, size * 9_001):
        first, second, third = (shared(communicator, shape) for _ in range(3))
        longer = communicator.empty([shape[0] + size, shape[1]])
        operands = {
            "all shared": shared(communicator, shape),
            "one private": own_tensor(shape) if rank == 1 else third,
            "two allocations": first if rank == 0 else second,
            "views at different offsets": longer[rank : rank + shape[0]],
            "strided": communicator.empty(shape[::-1]).T,
        }
        expected = call(communicator, own_tensor(shape))
        for kind, operand in operands.items():
            paddle.assign(own_tensor(shape), operand)
            actual = call(communicator, operand)
            assert (actual is None) == (expected is None)
            if expected is not None:
                assert_same(actual, expected.numpy(), kind)
        assert_same(second if rank == 0 else first, values(rank, shape))  # which it did not pass


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("layout", ["aa", "aaa", pytest.param("aab", marks=pytest.mark.slow)])
def test_shared_tensors_give_the_bits_of_private_ones(shared_ranks, layout, name):
    shared_ranks(len(layout), compare_with_private_memory, layout, name)


def segment_contents():
    """Return the bytes of the memory through which this process's one communicator stages."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    (segment,) = [link for link in links if "memfd:paddle-comm" in str(link.readlink())]
    return np.frombuffer(segment.read_bytes(), np.uint8)


def count_staged_bytes():
    communicator = Communicator()
    tensor = shared(communicator, (2, 1 << 17))
    for name, call in CALLS.items():
        if name != "scatter":
            call(communicator, tensor)
    return int(np.count_nonzero(segment_contents()))


def test_shared_tensors_are_not_staged(new_ranks):
    assert max(new_ranks(2, count_staged_bytes)) < 1000


def reduce_on_other_groups():
    tensor = shared(Communicator(), (50_000,))
    dist.all_reduce(tensor)
    assert_same(tensor, expected_sum(range(3), (50_000,)))
    paddle.assign(own_tensor((50_000,)), tensor)
    if (pair := dist.new_group([0, 2])).is_member():
        assert_same(Communicator(pair).all_reduce(tensor), expected_sum([0, 2], (50_000,)))


def test_a_shared_tensor_outlives_its_communicator_and_serves_other_groups(backend_ranks):
    backend_ranks("aaa", reduce_on_other_groups)


def use_as_any_tensor():
    communicator = Communicator()
    dtypes = "bool", "int8", "uint8", "int64", "bfloat16", "float16", "complex64", "float8_e4m3fn"
    for dtype, shape in product(dtypes, [[], [0, 3], [2, 70_000]]):
        tensor, like = communicator.empty(shape, dtype), paddle.empty(shape, dtype)
        assert (type(tensor), tensor.shape, tensor.dtype) == (paddle.Tensor, shape, like.dtype)
        assert communicator.all_gather(tensor).dtype == like.dtype

    for make in communicator.empty, lambda shape: communicator.all_to_all(ones(*shape)):
        weights = [make([2, 20_000]) for _ in range(2)]
        addresses = [weight.data_ptr() for weight in weights]
        for weight in weights:
            assert weight.stop_gradient
            weight.fill_(1).add_(ones()).copy_(weight * 1)
            weight[0] = 2
            weight.stop_gradient = False
        optimizer = paddle.optimizer.Momentum(0.5, parameters=weights)
        (weights[0].sum() + 2 * weights[1].sum()).backward()
        optimizer.step()
        assert [(weight.min().item(), weight.max().item()) for weight in weights] == [
            (1.5, 1.5),
            (1, 1),
        ]
        assert [weight.data_ptr() for weight in weights] == addresses


def test_shared_tensors_and_results_are_ordinary_tensors(shared_ranks):
    shared_ranks(2, use_as_any_tensor)


def shared_mib():
    line = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if "RssShmem" in line
    )
    return int(line.split()[1]) >> 10


def free_a_tensor():
    communicator = Communicator()
    before, files = shared_mib(), len(list(Path("/proc/self/fd").iterdir()))
    view = communicator.empty([16, 1 << 20], "uint8")[3]
    assert len(list(Path("/proc/self/fd").iterdir())) == files
    held = [shared_mib() - before]
    if (child := os.fork()) == 0:
        del view
        os._exit(0)
    os.waitpid(child, 0)
    for rank in range(2):
        communicator.barrier()
        if rank == communicator.rank:
            del view
        communicator.barrier()
        held.append(shared_mib() - before)
    return held


def test_a_tensors_memory_is_freed_with_its_last_view_and_not_by_a_forked_child(new_ranks):
    assert new_ranks(2, free_a_tensor) == [[32, 0, 0], [32, 16, 0]]


def ask_for_too_much():
    communicator = Communicator()
    with pytest.raises((MemoryError, CommError)) as caught:
        communicator.empty([1 << 25, 1 << 25])
    assert caught.type is MemoryError or "ran out of memory" in str(caught.value)
    return caught.type is MemoryError


def test_more_than_the_hosts_memory_is_refused(shared_ranks):
    assert any(shared_ranks(2, ask_for_too_much))


def count_page_faults(name):
    communicator, x = Communicator(), ones(64, 4096)
    for _ in range(2):  # A training step holds several results at once.
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(5):
            results = [CALLS[name](communicator, x) for _ in range(4)]
            del results
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.parametrize(
    "name", ["reduce_scatter", "all_gather", "gather", "scatter", "all_to_all"]
)
def test_results_take_no_page_faults_in_steady_state(shared_ranks, name):
    assert max(shared_ranks(2, count_page_faults, name)) < 64  # One result has 128 pages or more.


def test_a_result_keeps_its_values_while_others_reuse_memory():
    with Communicator() as communicator:
        kept = [communicator.all_gather(ones(2, 20_000) * value)[1] for value in range(4)]
        for _ in range(4):
            communicator.all_gather(-ones(2, 20_000))
    assert [(row.min().item(), row.max().item()) for row in kept] == [(n, n) for n in range(4)]
