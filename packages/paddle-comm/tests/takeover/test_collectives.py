"""`paddle.distributed`'s own calls under the backend, against NumPy, on one host and on several."""

from functools import reduce

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import ReduceOp

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64"]
DTYPES += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
OPS = {"SUM": np.add, "MAX": np.maximum, "MIN": np.minimum, "PROD": np.multiply}
# In one round or inline; and in several rounds, or sent apart from the call.
SMALL, LARGE = 5, 70_001

each_layout = pytest.mark.parametrize("hosts", ["aaa", "aab"])


def values(rank, count, dtype="float32"):
    """Return small integers, whose sums and products every dtype holds exactly."""
    drawn = np.random.default_rng(rank).integers(0, 2 if dtype == "bool" else 4, count)
    if dtype.startswith("complex"):
        return (drawn + 1j * drawn[::-1]).astype(dtype)
    return drawn.astype("float32" if dtype == "bfloat16" else dtype)


def tensor_of(array, dtype="float32"):
    return paddle.to_tensor(array).astype(dtype)


def assert_holds(tensor, expected):
    actual = tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor
    np.testing.assert_array_equal(actual.numpy().ravel(), np.ravel(expected))


class Case:
    """Each rank has a row of `count` values for every rank. `api` is `dist` or `dist.stream`."""

    def __init__(self, dtype, count, mode):
        self.dtype, self.count = dtype, count
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        rows = (values(rank, self.size * count, dtype) for rank in range(self.size))
        self.all = np.stack([row.reshape(self.size, count) for row in rows])
        self.api = dist if mode in ("sync", "async") else dist.stream
        self.options = {"sync_op": not mode.endswith("async")}
        if mode == "calc_stream":
            self.options["use_calc_stream"] = True

    def call(self, name, *args):
        task = getattr(self.api, name)(*args, **self.options)
        if not self.options["sync_op"]:
            task.wait()

    def own(self):
        return tensor_of(self.all[self.rank], self.dtype)

    def own_rows(self):
        return [tensor_of(row, self.dtype) for row in self.all[self.rank]]

    def blank(self, *shape):
        return tensor_of(np.zeros([*shape, self.count]), self.dtype)

    def total(self):
        return reduce(np.add, self.all)


def all_reduce(case):
    case.call("all_reduce", x := case.own(), ReduceOp.SUM)
    assert_holds(x, case.total())


def reduce_to_one(case):
    case.call("reduce", x := case.own(), 1, ReduceOp.SUM)
    assert_holds(x, case.total() if case.rank == 1 else case.all[case.rank])


def broadcast(case):
    case.call("broadcast", x := case.own(), 2)
    assert_holds(x, case.all[2])


def all_gather(case):
    case.call("all_gather", parts := [], case.own())
    for part, expected in zip(parts, case.all, strict=True):
        assert_holds(part, expected)


def all_gather_tensor(case):
    case.call("all_gather", joined := case.blank(case.size**2), case.own())
    assert_holds(joined, case.all)


def reduce_scatter(case):
    case.call("reduce_scatter", own := case.blank(), case.own_rows(), ReduceOp.SUM)
    assert_holds(own, case.total()[case.rank])


def reduce_scatter_tensor(case):
    case.call("reduce_scatter", own := case.blank(1), case.own(), ReduceOp.SUM)
    assert_holds(own, case.total()[case.rank])


def scatter(case):
    case.call("scatter", own := case.blank(), case.own_rows() if case.rank == 1 else None, 1)
    assert_holds(own, case.all[1, case.rank])


def gather(case):
    parts = [] if case.rank == 1 else None
    case.call("gather", case.own(), parts, 1)
    if parts is not None:
        for part, expected in zip(parts, case.all, strict=True):
            assert_holds(part, expected)


def alltoall(case):
    case.call("alltoall", parts := [], case.own_rows())
    for part, expected in zip(parts, case.all[:, case.rank], strict=True):
        assert_holds(part, expected)


def alltoall_single(case):
    case.call("alltoall_single", received := case.blank(case.size), case.own())
    assert_holds(received, case.all[:, case.rank])


def alltoall_uneven(case):
    """A rank sends one row to itself, the others to the next rank, and none to the last."""
    rank, size = case.rank, case.size
    rows = np.zeros((size, size), int)
    for sender in range(size):
        rows[sender, sender], rows[sender, (sender + 1) % size] = 1, size - 1
    sent, received = rows[rank].tolist(), rows[:, rank].tolist()
    sizes = (sent, received) if case.api is dist else (received, sent)
    case.call("alltoall_single", result := case.blank(size), case.own(), *sizes)
    blocks = [np.split(case.all[peer], rows[peer].cumsum())[rank] for peer in range(size)]
    assert_holds(result, np.concatenate(blocks))


