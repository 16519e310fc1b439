"""`shard(..., verify=)` accepts right plans, and names the first layer that a wrong one spoils."""

import copy
import warnings

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

from paddle_comm.nn import shard

from .models import (
    ATTENTION_PLANS,
    BETWEEN_PLAN,
    HIDDEN,
    MLP_PLAN,
    Attention,
    Between,
    Gated,
    assert_close,
    assert_learn_alike,
    batch,
    block,
    compile_as,
    mlp,
    with_sharded_copy,
)


def verify_a_block(order, keys):
    serial, plan = block(order, keys=keys, norm=True)
    assert_learn_alike(*with_sharded_copy(serial, plan, verify=batch()))


@pytest.mark.parametrize("keys", [1, 2])
@pytest.mark.parametrize("order", ATTENTION_PLANS)
def test_a_right_plan_passes(shared_ranks, order, keys):
    shared_ranks(2, verify_a_block, order, keys)


def verify_a_plain_column():
    paddle.seed(0)
    plan = {"gate_up": "column", "down": "row"}
    with warnings.catch_warnings(action="error"):
        serial, parallel = with_sharded_copy(Gated("alternating"), plan, verify=batch())
    assert_learn_alike(serial, parallel)
    return parallel.gate_up.gather_output


def test_a_verified_column_needs_no_gather_even_if_it_is_fused(shared_ranks):
    assert shared_ranks(2, verify_a_plain_column) == [False, False]


class Centre(nn.Layer):
    def forward(self, x):
        return x - x.mean(-1, keepdim=True)


def stacked(*orders):
    return nn.Sequential(*map(Gated, orders))


WRONG = {
    "plain column": (
        lambda: stacked("halves"),
        {"*.gate_up": "column", "*.down": "row"},
        r"(?s)at '0.down': its output has a relative error .* '0.gate_up' .* column_gate_up",
    ),
    "second block": (
        lambda: stacked("halves", "alternating", "alternating"),
        {"*.gate_up": "column_gate_up", "*.down": "row"},
        "at '1.down'",
    ),
    "order of heads": (lambda: Attention("interleaved"), ATTENTION_PLANS["qkv"], "at 'o_proj'"),
    "op across features": (lambda: mlp(0, Centre), MLP_PLAN, "at '1': its output"),
    "fixed size": (
        lambda: Between(lambda _, y, x: y.reshape([2, 5, 12])),
        BETWEEN_PLAN,
        "at the model itself: its forward pass raised ValueError",
    ),
    "sharded result": (
        lambda: nn.Sequential(nn.Linear(HIDDEN, 4)),
        {"0": "column"},
        r"has the shape \[2, 5, 2\], not \[2, 5, 4\]",
    ),
    "only the gradient": (
        lambda: Between(lambda _, y, x: y * x.mean(-1, keepdim=True)),
        BETWEEN_PLAN,
        r"gradients? of first\.",
    ),
}


def verify_a_wrong_plan(case):
    build, plan, message = WRONG[case]
    paddle.seed(0)
    model = build()
    serial = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        shard(model, plan, verify=batch())
    assert [type(layer) for layer in model.sublayers()] == list(map(type, serial.sublayers()))
    assert_learn_alike(serial, model, steps=1)


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_plan_is_named_and_changes_nothing(shared_ranks, case):
    shared_ranks(2, verify_a_wrong_plan, case)


def verify_with_state(form):
    paddle.seed(0)
    model = nn.TransformerEncoderLayer(HIDDEN, 4, 12, dropout=0.5)
    model.norm1 = nn.BatchNorm1D(5)
    plan = {"*.[qkv]_proj": "column", "*.out_proj": "row", "linear1": "column", "linear2": "row"}
    x, mask = batch(), paddle.zeros([5, 5])
    x.stop_gradient = False
    inputs = {"one": x, "tuple": (x, mask), "dict": {"src": x, "src_mask": mask}}[form]
    paddle.seed(1)
    expected = paddle.rand([3])
    paddle.seed(1)
    with paddle.no_grad():
        shard(model, plan, verify=inputs)
    assert paddle.rand([3]).tolist() == expected.tolist()
    assert all(layer.training for layer in model.sublayers())
    assert all(tensor.grad is None for tensor in [x, *model.parameters()])
    assert model.norm1._mean.tolist() == [0] * 5


@pytest.mark.parametrize("form", ["one", "tuple", "dict"])
def test_verifying_leaves_no_trace(shared_ranks, form):
    shared_ranks(2, verify_with_state, form)


def verify_with_a_cache():
    paddle.seed(0)
    model, x = nn.MultiHeadAttention(HIDDEN, 4, need_weights=True), batch()
    shard(model, {"?_proj": "column", "out_proj": "row"}, verify=x)
    return model(x)[1].shape[1]


def test_a_later_output_may_hold_only_the_ranks_heads(shared_ranks):
    assert shared_ranks(2, verify_with_a_cache) == [2, 2]


def verify_before_tracing():
    serial = mlp()
    parallel = shard(compile_as(mlp(), "ast"), MLP_PLAN, verify=batch())
    assert_close(parallel(batch()), serial(batch()))


@pytest.mark.slow
def test_a_model_under_to_static_can_be_verified(shared_ranks):
    shared_ranks(2, verify_before_tracing)


def verify_with_bad_arguments():
    with pytest.raises(ValueError, match="verify differs between ranks 0 and 1"):
        shard(mlp(), MLP_PLAN, verify=batch(dist.get_rank()))
    with paddle.LazyGuard():
        lazy = mlp()
    with pytest.raises(ValueError, match=r"needs the model's values, and 0\.weight has none"):
        shard(lazy, MLP_PLAN, verify=batch())


def test_verify_needs_values_and_one_input(shared_ranks):
    shared_ranks(2, verify_with_bad_arguments)
