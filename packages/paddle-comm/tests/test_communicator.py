"""Results on real ranks, against NumPy. A layout has a letter for each rank, naming its host."""

import os
import random
import resource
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
from paddle_comm._backends import rendezvous
from paddle_comm._trial.ranks import run_ranks

from .groups import give_each_group_its_own_store, hosts_of, on_hosts
from .tensors import FLOATS, INTEGERS, assert_same, mine, total, values, widen

LAYOUTS = ["a", "aa", "aaa", "aaaaa", "abab", "aab", "abc"]
# On each side of a vector, of the one-round limits, and of a chunk.
SHAPES = [(), (0, 4096), (1,), (3, 7), (4097,), (16_384,), (16_385,), (131_072,), (3, 110_001)]
VIEWS = [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2:4], lambda x: x[:, 1:3]]


def everyones(communicator, shape, dtype="float32", seed=0):
    return [values(rank, shape, dtype, seed) for rank in range(communicator.size)]


def check_all_reduce(communicator, hosts):
    for dtype in FLOATS + INTEGERS:
        for shape in SHAPES:
            arrays = everyones(communicator, shape, dtype)
            for op in ["sum", "max", "min"] + ["avg"] * (dtype in FLOATS):
                tensor = mine(shape, dtype)
                assert communicator.all_reduce(tensor, op) is tensor
                assert_same(tensor, total(arrays, dtype, op, hosts), (dtype, shape, op))
                if tensor.size > 20_000 and dtype != "bfloat16":
                    break


def check_reduce_scatter(communicator, hosts):
    size, rank = communicator.size, communicator.rank
    cases = [((size,), 0), ((0, 3), 0), ((3, 2 * size, 5), -2), ((2, size * 40_001), 1)]
    for dtype, op in ("float32", "sum"), ("float16", "avg"), ("int16", "max"), ("int8", "sum"):
        for shape, axis in cases:
            whole = total(everyones(communicator, shape, dtype), dtype, op, hosts)
            tensor = mine(shape, dtype)
            share = communicator.reduce_scatter(tensor, op, axis)
            assert_same(share, np.split(whole, size, axis)[rank], (dtype, shape))
            assert_same(tensor, values(rank, shape, dtype))