def send_and_recv(case):
    """Every rank sends first, which would deadlock if a send waited for its receiver."""
    case.call("send", case.own(), (case.rank + 1) % case.size)
    case.call("recv", received := case.blank(case.size), (case.rank - 1) % case.size)
    assert_holds(received, case.all[case.rank - 1])


CALLS = [all_reduce, reduce_to_one, broadcast, all_gather, all_gather_tensor, reduce_scatter]
CALLS += [reduce_scatter_tensor, scatter, gather, alltoall, alltoall_single, alltoall_uneven]
CALLS += [send_and_recv]
each_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)


def run_case(call, dtype, count, mode):
    call(Case(dtype, count, mode))


@each_layout
@each_call
@pytest.mark.parametrize("mode", ["sync", "async", "stream", "stream_async", "calc_stream"])
@pytest.mark.parametrize("count", [SMALL, LARGE])
def test_each_call_in_each_mode(backend_ranks, hosts, call, mode, count):
    backend_ranks(hosts, run_case, call, "float32", count, mode)


@each_call
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(backend_ranks, call, dtype):
    backend_ranks("aaa", run_case, call, dtype, SMALL, "sync")


def reduce_with(op, dtype):
    case = Case(dtype, SMALL, "sync")
    dist.all_reduce(x := case.own(), getattr(ReduceOp, op))
    assert_holds(x, reduce(OPS[op], case.all))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if "complex" not in dtype])
def test_each_op(backend_ranks, op, dtype):
    backend_ranks("aaa", reduce_with, op, dtype)


def average(dtype):
    case = Case(dtype, SMALL, "sync")
    case.all *= case.size
    mean = case.total() / case.size
    dist.all_reduce(x := case.own(), ReduceOp.AVG)
    assert_holds(x, mean)
    dist.reduce(x := case.own(), 1, ReduceOp.AVG)
    assert_holds(x, mean if case.rank == 1 else case.all[case.rank])
    dist.reduce_scatter(x := case.blank(), case.own_rows(), ReduceOp.AVG)
    assert_holds(x, mean[case.rank])


@each_layout
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_averages(backend_ranks, hosts, dtype):
    backend_ranks(hosts, average, dtype)


def sum_noise(dtype, count):
    arrays = [np.random.default_rng(rank).standard_normal(count).astype(dtype) for rank in range(3)]
    dist.all_reduce(x := paddle.to_tensor(arrays[dist.get_rank()]))
    in_rank_order = reduce(np.add, (array.astype("float32") for array in arrays))
    assert x.numpy().tobytes() == in_rank_order.astype(dtype).tobytes()


@each_layout
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("count", [SMALL, 300_001])
def test_sums_have_the_same_bits_on_every_rank_and_layout(backend_ranks, hosts, dtype, count):
    backend_ranks(hosts, sum_noise, dtype, count)


def use_views():
    case = Case("float32", 4, "sync")
    base = case.own()
    dist.all_reduce(base[:, 1:3])
    expected = case.all[case.rank].copy()
    expected[:, 1:3] = case.total()[:, 1:3]
    assert_holds(base, expected)

    # The rank's own tensor is a part of the joined one, as in sharded optimizers.
    joined = case.own()
    dist.stream.reduce_scatter(joined[case.rank : case.rank + 1], joined)
    dist.stream.all_gather(joined, joined[case.rank : case.rank + 1])
    assert_holds(joined, case.total())

    dist.stream.alltoall_single(x := case.own(), x)
    assert_holds(x, case.all[:, case.rank])


@each_layout
def test_views_and_overlapping_tensors(backend_ranks, hosts):
    backend_ranks(hosts, use_views)


def use_odd_shapes():
    rank = dist.get_rank()
    dist.broadcast(x := paddle.full([1] if rank else [], rank + 5.0), 0)
    dist.all_reduce(paddle.zeros([0, 3]))
    dist.all_gather_object(objects := [], "x" * rank)
    dist.broadcast_object_list(shared := [{"from": rank}], 1)
    dist.scatter_object_list(own := [], ["a", "bb", "ccc"] if rank == 0 else None, 0)
    dist.send_object_list([rank, "to"], (rank + 1) % 3)
    dist.recv_object_list(received := [None, None], (rank - 1) % 3)
    assert received == [(rank - 1) % 3, "to"]
    return x.item(), objects, shared, own


@each_layout
def test_scalars_empty_tensors_and_objects(backend_ranks, hosts):
    results = backend_ranks(hosts, use_odd_shapes)
    assert results == [[5, ["", "x", "xx"], [{"from": 1}], [own]] for own in ("a", "bb", "ccc")]


def use_subgroups():
    x = paddle.to_tensor([dist.get_rank() + 1.0])
    for ranks in [0, 1], [1, 2], [0, 2]:
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            dist.all_reduce(x, group=group)
    return x.item()


@each_layout
def test_subgroups(backend_ranks, hosts):
    assert backend_ranks(hosts, use_subgroups) == [9, 6, 9]
