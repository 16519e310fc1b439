"""Results on real ranks, against NumPy. A layout has a letter for each rank, naming its host."""

import os
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from zlib import crc32

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError, Communicator, _native

from .groups import give_each_group_its_own_store, hosts_of, on_hosts
from .tensors import FLOATS, INTEGERS, assert_same, own_tensor, reference_reduce, values, widen

SLOW_LAYOUTS = ["a", "aaa", "aaaaa", "abab", "aab", "abc"]
LAYOUTS = ["aa", *(pytest.param(layout, marks=pytest.mark.slow) for layout in SLOW_LAYOUTS)]
# These sizes are on each side of a vector, of the one-round limits, and of a chunk.
SHAPES = [(), (0, 4096), (1,), (3, 7), (4097,), (16_384,), (16_385,), (131_072,), (3, 110_001)]
VIEWS = [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2:4], lambda x: x[:, 1:3]]


def all_inputs(communicator, shape, dtype="float32", seed=0):
    return [values(rank, shape, dtype, seed) for rank in range(communicator.size)]


def check_all_reduce(communicator, hosts):
    for dtype in FLOATS + INTEGERS:
        ops = ["sum", "max", "min", "prod", *(["avg"] if dtype in FLOATS else [])]
        for shape in SHAPES:
            arrays = all_inputs(communicator, shape, dtype)
            for op in ops:
                tensor = own_tensor(shape, dtype)
                assert communicator.all_reduce(tensor, op) is tensor
                assert_same(tensor, reference_reduce(arrays, dtype, op, hosts), (dtype, shape, op))
                # At the large sizes, one dtype is enough for the ops other than the sum.
                if tensor.size > 20_000 and dtype != "bfloat16":
                    break


def check_reduce_scatter(communicator, hosts):
    size, rank = communicator.size, communicator.rank
    cases = [((size,), 0), ((0, 3), 0), ((3, 2 * size, 5), -2), ((2, size * 40_001), 1)]
    for dtype, op in ("float32", "sum"), ("float16", "avg"), ("int16", "max"), ("int8", "sum"):
        for shape, axis in cases:
            full = reference_reduce(all_inputs(communicator, shape, dtype), dtype, op, hosts)
            tensor = own_tensor(shape, dtype)
            shard = communicator.reduce_scatter(tensor, op, axis)
            assert_same(shard, np.split(full, size, axis)[rank], (dtype, shape))
            assert_same(tensor, values(rank, shape, dtype))


MOVED_DTYPES = ["float32", "bfloat16", "int8"]
MOVED_SHAPES = [((), 0), ((0, 4), 1), ((2, 3, 5), 1), ((2, 3), -1), ((300_007,), 0)]  # with an axis


def check_all_gather(communicator, hosts):
    for dtype, (shape, axis) in product(MOVED_DTYPES, MOVED_SHAPES):
        arrays = all_inputs(communicator, shape, dtype)
        full = np.concatenate([np.atleast_1d(array) for array in arrays], axis)
        assert_same(communicator.all_gather(own_tensor(shape, dtype), axis), full, (dtype, shape))
    for dtype in "bool", "complex64", "float8_e4m3fn":
        tensor = paddle.full([1], float(communicator.rank)).astype(dtype)
        expected = paddle.arange(float(communicator.size)).astype(dtype)
        assert_same(communicator.all_gather(tensor), expected.numpy())