def check_moves(communicator, hosts):
    size, rank = communicator.size, communicator.rank
    for dtype in "float32", "bfloat16", "int8":
        for shape, axis in ((), 0), ((0, 4), 1), ((2, 3, 5), 1), ((2, 3), -1), ((300_007,), 0):
            arrays = everyones(communicator, shape, dtype)
            whole = np.concatenate([np.atleast_1d(array) for array in arrays], axis)
            assert_same(communicator.all_gather(mine(shape, dtype), axis), whole, (dtype, shape))
            for src in {0, size // 2, size - 1}:
                tensor = mine(shape, dtype)
                assert communicator.broadcast(tensor, src) is tensor
                assert_same(tensor, arrays[src], (dtype, shape, src))
        for shape in (size,), (2 * size, 5), (0, 4), (size, 300_007):
            blocks = [np.split(it, size)[rank] for it in everyones(communicator, shape, dtype)]
            assert_same(communicator.all_to_all(mine(shape, dtype)), np.concatenate(blocks))
    for dtype in "bool", "complex64", "float8_e4m3fn":
        tensor = paddle.full([1], float(rank)).astype(dtype)
        expected = paddle.arange(float(size)).astype(dtype)
        assert_same(communicator.all_gather(tensor), expected.numpy())


def check_views(communicator, hosts):
    size, rank, shape = communicator.size, communicator.rank, (5, 6)
    for dtype in "float32", "float16":
        arrays = everyones(communicator, shape, dtype)
        in_place = [
            (communicator.all_reduce, total(arrays, dtype, hosts=hosts)),
            (communicator.broadcast, arrays[0]),
        ]
        for view in VIEWS:
            for collective, result in in_place:
                base, expected = mine(shape, dtype), arrays[rank].copy()
                view(expected)[...] = view(result)
                collective(view(base))
                assert_same(base, expected, dtype)
            whole = np.concatenate([view(array) for array in arrays], 1)
            assert_same(communicator.all_gather(view(mine(shape, dtype)), 1), whole)
    arrays = [array.T for array in everyones(communicator, (4, size))]
    tensor = mine((4, size)).T
    assert_same(communicator.all_to_all(tensor), np.stack([array[rank] for array in arrays]))
    assert_same(communicator.reduce_scatter(tensor), total(arrays, hosts=hosts)[rank : rank + 1])


def check_batch_invariance(communicator, hosts):
    for dtype in "float32", "bfloat16":
        batch = communicator.all_reduce(mine((96, 2048), dtype)).numpy()
        for rows in slice(0, 1), slice(95, 96), slice(7, 20):
            assert_same(communicator.all_reduce(mine((96, 2048), dtype)[rows]), batch[rows])


def check_rms_norm(communicator, hosts):
    """Gives the results' bits."""
    results = []
    for dtype, tolerance in zip(FLOATS, [1e-6, 1e-14, 6e-4, 4e-3], strict=True):
        for shape in (1,), (0, 8), (2, 3, 77), (1, 4096), (40, 4099), (2, 70_000):
            before, weight = values(9, shape, dtype), values(8, shape[-1:], dtype)
            tensor, residual = mine(shape, dtype), paddle.to_tensor(before)
            if shape == (2, 3, 77):
                residual = paddle.to_tensor(before.T.copy()).T
            pair = communicator.all_reduce_rms_norm(tensor, residual, paddle.to_tensor(weight), 0.5)
            assert pair[0] is tensor
            assert pair[1] is residual

            summed = total(everyones(communicator, shape, dtype), dtype, hosts=hosts)
            after = total([summed, before], dtype)
            assert_same(residual, after, (dtype, shape))
            x = widen(after, dtype).astype("f8")
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * widen(weight, dtype)
            np.testing.assert_allclose(widen(tensor.numpy(), dtype), x, tolerance, tolerance * 1e-4)
            results.append(tensor.numpy().tobytes())
    return crc32(b"".join(results))


def check_everything(layout):
    checks = [check_all_reduce, check_reduce_scatter, check_moves, check_views]
    with warnings.catch_warnings(action="error"), on_hosts(layout) as communicator:
        for check in *checks, check_batch_invariance:
            check(communicator, hosts_of(layout))
        bits = check_rms_norm(communicator, hosts_of(layout))
        communicator.barrier()
    for call in communicator.barrier, lambda: communicator.all_reduce(mine((1,))):
        with pytest.raises(CommError, match="closed"):
            call()
    if len(layout) > 1:  # Paddle's group is still in step
        dist.all_reduce(tensor := paddle.ones([1]))
        assert tensor.item() == len(layout)
    return communicator.path, bits


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_collective_has_numpys_bits(layout):
    memory = f"shared memory ({_native.instruction_sets()[0]})"
    paths = {"a": "one rank", "abc": "Paddle's process group"}
    paths |= dict.fromkeys(["abab", "aab"], f"{memory}, and Paddle's process group among 2 hosts")
    results = run_ranks(len(layout), check_everything, layout)
    assert results == [[paths.get(layout, memory), results[0][1]]] * len(layout)


def reduce_every_16_bit_value(communicator):
    for dtype in "float16", "bfloat16":
        patterns = np.arange(1 << 16, dtype=np.uint16)
        others = [np.random.default_rng(0).permutation(patterns), patterns, patterns ^ 0x8001]
        arrays = [np.tile(patterns, 3), np.concatenate(others)]
        arrays = [array.view(np.float16 if dtype == "float16" else np.uint16) for array in arrays]
        for op in "sum", "avg", "max", "min":
            tensor = communicator.all_reduce(paddle.to_tensor(arrays[communicator.rank]), op)
            got, wanted = widen(tensor.numpy(), dtype), widen(total(arrays, dtype, op), dtype)
            np.testing.assert_array_equal(got, wanted)
            signed = ~np.isnan(wanted) & ((wanted != 0) | (op in ("sum", "avg")))
            assert (np.signbit(got) == np.signbit(wanted))[signed].all()


def use_each_instruction_set():
    results = {}
    for isa in _native.instruction_sets():
        os.environ["PADDLE_COMM_ISA"] = isa
        with Communicator() as communicator:
            reduce_every_16_bit_value(communicator)
            check_all_reduce(communicator, None)
            results[communicator.path] = check_rms_norm(communicator, None)
    return results


def test_every_instruction_set_gives_the_same_bits():
    results = run_ranks(2, use_each_instruction_set)[0]
    assert list(results) == [f"shared memory ({isa})" for isa in _native.instruction_sets()]
    assert len(set(results.values())) == 1


def test_the_fused_norm_takes_any_two_views_that_share_no_element():
    communicator, grid = Communicator(), np.arange(1, 25, dtype="f4").reshape(4, 6)
    rows = [np.s_[:2], np.s_[1:3], np.s_[2:], np.s_[::2], np.s_[1::2]]
    views = list(product(rows, [np.s_[:3], np.s_[2:5], np.s_[3:], np.s_[::2], np.s_[1::2]]))
    for first, second in product(views, views):
        base = paddle.to_tensor(grid)
        operands = base[first], base[second], paddle.ones([3])
        if np.shares_memory(grid[first], grid[second]):
            with pytest.raises(ValueError, match="memory of its own"):
                communicator.all_reduce_rms_norm(*operands)
        else:
            assert_same(communicator.all_reduce_rms_norm(*operands)[1], grid[first] + grid[second])


def test_threads_may_share_a_communicator_of_one_rank():
    communicator, tensors = Communicator(), [paddle.ones([2, 1 << 18]) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert all(it.min() == 1 for it in pool.map(communicator.all_to_all, tensors))


def lose_shared_memory(obstacle):
    if obstacle == "limit" and dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, resource.RLIM_INFINITY))
    if obstacle == "container" and dist.get_rank() == 1:
        real = rendezvous._host_identity()
        rendezvous._host_identity = lambda: {**real, "account": "another"}
    with warnings.catch_warnings(record=True, action="always") as caught:
        communicator = Communicator()
        check_reduce_scatter(communicator, None)
        assert communicator.all_reduce(paddle.ones([], "float16")).item() == 2
    return communicator.path, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ("limit", "rank 0 cannot reserve shared memory: File too large"),
        ("container", "ranks 0 and 1 share a machine, but not a user and a PID namespace"),
    ],
)
def test_without_shared_memory_it_warns_once_and_stays_right(obstacle, cause):
    warning = f"paddle-comm falls back to Paddle's slower process group: {cause}."
    assert run_ranks(2, lose_shared_memory, obstacle) == [["Paddle's process group", [warning]]] * 2


