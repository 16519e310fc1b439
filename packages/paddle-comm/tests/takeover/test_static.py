"""The collective ops of static graphs run on the right group, in order, and raise our errors."""

import os

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import _C_ops, static
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel as mp
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.nn.functional import relu

from paddle_comm import CommError

from .serial import assert_close
from .test_collectives import DTYPES, assert_holds, tensor_of, values
from .test_fleet import Block, Head, Words, init_fleet, shard_of

pytestmark = pytest.mark.slow


def run_graph(build, x, is_pir=True):
    """Return the outputs of `build(input)`, from each of two runs of one executor."""
    guard = paddle.pir_utils.IrGuard() if is_pir else paddle.pir_utils.OldIrGuard()
    paddle.enable_static()
    try:
        with guard, static.program_guard(program := static.Program(), static.Program()):
            outputs = build(static.data("x", x.shape, x.dtype))
            executor = static.Executor()
            runs = [executor.run(program, {"x": x.copy()}, outputs) for _ in range(2)]
    finally:
        paddle.disable_static()
    first, second = ([output.tolist() for output in run] for run in runs)
    assert first == second
    return first


def rows_and_columns():
    rank = dist.get_rank()
    row = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    return row, [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]


def sum_on_three_rings(is_pir):
    def build(x):
        groups = [*rows_and_columns(), None]
        # No op needs another's result, and they have different amounts of work before them.
        inputs = [x, x, x]
        for _ in range(20):
            inputs[dist.get_rank() % 3] = paddle.scale(inputs[dist.get_rank() % 3])
        return [mp_ops._mp_allreduce(x, group=g) for x, g in zip(inputs, groups, strict=True)]

    return run_graph(build, np.array([10.0 ** dist.get_rank()], "float32"), is_pir)


@pytest.mark.parametrize("is_pir", [True, False])
def test_each_op_of_a_graph_uses_its_own_ring(new_backend_ranks, is_pir):
    rows, columns = [11, 11, 1100, 1100], [101, 1010, 101, 1010]
    expected = [[[row], [column], [1111]] for row, column in zip(rows, columns, strict=True)]
    assert new_backend_ranks("aabb", sum_on_three_rings, is_pir) == expected


def call_the_old_static_api():
    rank = dist.get_rank()

    def build(x):
        total, copy, part, message = (paddle.assign(x) for _ in range(4))
        later = paddle.scale(x, bias=10)
        dist.all_gather(gathered := [], x)
        dist.alltoall(exchanged := [], [x, later])
        dist.reduce(total, 0)
        dist.broadcast(copy, 1)
        dist.scatter(part, [x, later] if rank == 0 else None, 0)
        dist.barrier()
        dist.send(x, 1) if rank == 0 else dist.recv(message, 0)
        dist.wait(message)
        return [paddle.concat(gathered), paddle.concat(exchanged), total, copy, part, message]

    return run_graph(build, np.array([rank + 1.0], "float32"), is_pir=False)


def test_the_static_api_of_the_older_graphs(new_backend_ranks):
    assert new_backend_ranks("aa", call_the_old_static_api) == [
        [[1, 2], [1, 2], [3], [2], [1], [1]],
        [[1, 2], [11, 12], [2], [2], [11], [1]],
    ]


def start_in_static_mode(start):
    dist.destroy_process_group()
    paddle.enable_static()
    dist.init_parallel_env() if start == "init_parallel_env" else fleet.init(is_collective=True)
    assert not paddle.in_dynamic_mode()

    def build(x):
        dist.all_reduce(total := x * 1)
        return [total]

    return run_graph(build, np.array([dist.get_rank() + 1.0], "float32"))


@pytest.mark.parametrize("start", ["init_parallel_env", "fleet"])
def test_a_program_may_start_in_static_mode(new_backend_ranks, start):
    assert new_backend_ranks("aa", start_in_static_mode, start) == [[[3]]] * 2


def minimize(settings):
    """Return the losses of a perceptron's graph. With no `settings`, each rank trains alone."""
    data = np.random.default_rng(0).standard_normal([3, 4, 4]).astype("float32")
    weights = np.random.default_rng(1).standard_normal([2, 4, 4]).astype("float32")
    rank, is_split = dist.get_rank(), "tensor_parallel" in (settings or {})
    if is_split:
        weights = [np.split(weights[0], 2, 1)[rank], np.split(weights[1], 2)[rank]]
    elif settings is not None:
        data = np.split(data, 2, 1)[rank]
    first, second = (paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(w)) for w in weights)
    paddle.enable_static()
    with (
        paddle.pir_utils.OldIrGuard(),
        static.program_guard(main := static.Program(), startup := static.Program()),
    ):
        optimizer = paddle.optimizer.Momentum(0.1)
        if settings is not None:
            strategy = fleet.DistributedStrategy()
            for name, value in settings.items():
                setattr(strategy, name, value)
            fleet.init(is_collective=True, strategy=strategy)
            optimizer = fleet.distributed_optimizer(optimizer)
        x = static.data("x", data[0].shape)
        if is_split:
            x = relu(dist.split(x, (4, 4), "linear", 1, 2, False, first, False))
            x = dist.split(x, (4, 4), "linear", 0, 2, True, second, False)
        else:
            x = relu(paddle.nn.Linear(4, 4, first, False)(x))
            x = paddle.nn.Linear(4, 4, second, False)(x)
        optimizer.minimize(loss := paddle.mean(x * x))
        executor = static.Executor()
        executor.run(startup)
        return [float(executor.run(main, {"x": x.copy()}, [loss])[0]) for x in data]


