"""A sharded model's checkpoints hold the full weights, and load at any degree."""

import copy

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

from paddle_comm.nn import shard

from .models import MLP_PLAN, assert_close, assert_learn_alike, batch, block, mlp, slow, train

pytestmark = pytest.mark.slow


def model_with_table(seed=0, order="qkv", keys=2):
    """It has fused layers, and a table that two ranks cannot divide evenly."""
    model, plan = block(order, seed, keys=keys)
    model[1].table = nn.Embedding(7, 2)
    return model, plan | {"1.table": "vocab"}


def assert_is_the_saved_model(model, order="qkv", keys=2):
    serial, _ = model_with_table(0, order, keys)
    assert_close(model(batch()), serial(batch()))
    assert_close(model[1].table(paddle.arange(7)), serial[1].table.weight)


def save(folder, method, order, keys):
    model, plan = model_with_table(0, order, keys)
    if dist.get_world_size() > 1:
        shard(model, plan)
    dist.save_state_dict(getattr(model, method)(), str(folder))


def load(folder, method, order, keys, is_lazy=False):
    if is_lazy:
        with paddle.LazyGuard():
            model, plan = model_with_table(1, order, keys)
    else:
        model, plan = model_with_table(1, order, keys)
    if dist.get_world_size() > 1:
        shard(model, plan)
    dist.load_state_dict(getattr(model, method)(), str(folder))
    assert_is_the_saved_model(model, order, keys)


@pytest.mark.parametrize("method", ["state_dict", "sharded_state_dict"])
@pytest.mark.parametrize(
    ("saved", "loaded", "order", "keys"),
    [
        (2, 2, "qkv", 2),
        (2, 1, "qkv", 1),
        (1, 2, "separate", 1),
        slow(4, 2, "separate", 2),
        slow(2, 4, "interleaved", 2),
        slow(4, 1, "kv", 2),
    ],
)
def test_a_checkpoint_loads_at_another_degree(
    shared_ranks, tmp_path, method, saved, loaded, order, keys
):
    shared_ranks(saved, save, tmp_path, method, order, keys)
    shared_ranks(loaded, load, tmp_path, method, order, keys)


def test_a_checkpoint_loads_on_the_backend(shared_ranks, backend_ranks, tmp_path):
    shared_ranks(1, save, tmp_path, "state_dict", "qkv", 2)
    backend_ranks("aa", load, tmp_path, "state_dict", "qkv", 2)


@pytest.mark.parametrize("method", ["state_dict", "sharded_state_dict"])
def test_a_lazy_model_loads_a_distributed_checkpoint(shared_ranks, tmp_path, method):
    shared_ranks(2, save, tmp_path, method, "qkv", 1)
    shared_ranks(2, load, tmp_path, method, "qkv", 1, True)


def save_one_fused_weight(folder):
    saved, loaded = (shard(*block(seed=seed))[3].gate_up.weight for seed in (0, 1))
    dist.save_state_dict({"model": {"weight": saved}}, str(folder))
    dist.load_state_dict({"model": {"weight": loaded}}, str(folder))
    assert_close(loaded, saved)


def test_a_nested_state_of_one_fused_weight_loads(shared_ranks, tmp_path):
    shared_ranks(2, save_one_fused_weight, tmp_path)


def save_copies(folder):
    model, loaded = shard(*block()), shard(*block(seed=1))
    copies = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"qkv_proj\.weight differs between the ranks"):
        dist.save_state_dict(copies, str(folder))
    state = model.sharded_state_dict()
    for key, entry in state.items():
        entry.local_tensor = copies[key]
    dist.save_state_dict(state, str(folder))
    dist.load_state_dict(loaded.state_dict(), str(folder))
    assert_close(loaded(batch()), model(batch()))


def test_copies_of_shards_are_saved_only_with_their_description(shared_ranks, tmp_path):
    shared_ranks(2, save_copies, tmp_path)


def put_the_rank_in_the_keys(folder):
    """The saved tensors are plain ones, as every shard was to version 0.1.0."""
    model, loaded, rank = shard(mlp(), MLP_PLAN), shard(mlp(1), MLP_PLAN), dist.get_rank()
    state = {f"{key}@{rank}": value.clone() for key, value in model.state_dict().items()}
    dist.save_state_dict(state, str(folder))
    dist.load_state_dict(dict(zip(state, loaded.parameters(), strict=True)), str(folder))
    assert_close(loaded(batch()), model(batch()))


def test_a_program_may_keep_the_shards_apart_by_their_keys(shared_ranks, tmp_path):
    shared_ranks(2, put_the_rank_in_the_keys, tmp_path)