def check_broadcast(communicator, hosts):
    sources = sorted({0, communicator.size // 2, communicator.size - 1})
    for dtype, (shape, _), src in product(MOVED_DTYPES, MOVED_SHAPES, sources):
        tensor = own_tensor(shape, dtype)
        assert communicator.broadcast(tensor, src) is tensor
        assert_same(tensor, values(src, shape, dtype), (dtype, shape, src))


def check_all_to_all(communicator, hosts):
    size, rank = communicator.size, communicator.rank
    for dtype, shape in product(MOVED_DTYPES, [(size,), (2 * size, 5), (0, 4), (size, 140_009)]):
        blocks = [np.split(array, size)[rank] for array in all_inputs(communicator, shape, dtype)]
        assert_same(communicator.all_to_all(own_tensor(shape, dtype)), np.concatenate(blocks))


def check_reduce(communicator, hosts):
    cases = ("float32", "sum"), ("bfloat16", "avg"), ("int16", "prod")
    for (dtype, op), (shape, _), dst in product(cases, MOVED_SHAPES, {0, communicator.size - 1}):
        arrays, tensor = all_inputs(communicator, shape, dtype), own_tensor(shape, dtype)
        assert communicator.reduce(tensor, dst, op) is tensor
        full, own = reference_reduce(arrays, dtype, op, hosts), arrays[communicator.rank]
        assert_same(tensor, full if communicator.rank == dst else own, (dtype, shape, dst))


def check_gather(communicator, hosts):
    for dtype, (shape, axis), dst in product(
        MOVED_DTYPES, MOVED_SHAPES, {0, communicator.size - 1}
    ):
        arrays, tensor = all_inputs(communicator, shape, dtype), own_tensor(shape, dtype)
        joined = communicator.gather(tensor, dst, axis)
        if communicator.rank == dst:
            full = np.concatenate([np.atleast_1d(array) for array in arrays], axis)
            assert_same(joined, full, (dtype, shape))
        else:
            assert joined is None
        assert tensor.inplace_version == 0


def check_scatter(communicator, hosts):
    size, rank = communicator.size, communicator.rank
    cases = [((size,), 0), ((0, size), 1), ((3, 2 * size, 5), -2), ((3, size * 100_003), 1)]
    for dtype, (shape, axis), src in product(MOVED_DTYPES, cases, {0, size - 1}):
        expected = np.split(values(src, shape, dtype), size, axis)[rank]
        assert_same(communicator.scatter(own_tensor(shape, dtype), src, axis), expected, shape)
        full = own_tensor(shape, dtype) if rank == src else None
        out = own_tensor(expected.shape, dtype, seed=1)
        assert communicator.scatter(full, src, axis, out=out) is out
        assert_same(out, expected, shape)


def check_unequal_all_to_all(communicator, hosts):
    size, rank, script = communicator.size, communicator.rank, np.random.default_rng(0)
    for dtype, row, most in product(MOVED_DTYPES, [(), (3, 5)], [0, 1, 4, 20_000]):
        counts = script.integers(0, most, (size, size), endpoint=True)
        counts[script.integers(size)] //= most + 1 if most == 4 else 1  # a rank that sends nothing
        arrays = [values(peer, (counts[peer].sum(), *row), dtype) for peer in range(size)]
        blocks = [np.split(arrays[peer], np.cumsum(counts[peer]))[rank] for peer in range(size)]
        tensor = paddle.to_tensor(arrays[rank])
        result = communicator.all_to_all(tensor, counts[rank], counts[:, rank].tolist())
        assert_same(result, np.concatenate(blocks), (dtype, row, counts))


def check_messages(communicator, hosts):
    """Every rank sends all its messages before it receives any."""
    size, rank = communicator.size, communicator.rank
    peers = [peer for peer in range(size) if peer != rank]
    cases = list(product(MOVED_DTYPES, [shape for shape, _ in MOVED_SHAPES], peers))
    for dtype, shape, peer in cases:
        tensor = own_tensor(shape, dtype, seed=peer)
        assert communicator.send(tensor, peer) is None
        paddle.assign(own_tensor(shape, dtype, seed=99), tensor)
    for dtype, shape, peer in cases:
        tensor = own_tensor(shape[::-1], dtype).T if len(shape) == 2 else own_tensor(shape, dtype)
        assert communicator.recv(tensor, peer) is tensor
        assert_same(tensor, values(peer, shape, dtype, seed=rank), (dtype, shape))


def check_out(communicator, hosts):
    size, rank = communicator.size, communicator.rank
    shape = 2 * size, 3 * size
    calls = [
        lambda x, **out: communicator.reduce_scatter(x, "max", 1, **out),
        lambda x, **out: communicator.all_gather(x, 1, **out),
        lambda x, **out: communicator.all_to_all(x, **out),
        lambda x, **out: communicator.all_to_all(x, [2] * size, **out),
        lambda x, **out: communicator.scatter(x, size - 1, 1, **out),
    ]
    for call in calls:
        expected = call(own_tensor(shape)).numpy()
        rows, columns = expected.shape
        base = paddle.zeros([rows, 2 * columns])
        for out in paddle.zeros([rows, columns]), paddle.zeros([columns, rows]).T, base[:, ::2]:
            assert call(own_tensor(shape), out=out) is out
            assert_same(out, expected)
            assert out.inplace_version > 0
        assert_same(base[:, ::2], expected)
        assert_same(base[:, 1::2], np.zeros_like(expected))

    # `out` may overlap the input.
    x = own_tensor((size, 70_001))
    blocks = [array[rank] for array in all_inputs(communicator, x.shape)]
    assert_same(communicator.all_to_all(x, out=x), np.stack(blocks))
    own, out = x[rank : rank + 1], x if rank == 0 else "ignored"
    diagonal = [values(peer, x.shape)[peer] for peer in range(size)]
    if communicator.gather(own, 0, out=out) is not None:
        assert_same(x, np.stack(diagonal))


def check_views(communicator, hosts):
    size, rank, shape = communicator.size, communicator.rank, (5, 6)
    for dtype in "float32", "float16":
        arrays = all_inputs(communicator, shape, dtype)
        in_place = [
            (communicator.all_reduce, reference_reduce(arrays, dtype, hosts=hosts)),
            (communicator.broadcast, arrays[0]),
        ]
        for view in VIEWS:
            for collective, result in in_place:
                base, expected = own_tensor(shape, dtype), arrays[rank].copy()
                view(expected)[...] = view(result)
                collective(view(base))
                assert_same(base, expected, dtype)
            full = np.concatenate([view(array) for array in arrays], 1)
            assert_same(communicator.all_gather(view(own_tensor(shape, dtype)), 1), full)
    arrays = [array.T for array in all_inputs(communicator, (4, size))]
    tensor = own_tensor((4, size)).T
    assert_same(communicator.all_to_all(tensor), np.stack([array[rank] for array in arrays]))
    assert_same(
        communicator.reduce_scatter(tensor), reference_reduce(arrays, hosts=hosts)[rank : rank + 1]
    )


def check_batch_invariance(communicator, hosts):
    for dtype in "float32", "bfloat16":
        batch = communicator.all_reduce(own_tensor((96, 2048), dtype)).numpy()
        for rows in slice(0, 1), slice(95, 96), slice(7, 20):
            assert_same(communicator.all_reduce(own_tensor((96, 2048), dtype)[rows]), batch[rows])


def check_rms_norm(communicator, hosts):
    """Return a checksum of the results, which must be the same on every rank."""
    results = []
    for dtype, tolerance in zip(FLOATS, [1e-6, 1e-14, 6e-4, 4e-3], strict=True):
        for shape in (1,), (0, 8), (2, 3, 77), (1, 4096), (40, 4099), (2, 70_000):
            before, weight = values(9, shape, dtype), values(8, shape[-1:], dtype)
            tensor, residual = own_tensor(shape, dtype), paddle.to_tensor(before)
            if shape == (2, 3, 77):
                residual = paddle.to_tensor(before.T.copy()).T
            pair = communicator.all_reduce_rms_norm(tensor, residual, paddle.to_tensor(weight), 0.5)
            assert pair[0] is tensor
            assert pair[1] is residual

            summed = reference_reduce(all_inputs(communicator, shape, dtype), dtype, hosts=hosts)
            after = reference_reduce([summed, before], dtype)
            assert_same(residual, after, (dtype, shape))
            x = widen(after, dtype).astype("f8")
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * widen(weight, dtype)
            np.testing.assert_allclose(widen(tensor.numpy(), dtype), x, tolerance, tolerance * 1e-4)
            results.append(tensor.numpy().tobytes())
    return crc32(b"".join(results))


CHECKS = {
    "all_reduce": check_all_reduce,
    "reduce_scatter": check_reduce_scatter,
    "all_gather": check_all_gather,
    "broadcast": check_broadcast,
    "all_to_all": check_all_to_all,
    "reduce": check_reduce,
    "gather": check_gather,
    "scatter": check_scatter,
    "unequal_all_to_all": check_unequal_all_to_all,
    "messages": check_messages,
    "out": check_out,
    "views": check_views,
    "batch_invariance": check_batch_invariance,
    "rms_norm": check_rms_norm,
}


def run_check(layout, check):
    with warnings.catch_warnings(action="error"), on_hosts(layout) as communicator:
        checksum = CHECKS[check](communicator, hosts_of(layout))
        communicator.barrier()
    if len(layout) > 1:  # Paddle's group must still be in step.
        dist.all_reduce(tensor := paddle.ones([1]))
        assert tensor.item() == len(layout)
    return checksum


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_collective_equals_numpy_bitwise(shared_ranks, layout, check):
    checksums = shared_ranks(len(layout), run_check, layout, check)
    assert checksums == [checksums[0]] * len(layout)


def run_check_on_paddles_group(check):
    with Communicator(shared_memory=False) as communicator:
        CHECKS[check](communicator, None)


@pytest.mark.slow
@pytest.mark.parametrize("check", [name for name in CHECKS if name != "messages"])
def test_each_collective_equals_numpy_on_paddles_own_group(shared_ranks, check):
    shared_ranks(3, run_check_on_paddles_group, check)


def send_through_paddles_group():
    communicator, tensor = Communicator(shared_memory=False), own_tensor((2, 3))
    if communicator.size > 2:
        with pytest.raises(ValueError, match=r"Call paddle_comm\.enable\(\) first"):
            communicator.send(tensor, (communicator.rank + 1) % 3)
    elif communicator.rank == 0:
        communicator.send(tensor, 1)
    else:
        assert_same(communicator.recv(tensor, 0), values(0, (2, 3)))
    return communicator.all_reduce(paddle.ones([])).item()


@pytest.mark.parametrize("size", [2, 3])
def test_paddles_own_group_carries_messages_only_between_two_ranks(shared_ranks, size):
    assert shared_ranks(size, send_through_paddles_group) == [size] * size


def test_without_shared_memory_the_backends_group_carries_messages(backend_ranks):
    backend_ranks("aaa", run_check_on_paddles_group, "messages")


def use_after_closing(layout):
    with on_hosts(layout) as communicator:
        communicator.barrier()
    with pytest.raises(CommError, match="closed"):
        communicator.barrier()
    with pytest.raises(CommError, match="closed"):
        communicator.all_reduce(paddle.ones([1]))
    return communicator.path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_closed_communicator_rejects_calls_and_still_names_its_path(shared_ranks, layout):
    memory = f"shared memory ({_native.instruction_sets()[0]})"
    paths = {"a": "one rank", "abc": "Paddle's process group"}
    paths |= dict.fromkeys(["abab", "aab"], f"{memory}, and Paddle's process group among 2 hosts")
    expected = [paths.get(layout, memory)] * len(layout)
    assert shared_ranks(len(layout), use_after_closing, layout) == expected


def reduce_every_16_bit_value(communicator):
    for dtype in "float16", "bfloat16":
        patterns = np.arange(1 << 16, dtype=np.uint16)
        others = [np.random.default_rng(0).permutation(patterns), patterns, patterns ^ 0x8001]
        arrays = [np.tile(patterns, 3), np.concatenate(others)]
        arrays = [array.view(np.float16 if dtype == "float16" else np.uint16) for array in arrays]
        for op in "sum", "avg", "max", "min":
            tensor = communicator.all_reduce(paddle.to_tensor(arrays[communicator.rank]), op)
            actual, expected = (
                widen(tensor.numpy(), dtype),
                widen(reference_reduce(arrays, dtype, op), dtype),
            )
            np.testing.assert_array_equal(actual, expected)
            signed = ~np.isnan(expected) & ((expected != 0) | (op in ("sum", "avg")))
            assert (np.signbit(actual) == np.signbit(expected))[signed].all()


def check_instruction_set(isa):
    os.environ["PADDLE_COMM_ISA"] = "portable"
    with Communicator() as communicator:
        portable_norm = check_rms_norm(communicator, None)
    os.environ["PADDLE_COMM_ISA"] = isa
    with Communicator() as communicator:
        reduce_every_16_bit_value(communicator)
        if isa != _native.instruction_sets()[0]:  # The test of the layout "aa" covers the best.
            check_all_reduce(communicator, None)
        if isa != "portable":
            assert check_rms_norm(communicator, None) == portable_norm
    return communicator.path


@pytest.mark.slow
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_every_instruction_set_gives_the_same_bits(shared_ranks, isa):
    assert shared_ranks(2, check_instruction_set, isa) == [f"shared memory ({isa})"] * 2


def test_threads_may_share_a_communicator_of_one_rank():
    communicator, tensors = Communicator(), [paddle.ones([2, 1 << 18]) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert all(result.min() == 1 for result in pool.map(communicator.all_to_all, tensors))


def count_calls(layout):
    with on_hosts(layout) as communicator:
        x = paddle.ones([4, 3])
        communicator.all_reduce(x, dist.ReduceOp.MAX)
        communicator.all_reduce(x.astype("float16"), op="average")
        communicator.all_reduce_rms_norm(x, x.clone(), paddle.ones([3]))
        communicator.all_gather(x[0])
        communicator.reduce_scatter(x)
        communicator.all_to_all(x)
        communicator.broadcast(paddle.ones([0]))
        communicator.reduce(x, 1)
        communicator.gather(x[0], 1)
        communicator.scatter(paddle.ones([communicator.size, 5]))
        communicator.send(x, (communicator.rank + 1) % communicator.size)
        communicator.recv(x, (communicator.rank - 1) % communicator.size)
        communicator.barrier()
        with pytest.raises(ValueError, match="no axis 2"):
            communicator.all_gather(x, 2)
    return {name: [count.calls, count.bytes] for name, count in communicator.counts.items()}


@pytest.mark.parametrize("layout", ["aa", pytest.param("aabb", marks=pytest.mark.slow)])
def test_calls_and_input_bytes_are_counted(shared_ranks, layout):
    assert shared_ranks(len(layout), count_calls, layout)[-1] == {
        "all_gather": [1, 12],
        "all_reduce": [2, 72],
        "all_reduce_rms_norm": [1, 48],
        "all_to_all": [1, 48],
        "barrier": [1, 0],
        "broadcast": [1, 0],
        "gather": [1, 12],
        "recv": [1, 48],
        "reduce": [1, 48],
        "reduce_scatter": [1, 48],
        "scatter": [1, 20],
        "send": [1, 48],
    }


def mix_groups_sizes_and_delays(layout):
    give_each_group_its_own_store()
    rank, members = dist.get_rank(), [[0, 1, 2, 3], [0, 2], [1, 2, 3]]
    groups = [dist.new_group(ranks) for ranks in members]
    communicators = [
        on_hosts(layout, group=group) if group.is_member() else None for group in groups
    ]
    script, delays = random.Random(0), random.Random(rank)
    for step in range(200):
        which, kind = script.randrange(3), script.randrange(5)
        ranks, communicator = members[which], communicators[which]
        shape = len(ranks), int(2 ** script.uniform(0, 17))
        if communicator is None:
            continue
        if delays.random() < 0.1:
            time.sleep(0.002)
        arrays, own_rank = [values(peer, shape, seed=step) for peer in ranks], communicator.rank
        full = reference_reduce(arrays, hosts=hosts_of([layout[peer] for peer in ranks]))
        collective, arguments, expected = [
            (communicator.all_reduce, [], full),
            (communicator.reduce_scatter, [], full[own_rank : own_rank + 1]),
            (communicator.all_gather, [], np.concatenate(arrays)),
            (communicator.all_to_all, [], np.stack([array[own_rank] for array in arrays])),
            (communicator.broadcast, [1], arrays[1]),
        ][kind]
        assert_same(collective(own_tensor(shape, seed=step), *arguments), expected, step)
    return step


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["aaaa", "aabb"])
def test_a_seeded_mix_of_groups_collectives_sizes_and_delays(new_ranks, layout):
    assert new_ranks(4, mix_groups_sizes_and_delays, layout) == [199] * 4


def in_a_graph(full_graph):
    communicator = Communicator()

    def function(x, weight):
        normed, residual = communicator.all_reduce_rms_norm(x * 2, x * 3, weight, 0.1)
        communicator.send(x + 4, 1 - communicator.rank)
        gathered = communicator.gather(x, 1, axis=1)
        out = x * 0
        communicator.all_to_all(x + 6, out=out)
        return [
            communicator.recv(x * 0, 1 - communicator.rank),
            gathered if communicator.rank == 1 else x + 0,
            out,
            communicator.reduce(x + 5, 1, "prod"),
            communicator.scatter(x, 1, axis=1),
            communicator.all_to_all(x[:2], [0, 2], [2 * communicator.rank] * 2),
            normed,
            residual,
            communicator.all_reduce(x + 1, "max"),
            communicator.broadcast(x + 2, src=1),
            communicator.all_gather(x, -1),
            communicator.all_gather(x, -2),
            communicator.reduce_scatter(x, op="avg", axis=1),
            communicator.all_to_all(x),
        ]

    specs = [paddle.static.InputSpec([None, 6]), paddle.static.InputSpec([6])]
    static = paddle.jit.to_static(function, specs if full_graph else None, full_graph=full_graph)
    for rows in 2, 4:
        arguments = own_tensor((rows, 6)), own_tensor((6,))
        for actual, expected in zip(static(*arguments), function(*arguments), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(actual.numpy(), expected.numpy(), 1e-6)
    return communicator.counts["all_gather"].calls


@pytest.mark.parametrize("full_graph", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_collectives_work_under_to_static(shared_ranks, full_graph):
    assert shared_ranks(2, in_a_graph, full_graph) == [8, 8]


def test_autograd_is_told_of_every_tensor_that_is_written():
    reduced, sent, normed, residual = tensors = [paddle.ones([2, 4]) for _ in range(4)]
    with Communicator() as communicator:
        communicator.all_reduce(reduced)
        communicator.broadcast(sent)
        communicator.all_reduce_rms_norm(normed, residual, paddle.ones([4]))
    assert [tensor.inplace_version for tensor in tensors] == [1] * 4
