"""Small models in the shapes that real ones have, and comparisons with the serial model."""

import copy

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

from paddle_comm.nn import shard

HIDDEN, HEAD = 8, 2
MLP_PLAN = {"0": "column", "2": "row"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_close(actual, expected, note=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), 2e-4, 2e-5, err_msg=note)


def compile_as(model, mode):
    return model if mode == "eager" else paddle.jit.to_static(model, full_graph=mode == "ast")


def mlp(seed=0, middle=nn.Tanh):
    paddle.seed(seed)
    return nn.Sequential(nn.Linear(HIDDEN, 12), middle(), nn.Linear(12, HIDDEN))


def batch(seed=0):
    values = np.random.default_rng(seed).standard_normal([2, 5, HIDDEN])
    return paddle.to_tensor(values, "float32")


def with_sharded_copy(serial, plan, *arguments, **options):
    return serial, shard(copy.deepcopy(serial), plan, *arguments, **options)


def train(model, steps=3, optimizer=None, after_backward=None):
    """Return the output for a new batch after some steps, which depends on every gradient."""
    optimizer = optimizer or paddle.optimizer.SGD(0.2, model.parameters())
    for step in range(steps):
        paddle.sin(model(batch(step)) + 1).mean().backward()
        if after_backward:
            after_backward(model)
        optimizer.step()
        optimizer.clear_grad()
    with paddle.no_grad():
        return model(batch(99))


def assert_learn_alike(serial, parallel, steps=5):
    """The checks end after three calls, so the default goes on past them."""
    assert_close(train(parallel, steps), train(serial, steps))
    for (name, ours), theirs in zip(parallel.named_parameters(), serial.parameters(), strict=True):
        if ours.shape == theirs.shape:
            assert_close(ours, theirs, name)


def of_all_ranks(tensor):
    parts = []
    dist.all_gather(parts, tensor.detach().contiguous())
    return parts


class Gated(nn.Layer):
    """A SwiGLU block whose gate and up projections are two halves, or alternate."""

    def __init__(self, order="halves"):
        super().__init__()
        self.order = order
        self.gate_up, self.down = nn.Linear(HIDDEN, 24), nn.Linear(12, HIDDEN)

    def forward(self, x):
        y = self.gate_up(x)
        gate, up = y.chunk(2, -1) if self.order == "halves" else (y[..., ::2], y[..., 1::2])
        return self.down(nn.functional.silu(gate) * up)


def by_head(x, count):
    return x.reshape([0, 0, count, HEAD]).transpose([0, 2, 1, 3])


class Attention(nn.Layer):
    """Grouped-query attention that reads its head counts from attributes."""

    def __init__(self, order, queries=4, keys=2, norm=False):
        super().__init__()
        self.order, self.head_dim = order, HEAD
        self.num_heads, self.num_key_value_heads = queries, keys
        self.num_key_value_groups = queries // keys
        widths = {
            "separate": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
            "kv": {"q_proj": queries, "kv_proj": 2 * keys},
        }.get(order, {"qkv_proj": queries + 2 * keys})
        for name, heads in widths.items():
            self.add_sublayer(name, nn.Linear(HIDDEN, heads * HEAD))
        self.o_proj = nn.Linear(queries * HEAD, HIDDEN)
        self.q_norm = nn.PReLU() if norm else nn.Identity()

    def project(self, x):
        keys, group = self.num_key_value_heads, self.num_key_value_groups
        if self.order == "separate":
            return self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if self.order == "kv":
            return self.q_proj(x), *self.kv_proj(x).chunk(2, -1)
        if self.order == "qkv":
            return self.qkv_proj(x).split([self.num_heads * HEAD, keys * HEAD, keys * HEAD], -1)
        return self.qkv_proj(x).reshape([0, 0, keys, -1]).split([group * HEAD, HEAD, HEAD], -1)

    def forward(self, x):
        q, k, v = self.project(x)
        q = by_head(q, self.num_heads)
        k, v = by_head(k, self.num_key_value_heads), by_head(v, self.num_key_value_heads)
        k, v = (y.repeat_interleave(self.num_key_value_groups, 1) for y in (k, v))
        weights = nn.functional.softmax(paddle.matmul(self.q_norm(q), k, transpose_y=True))
        return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))


ATTENTION_PLANS = {
    "separate": {"*[qkv]_proj": "column", "*o_proj": "row"},
    "kv": {"*q_proj": "column", "*kv_proj": "column_kv", "*o_proj": "row"},
    "qkv": {"*qkv_proj": "column_qkv", "*o_proj": "row"},
    "interleaved": {"*qkv_proj": "column_interleaved", "*o_proj": "row"},
}


def block(order="qkv", seed=0, **heads):
    """Return a model with an attention and a gated MLP, and its plan."""
    paddle.seed(seed)
    layers = nn.Linear(HIDDEN, HIDDEN), Attention(order, **heads), nn.LayerNorm(HIDDEN), Gated()
    plan = ATTENTION_PLANS[order] | {"3.gate_up": "column_gate_up", "3.down": "row"}
    return nn.Sequential(*layers), plan


class Between(nn.Layer):
    """Runs `function(self, features, x)` between a column and a row."""

    def __init__(self, function, **layers):
        super().__init__()
        self.first, self.up = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, 12)
        self.down, self.function = nn.Linear(12, HIDDEN), function
        for name, layer in layers.items():
            self.add_sublayer(name, layer)

    def forward(self, x):
        x = self.first(x)
        return self.down(self.function(self, self.up(x), x))


BETWEEN_PLAN = {"up": "column", "down": "row"}
