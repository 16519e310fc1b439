"""`reshard`, `parallelize`, `dist.to_static` and distributed checkpoints give the serial result."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import Partial, Replicate, Shard
from paddle.distributed.auto_parallel.pipelining import schedules
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage
from paddle.distributed.flex_checkpoint.dcp.save_state_dict import clear_async_save_task_queue
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight
from paddle.distributed.fsdp.fully_shard import fully_shard
from paddle.io import BatchSampler, DataLoader, TensorDataset

from .serial import ROWS, WIDTH, assert_close, batches, momentum, perceptron, train
from .test_collectives import DTYPES, assert_holds, tensor_of, values

pytestmark = pytest.mark.slow

PLACEMENTS = {"R": Replicate(), "0": Shard(0), "1": Shard(1), "2": Shard(2), "P": Partial()}


def mesh_of(shape, names=None):
    return dist.ProcessMesh(np.arange(np.prod(shape)).reshape(shape), names)


def local_part(whole, shape, layout):
    for kind, size, at in zip(layout, shape, np.unravel_index(dist.get_rank(), shape), strict=True):
        if kind.isdigit():  # Paddle's shards are of the ceiling's size, and the last is shorter.
            length = -(-whole.shape[int(kind)] // size)
            whole = np.split(whole, np.arange(1, size) * length, int(kind))[at]
    return whole


def reshard_each_way(shape, whole_shape, dtype, limit=None):
    mesh, kinds = mesh_of(shape), "RP" + "012"[: len(whole_shape)]
    whole = values(0, int(np.prod(whole_shape)), dtype).reshape(whole_shape)
    layouts = itertools.product(kinds, repeat=len(shape))
    layouts = [each for each in layouts if all(each.count(axis) < 2 for axis in "012")]
    pairs = [(a, b) for a in layouts for b in layouts if a != b and "P" not in b]
    for index in np.random.default_rng(0).permutation(len(pairs))[:limit]:
        source, target = ([PLACEMENTS[kind] for kind in each] for each in pairs[index])
        x = dist.reshard(dist.shard_tensor(tensor_of(whole, dtype), mesh, source), mesh, target)
        assert_holds(x._local_value(), local_part(whole, shape, pairs[index][1]))


@pytest.mark.parametrize(
    ("hosts", "shape", "whole_shape", "limit"),
    [
        ("aa", [2], [4, 6], None),
        ("aa", [2], [1, 3], None),
        ("aa", [2], [5, 7], None),
        ("aabb", [4], [5, 11], None),
        ("aabb", [2, 2], [5, 7], None),
        ("aabb", [4], [4, 8], None),
        ("aabb", [2, 2], [4, 6], None),
        ("aabb", [2, 1, 2], [2, 4, 6], 40),
        pytest.param("aaaabbbb", [2, 2, 2], [2, 4, 6], 40, marks=pytest.mark.slow),
    ],
)
def test_reshard_between_placements(backend_ranks, hosts, shape, whole_shape, limit):
    backend_ranks(hosts, reshard_each_way, shape, whole_shape, "float32", limit)


@pytest.mark.parametrize("dtype", DTYPES)
def test_reshard_in_each_dtype(backend_ranks, dtype):
    backend_ranks("aa", reshard_each_way, [2], [4, 6], dtype)
    backend_ranks("aabb", reshard_each_way, [4], [5], dtype)
    backend_ranks("aabb", reshard_each_way, [2, 2], [4, 6], dtype, 10)


def move_between_meshes(dtype):
    whole = tensor_of(np.arange(8.0), dtype)
    x = dist.shard_tensor(whole, dist.ProcessMesh([0, 1]), [Shard(0)])
    moved = dist.reshard(x, dist.ProcessMesh([3, 2]), [Shard(0)])
    joined = dist.reshard(moved, dist.ProcessMesh([3, 2]), [Replicate()])
    if dist.get_rank() >= 2:
        assert_holds(moved._local_value(), np.arange(8).reshape(2, 4)[3 - dist.get_rank()])
        assert_holds(joined._local_value(), np.arange(8))
        assert joined.dtype == whole.dtype


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_reshard_to_another_mesh(backend_ranks, dtype):
    backend_ranks("aabb", move_between_meshes, dtype)


def sum_partial_values(dtype, kind):
    terms = [values(rank, 8, dtype).reshape(4, 2) for rank in range(2)]
    own = tensor_of(terms[dist.get_rank()], dtype)
    x = dist.auto_parallel.api.dtensor_from_local(own, mesh_of([2]), [Partial()])
    total = dist.reshard(x, mesh_of([2]), [PLACEMENTS[kind]])
    assert_holds(total._local_value(), local_part(terms[0] + terms[1], [2], kind))
    assert_holds(own, terms[dist.get_rank()])


@pytest.mark.parametrize("kind", "R01")
@pytest.mark.parametrize("dtype", ["int32", "float16", "bfloat16", "float32", "complex128"])
def test_partial_values_are_summed(backend_ranks, dtype, kind):
    backend_ranks("aa", sum_partial_values, dtype, kind)


def combine_parts(name, kinds):
    mesh, partial = mesh_of([2, 2]), Partial(getattr(dist.ReduceType, f"kRed{name}"))
    parts = np.stack([values(rank, 8).reshape(4, 2) - 2 for rank in range(2)])
    whole = {"Avg": np.mean, "Max": np.max, "Min": np.min}[name](parts, 0)
    own = tensor_of(parts[dist.get_rank() // 2])
    x = dist.auto_parallel.api.dtensor_from_local(own, mesh, [partial, Replicate()])
    split = dist.shard_tensor(tensor_of(whole), mesh, [partial, Shard(0)])
    for source in x, split, dist.reshard(split, mesh, [Shard(1), partial]):
        result = dist.reshard(source, mesh, [PLACEMENTS[kind] for kind in kinds])
        assert_holds(result._local_value(), local_part(whole, [2, 2], kinds))


@pytest.mark.parametrize("kinds", ["RR", "0R", "10"])
@pytest.mark.parametrize("name", ["Avg", "Max", "Min"])
def test_partial_values_of_other_kinds(backend_ranks, name, kinds):
    backend_ranks("aabb", combine_parts, name, kinds)


def adam(model):
    clip = nn.ClipGradByGlobalNorm(0.2)
    # With a large epsilon, a gradient of the wrong scale changes the step.
    return paddle.optimizer.AdamW(0.1, epsilon=0.1, parameters=model.parameters(), grad_clip=clip)


def serial_run():
    serial = perceptron()
    return serial, train(serial, adam(serial))


def loader(meshes, shard_dims):
    data = TensorDataset([paddle.concat(list(column)) for column in zip(*batches(), strict=True)])
    source = DataLoader(data, batch_sampler=BatchSampler(data, batch_size=ROWS))
    return dist.shard_dataloader(source, meshes, shard_dims=shard_dims)


def whole_value(tensor):
    return dist.unshard_dtensor(tensor).numpy()


def train_on_a_mesh(stage, is_static, settings):
    serial, expected = serial_run()
    mesh = mesh_of([2, 2], ["dp", "mp"])
    dist.auto_parallel.set_mesh(mesh)
    net = perceptron()
    plan = {"0": dist.ColWiseParallel(), "2": dist.RowWiseParallel()}
    config = {"dp_config": {"sharding_level": stage}, "mp_config": {"parallelize_plan": plan}}
    model, optimizer = dist.parallelize(net, adam(net), config=config)
    data, losses = loader(mesh, "dp"), []
    if is_static:
        model = dist.to_static(model, data, nn.MSELoss(), optimizer, dist.Strategy(settings))
        model.train()
        # Each replica returns the loss of its own rows.
        return [float(model(x, y)) for x, y in data()], expected
    for x, y in data():
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(whole_value(loss).item())
    for own, whole in zip(model.parameters(), serial.parameters(), strict=True):
        assert_close(whole_value(own), whole)
    return losses, expected


@pytest.mark.parametrize(
    ("stage", "is_static", "settings"),
    [
        *((stage, False, None) for stage in range(4)),
        (0, True, None),
        (1, True, None),
        (2, True, None),
        (1, True, {"sharding": {"enable": True, "degree": 2, "enable_tensor_fusion": True}}),
    ],
)
def test_parallelize_with_a_sharded_optimizer_and_loader(
    new_backend_ranks, stage, is_static, settings
):
    results = new_backend_ranks("aabb", train_on_a_mesh, stage, is_static, settings)
    losses, expected = zip(*results, strict=True)
    assert_close(np.mean(losses, 0), expected[0])


class Stages(nn.Layer):
    def __init__(self, meshes):
        super().__init__()
        self.net, self.meshes = perceptron(), meshes
        for index, layer in enumerate(self.net):
            dist.shard_layer(layer, meshes[index // 2])

    def forward(self, x):
        hidden = dist.reshard(self.net[1](self.net[0](x)), self.meshes[1], [Replicate()])
        return self.net[3](self.net[2](hidden))


def train_in_stages(schedule):
    _, expected = serial_run()
    meshes = [dist.ProcessMesh([rank], ["x"]) for rank in range(2)]
    net, data, strategy = Stages(meshes), loader(meshes, None), dist.Strategy()
    if schedule:
        strategy.pipeline.enable, strategy.pipeline.schedule_mode = True, schedule
        strategy.pipeline.accumulate_steps = strategy.pipeline.pp_degree = 2
    model = dist.to_static(net, data, nn.MSELoss(), dist.shard_optimizer(adam(net)), strategy)
    model.train()
    losses = [model(x, y) for x, y in data()]
    if dist.get_rank() == 1:
        assert_close([float(np.mean(loss)) for loss in losses], expected)


@pytest.mark.parametrize(("hosts", "schedule"), [("aa", None), ("ab", "1F1B"), ("aa", "FThenB")])
def test_a_static_pipeline(new_backend_ranks, hosts, schedule):
    new_backend_ranks(hosts, train_in_stages, schedule)


def interleave_stages():
    """Paddle deals out the four `Linear` layers to the two ranks in turn."""

    def build():
        paddle.seed(0)
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    serial, meshes = build(), [dist.ProcessMesh([rank], ["x"]) for rank in range(2)]
    expected = train(serial, adam(serial))
    dist.auto_parallel.set_mesh(mesh_of([2, 1], ["pp", "x"]))
    net, data = build(), loader(meshes, None)
    for index, layer in enumerate(net):
        dist.shard_layer(layer, meshes[index // 2])
    net[2].register_forward_pre_hook(lambda _, xs: dist.reshard(xs[0], meshes[1], [Replicate()]))
    settings = {"enable": True, "schedule_mode": "VPP", "accumulate_steps": 4, "pp_degree": 2}
    strategy = dist.Strategy({"pipeline": settings | {"vpp_degree": 2, "vpp_seg_method": "Linear"}})
    model = dist.to_static(net, data, nn.MSELoss(), dist.shard_optimizer(adam(net)), strategy)
    model.train()
    losses = [model(x, y) for x, y in data()]
    if dist.get_rank() == 1:
        assert_close([float(np.mean(loss)) for loss in losses], expected)


def test_an_interleaved_static_pipeline(new_backend_ranks):
    new_backend_ranks("aa", interleave_stages, timeout=20)


def merge_gradients(make_optimizer):
    serial, net, mesh = perceptron(), perceptron(), mesh_of([2], ["dp"])
    expected = train(serial, make_optimizer(serial))
    dist.shard_layer(net, mesh)
    data = loader(mesh, "dp")
    strategy = dist.Strategy({"gradient_merge": {"enable": True, "k_steps": 2}})
    model = dist.to_static(net, data, nn.MSELoss(), make_optimizer(net), strategy)
    model.train()
    return [float(np.mean(model(x, y))) for x, y in data()], expected


def heavy_ball(model):
    return momentum(model.parameters())


@pytest.mark.parametrize("optimizer", [adam, heavy_ball])
def test_merged_gradients_are_averaged_once_and_before_clipping(new_backend_ranks, optimizer):
    losses, expected = zip(*new_backend_ranks("aa", merge_gradients, optimizer), strict=True)
    assert_close(np.mean(losses, 0), expected[0])


def schedule_eagerly(name):
    serial, _ = serial_run()
    meshes, rank = [dist.ProcessMesh([rank], ["x"]) for rank in range(2)], dist.get_rank()
    dist.auto_parallel.set_mesh(mesh_of([2, 1], ["pp", "x"]))
    net = Stages(meshes).net
    stage = PipelineStage(net[2 * rank : 2 * rank + 2], rank, 2, group=dist.new_group())
    # Paddle sums the micro-batches' gradients.
    schedule = getattr(schedules, name)(stage, 4, lambda x, y: nn.functional.mse_loss(x, y) / 4)
    optimizer = adam(net)
    for x, y in loader(meshes, None)():
        schedule.step(x, target=y)
        optimizer.step()
        optimizer.clear_grad()
    pairs = list(zip(net.parameters(), serial.parameters(), strict=True))
    for own, whole in pairs[2:] if rank else pairs[:2]:
        assert_close(own._local_value(), whole)


@pytest.mark.parametrize("name", ["ScheduleFThenB", "Schedule1F1B"])
def test_an_eager_pipeline_schedule(new_backend_ranks, name):
    new_backend_ranks("aa", schedule_eagerly, name)


def shard_fully(is_fused):
    serial, _ = serial_run()
    net, mesh = perceptron(), mesh_of([2], ["dp"])
    dist.auto_parallel.set_mesh(mesh)
    dist.shard_layer(net, mesh)
    model = fully_shard(net, mesh=mesh, enable_tensor_fusion_and_overlap=is_fused)
    train(model, adam(net), lambda x: dist.shard_tensor(x, mesh, [Shard(0)]))
    x = batches()[0][0]
    assert_close(whole_value(model(dist.shard_tensor(x, mesh, [Shard(0)]))), serial(x))


@pytest.mark.parametrize("is_fused", [False, True])
def test_fully_shard(new_backend_ranks, is_fused):
    new_backend_ranks("aa", shard_fully, is_fused)


def train_stages_eagerly():
    serial, _ = serial_run()
    mesh = mesh_of([2, 2], ["pp", "mp"])
    dist.auto_parallel.set_mesh(mesh)
    net = perceptron()
    plan = {"0": dist.ColWiseParallel(), "2": dist.RowWiseParallel()}
    config = {"pp_config": {"split_spec": {"1": dist.SplitPoint.END}}}
    model, optimizer = dist.parallelize(
        net, adam(net), config=config | {"mp_config": {"parallelize_plan": plan}}
    )
    for x, y in loader([mesh[0], mesh[1]], None)():
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.clear_grad()
    own_stage = slice(0, 2) if dist.get_rank() < 2 else slice(2, None)
    pairs = list(zip(model.parameters(), serial.parameters(), strict=True))
    for own, whole in pairs[own_stage]:
        assert_close(whole_value(own), whole)


def test_parallelize_into_stages(new_backend_ranks):
    new_backend_ranks("aabb", train_stages_eagerly)


def checkpoint_state(kind, dtype, axis, seed):
    """Return a state dict whose matrix is sharded on `axis`, and this rank's tensors."""
    size, rank = dist.get_world_size(), dist.get_rank()
    matrix, vector = values(seed, 32, dtype).reshape(4, 8), values(seed, 6, dtype)
    if kind == "mesh":
        state = {
            "matrix": dist.shard_tensor(tensor_of(matrix, dtype), mesh_of([size]), [Shard(axis)]),
            "vector": dist.shard_tensor(tensor_of(vector, dtype), mesh_of([size]), [Replicate()]),
        }
        return state, [tensor._local_value() for tensor in state.values()]
    own = [tensor_of(np.split(matrix, size, axis)[rank], dtype), tensor_of(vector, dtype)]
    offset = tuple(rank * own[0].shape[axis] * (each == axis) for each in range(2))
    state = {
        "matrix": ShardedWeight("matrix", own[0], tuple(own[0].shape), (4, 8), offset),
        "vector": ShardedWeight("vector", own[1], (6,), (6,), (0,)),
    }
    return state, own


