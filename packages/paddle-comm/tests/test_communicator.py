"""Results on real ranks, against NumPy."""

import os
import random
import time
import warnings

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError, Communicator, _native, _rendezvous
from paddle_comm._trial.ranks import run_ranks

from .groups import give_each_group_its_own_store
from .tensors import FLOATS, INTEGERS, assert_same, expected_sum, mine, total, values, widen

# On each side of a vector, of the one-round limit, and of a buffer.
SHAPES = [(), (0, 4096), (1,), (3, 7), (4097,), (16_384,), (16_385,), (262_144,), (3, 200_001)]


def reduce_everything():
    with Communicator() as communicator:
        for dtype in FLOATS + INTEGERS:
            for shape in SHAPES:
                tensor = mine(shape, dtype)
                assert communicator.all_reduce(tensor) is tensor
                ranks = range(communicator.size)
                assert_same(tensor, expected_sum(ranks, shape, dtype), (dtype, shape))
        return communicator.path


@pytest.mark.parametrize("size", [2, 3, 5])
def test_all_reduce_has_numpys_bits(size):
    best = _native.instruction_sets()[0]
    assert run_ranks(size, reduce_everything) == [f"shared memory ({best})"] * size


def reduce_every_16_bit_value(isa):
    os.environ["PADDLE_COMM_ISA"] = isa
    communicator = Communicator()
    for dtype in "float16", "bfloat16":
        patterns = np.arange(1 << 16, dtype=np.uint16)
        others = [np.random.default_rng(0).permutation(patterns), patterns, patterns ^ 0x8001]
        arrays = [np.tile(patterns, 3), np.concatenate(others)]
        arrays = [array.view(np.float16 if dtype == "float16" else np.uint16) for array in arrays]
        tensor = communicator.all_reduce(paddle.to_tensor(arrays[communicator.rank]))
        got, wanted = widen(tensor.numpy(), dtype), widen(total(arrays, dtype), dtype)
        np.testing.assert_array_equal(got, wanted)
        assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()
    return reduce_everything()


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_each_instruction_set_rounds_as_numpy_does(isa):
    assert run_ranks(2, reduce_every_16_bit_value, isa)[0] == f"shared memory ({isa})"


def reduce_views(communicator):
    ranks = range(communicator.size)
    for dtype in "float32", "float16":
        for view in lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2:4], lambda x: x[:, 1:3]:
            base, expected = mine((5, 6), dtype), values(communicator.rank, (5, 6), dtype)
            view(expected)[...] = view(expected_sum(ranks, (5, 6), dtype))
            communicator.all_reduce(view(base))
            assert_same(base, expected, dtype)


def trade_blocks(communicator):
    size, rank = communicator.size, communicator.rank
    for dtype in "float32", "bfloat16", "int8":
        for shape in (size,), (2 * size, 5), (0, 4), (size, 300_007):
            blocks = [np.split(values(peer, shape, dtype), size)[rank] for peer in range(size)]
            assert_same(communicator.all_to_all(mine(shape, dtype)), np.concatenate(blocks))
    blocks = [np.split(values(peer, (4, size)).T, size)[rank] for peer in range(size)]
    assert_same(communicator.all_to_all(mine((4, size)).T), np.concatenate(blocks))


def views_and_blocks():
    with Communicator() as communicator:
        reduce_views(communicator)
        trade_blocks(communicator)
        communicator.barrier()
    with pytest.raises(CommError, match="closed"):
        communicator.all_reduce(mine((1,)))
    return communicator.size


@pytest.mark.parametrize("size", [1, 3])
def test_views_are_written_through_and_blocks_are_traded(size):
    assert run_ranks(size, views_and_blocks) == [size] * size


def as_if_on_another_host():
    if dist.get_rank() == 1:
        real = _rendezvous.SharedMemory
        _rendezvous.SharedMemory = lambda *args: real(*args[:4], args[4] ^ 1, *args[5:])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        communicator = Communicator()
    reduce_views(communicator)
    trade_blocks(communicator)
    communicator.barrier()
    for dtype in FLOATS + INTEGERS:
        for shape in SHAPES[:5]:
            tensor = communicator.all_reduce(mine(shape, dtype))
            assert_same(tensor, expected_sum(range(2), shape, dtype), (dtype, shape))
    return communicator.path, [str(w.message) for w in caught if w.category is RuntimeWarning]


def test_without_shared_memory_it_warns_once_and_stays_right():
    for path, (warning,) in run_ranks(2, as_if_on_another_host):
        assert path == "Paddle's process group"
        assert "ranks [1] cannot share memory" in warning


def mix_groups_sizes_and_delays():
    give_each_group_its_own_store()
    rank, members = dist.get_rank(), [[0, 1, 2, 3], [0, 2], [1, 2, 3]]
    groups = [dist.new_group(ranks) for ranks in members]
    communicators = [Communicator(group) if group.is_member() else None for group in groups]
    script, delays = random.Random(0), random.Random(rank)
    for step in range(300):
        which, trade = script.randrange(3), script.random() < 0.3
        ranks, communicator = members[which], communicators[which]
        shape = len(ranks), int(2 ** script.uniform(0, 17))
        if communicator is None:
            continue
        if delays.random() < 0.1:
            time.sleep(0.002)
        tensor = mine(shape, seed=step)
        if trade:
            rows = [values(peer, shape, seed=step)[communicator.rank] for peer in ranks]
            assert_same(communicator.all_to_all(tensor), np.stack(rows), step)
        else:
            assert_same(
                communicator.all_reduce(tensor), expected_sum(ranks, shape, seed=step), step
            )
    return step


def test_a_seeded_mix_of_groups_collectives_sizes_and_delays():
    assert run_ranks(4, mix_groups_sizes_and_delays) == [299] * 4