def count(layout):
    with on_hosts(layout) as communicator:
        x = paddle.ones([4, 3])
        communicator.all_reduce(x, dist.ReduceOp.MAX)
        communicator.all_reduce(x.astype("float16"), op="average")
        communicator.all_reduce_rms_norm(x, x.clone(), paddle.ones([3]))
        communicator.all_gather(x[0])
        communicator.reduce_scatter(x)
        communicator.all_to_all(x)
        communicator.broadcast(paddle.ones([0]))
        communicator.barrier()
        with pytest.raises(ValueError, match="no axis 2"):
            communicator.all_gather(x, 2)
    return {name: [count.calls, count.bytes] for name, count in communicator.counts.items()}


@pytest.mark.parametrize("layout", ["aa", "aabb"])
def test_calls_and_input_bytes_are_counted(layout):
    assert run_ranks(len(layout), count, layout)[-1] == {
        "all_gather": [1, 12],
        "all_reduce": [2, 72],
        "all_reduce_rms_norm": [1, 48],
        "all_to_all": [1, 48],
        "barrier": [1, 0],
        "broadcast": [1, 0],
        "reduce_scatter": [1, 48],
    }


def mix_groups_sizes_and_delays(layout):
    give_each_group_its_own_store()
    rank, members = dist.get_rank(), [[0, 1, 2, 3], [0, 2], [1, 2, 3]]
    groups = [dist.new_group(ranks) for ranks in members]
    communicators = [on_hosts(layout, group=it) if it.is_member() else None for it in groups]
    script, delays = random.Random(0), random.Random(rank)
    for step in range(200):
        which, kind = script.randrange(3), script.randrange(5)
        ranks, communicator = members[which], communicators[which]
        shape = len(ranks), int(2 ** script.uniform(0, 17))
        if communicator is None:
            continue
        if delays.random() < 0.1:
            time.sleep(0.002)
        arrays, me = [values(peer, shape, seed=step) for peer in ranks], communicator.rank
        whole = total(arrays, hosts=hosts_of([layout[peer] for peer in ranks]))
        collective, arguments, expected = [
            (communicator.all_reduce, [], whole),
            (communicator.reduce_scatter, [], whole[me : me + 1]),
            (communicator.all_gather, [], np.concatenate(arrays)),
            (communicator.all_to_all, [], np.stack([array[me] for array in arrays])),
            (communicator.broadcast, [1], arrays[1]),
        ][kind]
        assert_same(collective(mine(shape, seed=step), *arguments), expected, step)
    return step


@pytest.mark.parametrize("layout", ["aaaa", "aabb"])
def test_a_seeded_mix_of_groups_collectives_sizes_and_delays(layout):
    assert run_ranks(4, mix_groups_sizes_and_delays, layout) == [199] * 4


def in_a_graph(full_graph):
    os.environ["MIN_GRAPH_SIZE"] = "0"  # or small functions would run eagerly
    communicator = Communicator()

    def function(x, weight):
        normed, residual = communicator.all_reduce_rms_norm(x * 2, x * 3, weight, 0.1)
        return [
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
        arguments = mine((rows, 6)), mine((6,))
        for got, expected in zip(static(*arguments), function(*arguments), strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(got.numpy(), expected.numpy(), 1e-6)
    return communicator.counts["all_gather"].calls


@pytest.mark.parametrize("full_graph", [True, False])
def test_the_collectives_work_under_to_static(full_graph):
    assert run_ranks(2, in_a_graph, full_graph) == [8, 8]


def test_autograd_hears_of_every_tensor_that_is_written():
    reduced, sent, normed, residual = tensors = [paddle.ones([2, 4]) for _ in range(4)]
    with Communicator() as communicator:
        communicator.all_reduce(reduced)
        communicator.broadcast(sent)
        communicator.all_reduce_rms_norm(normed, residual, paddle.ones([4]))
    assert [tensor.inplace_version for tensor in tensors] == [1] * 4