def save(kind, dtype, folder):
    state = checkpoint_state(kind, dtype, 0, seed=0)[0]
    dist.save_state_dict(state, folder, async_save=dtype == "float64")
    clear_async_save_task_queue()


def load(kind, dtype, folder, options):
    state, tensors = checkpoint_state(kind, dtype, 1, seed=1)
    dist.load_state_dict(state, folder, **options)
    matrix = np.split(values(0, 32, dtype).reshape(4, 8), dist.get_world_size(), 1)
    assert_holds(tensors[0], matrix[dist.get_rank()])
    assert_holds(tensors[1], values(0, 6, dtype))


@pytest.mark.parametrize(("saved_on", "loaded_on"), [("aabb", "aa"), ("aa", "aabb")])
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("mesh", "float32", {}),
        ("mesh", "float64", {"offload": True}),
        ("fleet", "float32", {}),
        ("fleet", "bfloat16", {"offload": True}),
        ("fleet", "float32", {"comm_method": "send_recv"}),
        ("fleet", "float32", {"comm_method": "grouped_send_recv"}),
    ],
)
def test_a_checkpoint_loads_at_another_degree(
    backend_ranks, saved_on, loaded_on, kind, dtype, options, tmp_path
):
    backend_ranks(saved_on, save, kind, dtype, str(tmp_path))
    backend_ranks(loaded_on, load, kind, dtype, str(tmp_path), options)