def adam(model):
    return paddle.optimizer.AdamW(0.01, epsilon=1e-3, parameters=model.parameters())


def training_state(model, optimizer):
    weights = model.sharded_state_dict()
    return weights | optimizer.sharded_state_dict(weights)


def train_and_save(folder):
    model = shard(*block(keys=1))
    optimizer = adam(model)
    train(model, 2, optimizer)
    dist.save_state_dict(training_state(model, optimizer), str(folder))


def resume(folder):
    serial, _ = block(keys=1)
    serial_optimizer = adam(serial)
    train(serial, 2, serial_optimizer)
    model = shard(*block(keys=1, seed=1))
    optimizer = adam(model)
    train(model, 1, optimizer)  # which creates the optimizer's state
    dist.load_state_dict(training_state(model, optimizer), str(folder))
    assert_close(train(model, 2, optimizer), train(serial, 2, serial_optimizer))


@pytest.mark.parametrize("size", [1, 2, slow(4)])
def test_training_resumes_with_the_optimizers_state(shared_ranks, tmp_path, size):
    shared_ranks(2, train_and_save, tmp_path)
    shared_ranks(size, resume, tmp_path)


def load_another_model(folder):
    model = shard(mlp(), MLP_PLAN)
    dist.save_state_dict({"0.weight": paddle.ones([8, 6])}, str(folder))
    with pytest.raises(ValueError, match=r"0.weight has the shape \[8, 6\] in the checkpoint"):
        dist.load_state_dict(model.state_dict(), str(folder))
    assert_close(model(batch()), mlp()(batch()))


def test_a_checkpoint_that_holds_one_shard_is_refused(shared_ranks, tmp_path):
    shared_ranks(2, load_another_model, tmp_path)


def set_a_full_state(form, is_lazy):
    serial, _ = model_with_table()
    state = serial.state_dict()
    if form == "arrays":
        state = {key: value.numpy() for key, value in state.items()}
    if is_lazy:
        with paddle.LazyGuard():
            model, plan = model_with_table(1)
    else:
        model, plan = model_with_table(1)
    shard(model, plan)
    assert model.set_dict(state) == ([], [])
    assert list(state["3.gate_up.weight"].shape) == [8, 24]
    assert_is_the_saved_model(model)
    assert_learn_alike(serial, model)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("form", ["tensors", "arrays"])
def test_an_unsharded_state_dict_loads(shared_ranks, form, is_lazy):
    shared_ranks(2, set_a_full_state, form, is_lazy)


def load_a_file_for_each_rank(folder):
    paddle.save(shard(*model_with_table()).state_dict(), str(folder / f"{dist.get_rank()}"))
    dist.barrier()
    model = shard(*model_with_table(1))
    model.set_state_dict(paddle.load(str(folder / f"{dist.get_rank()}")))
    assert_is_the_saved_model(model)

    first = paddle.load(str(folder / "0"))
    del first["1.table.weight"]
    model.set_state_dict(first)
    with pytest.raises(
        RuntimeError, match=r"every rank has loaded the same shard of '1\.qkv_proj'"
    ):
        model(batch())
    with pytest.raises(ValueError, match=r"Give the full weight, \[12, 8\], or this rank's"):
        model.set_state_dict({"3.down.weight": paddle.ones([3, 8])})


def test_each_rank_loads_its_own_file_and_no_other(shared_ranks, tmp_path):
    shared_ranks(2, load_a_file_for_each_rank, tmp_path)


def gather_the_weights():
    serial, plan = model_with_table(keys=1)
    full = dict(shard(copy.deepcopy(serial), plan).full())
    assert full.keys() == serial.state_dict().keys()
    for name, weight in serial.state_dict().items():
        assert_close(full[name], weight, name)


def test_full_returns_the_unsharded_weights(backend_ranks):
    backend_ranks("aa", gather_the_weights)


def initialize_lazily(folder):
    with paddle.LazyGuard():
        model = mlp()
    shard(model, MLP_PLAN)
    assert list(model[0].weight.shape) == [8, 6]
    with pytest.raises(RuntimeError, match="'0' has no values yet"):
        model(batch())
    with pytest.raises(ValueError, match=r"0\.weight has no values yet"):
        dist.save_state_dict(model.state_dict(), str(folder))
    paddle.seed(0)
    for parameter in model.parameters():
        parameter.initialize()
    assert_learn_alike(mlp(), model)


def test_a_lazy_model_initializes_to_the_serial_values(shared_ranks, tmp_path):
    shared_ranks(2, initialize_lazily, tmp_path)