def minimize_both_ways(settings, folder):
    os.chdir(folder)  # Paddle's sharding writes its graphs there.
    return minimize(None), minimize(settings)


STRATEGIES = {
    "dp": {},
    "dp-unfused": {"fuse_all_reduce_ops": False},
    "mp": {"tensor_parallel": True, "tensor_parallel_configs": {"tensor_parallel_degree": 2}},
    "sharding": {"sharding": True, "sharding_configs": {"sharding_degree": 2}},
}


# On any device, Paddle's `fleet.minimize` takes only the older graphs.
@pytest.mark.parametrize("name", STRATEGIES)
def test_fleet_minimizes_a_graph(new_backend_ranks, name, tmp_path):
    results = new_backend_ranks("aa", minimize_both_ways, STRATEGIES[name], tmp_path)
    expected, losses = zip(*results, strict=True)
    assert_close(np.mean(losses, 0), expected[0])


def run_each_op(dtype):
    rank, group = dist.get_rank(), dist.new_group()
    both = np.stack([values(each, 8, dtype).reshape(2, 4) for each in range(2)])
    x, total = tensor_of(both[rank], dtype), both[0] + both[1]
    assert_holds(_C_ops.all_gather(x, group.id, 2), both)
    assert_holds(_C_ops.all_reduce(x, group.id, dist.ReduceOp.SUM), total)
    assert_holds(_C_ops.all_to_all(x, group.id), both[:, rank])
    assert_holds(_C_ops.broadcast(x, group.id, 1), both[1])
    assert_holds(_C_ops.c_allreduce_sum(x, group.id, True, False), total)
    assert_holds(_C_ops.c_concat(x, rank, 2, group.id, True, True), np.hstack(both))
    assert_holds(_C_ops.c_identity(x, group.id, True, True), both[rank])
    assert_holds(_C_ops.c_scatter(x, group.id, 1, 2, True), both[1, rank])
    assert_holds(_C_ops.c_split(x, rank, 2, group.id, True), np.hsplit(both[rank], 2)[rank])
    assert_holds(_C_ops.mp_allreduce_sum(x, group.id), total)
    assert_holds(_C_ops.partial_allgather(x, 2, rank, group.id), [both[0, 0], both[1, 1]])
    assert_holds(_C_ops.reduce(x, group.id, 0, dist.ReduceOp.SUM), both[1] if rank else total)
    assert_holds(_C_ops.reduce_scatter(x, group.id, 2), total[rank])
    dist.destroy_process_group(group)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_op_in_each_dtype(backend_ranks, dtype):
    backend_ranks("aa", run_each_op, dtype)


def trace_parallel_layers(is_full_graph):
    init_fleet({"dp": 2, "mp": 2})
    ids = paddle.to_tensor([[1, 7, 11]])
    serial, net = (
        paddle.nn.Sequential(Words(split), Block(split, 0), Block(split, 1), Head(split))
        for split in (None, "tensor")
    )
    traced = paddle.jit.to_static(net, full_graph=is_full_graph)
    expected = paddle.nn.functional.cross_entropy(serial(ids), ids)
    loss = mp.ParallelCrossEntropy()(traced(ids), ids).mean()
    assert_close(loss, expected)
    for each in expected, loss:
        each.backward()
    for own, whole in zip(net.parameters(), serial.parameters(), strict=True):
        assert_close(own.grad, shard_of(whole.grad.numpy(), own))


@pytest.mark.parametrize("is_full_graph", [True, False])
def test_fleets_layers_under_to_static(backend_ranks, is_full_graph):
    backend_ranks("aabb", trace_parallel_layers, is_full_graph)


def fail_in_a_graph(is_traced, is_known):
    ring, x = dist.new_group().id, np.ones([2 + dist.get_rank()], "float32")
    _C_ops.all_reduce(paddle.ones([1]), ring, dist.ReduceOp.SUM)  # whose ring must not linger

    def build(x):
        return [_C_ops.all_reduce(x, ring if is_known else 999, dist.ReduceOp.SUM)]

    traced = paddle.jit.to_static(build, full_graph=True)
    with pytest.raises(CommError) as caught:
        traced(paddle.to_tensor(x)) if is_traced else run_graph(build, x)
    return str(caught.value)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    ("is_known", "cause"), [(True, "rank 1 called all_reduce on float32[3]"), (False, "ring_id")]
)
def test_an_executor_raises_the_cause(new_backend_ranks, is_traced, is_known, cause):
    for error in new_backend_ranks("aa", fail_in_a_graph, is_traced, is_known):
        assert cause in error
