"""Graphs, run op by op, against eager Paddle; and ops on shards against the same ops whole."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from paddle.vision import models

from paddle_spmd import trace
from paddle_spmd._graph import all_values, map_values
from paddle_spmd._pir.kernels import run
from tests.models import Calls, Llama, MixtureOfExperts

SHARDED = 7
"""Every dimension of this size, and no other, is sharded."""


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def integers(*shape):
    return np.random.default_rng(shape).integers(0, 3, shape)


def traced(model, inputs):
    specs = [InputSpec(x.shape, x.dtype) for x in inputs]
    graph = trace(model, specs, training=True)
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    tensors = *model.named_parameters(), *model.named_buffers()
    arrays |= {name: x.astype("float32").numpy() for name, x in tensors}
    return graph, {value: arrays[name] for name, value in graph.sources.items()}


def execute(graph, held, **options):
    for op in graph.ops:
        results = run(
            op, {name: map_values(x, held.get) for name, x in op.operands.items()}, **options
        )
        held.update(zip(all_values(op.results), flattened(results), strict=True))
    return held


def flattened(results):
    listed = (x if isinstance(x, tuple) else [x] for x in results.values() if x is not None)
    return [array for arrays in listed for array in arrays]


def assert_close(actual, expected, message=""):
    tolerance = 1e-3 * np.abs(expected.astype("float64")).max(initial=1e-3)
    np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=message, strict=True)


def assert_like_eager(model, *inputs):
    graph, held = traced(model, inputs)
    execute(graph, held)
    outputs = paddle.utils.flatten(model(*map(paddle.to_tensor, inputs)))
    loss = sum(x.mean() for x in outputs if x.is_floating_point())
    loss.backward()
    for value, expected in zip([*graph.outputs, graph.loss], [*outputs, loss], strict=True):
        assert_close(held[value], expected.numpy())
    for name, parameter in model.named_parameters():
        if parameter.trainable:
            assert_close(held[graph.gradients[graph.sources[name]]], parameter.grad.numpy(), name)


def evaluating(model):
    model.eval()
    return model


@pytest.mark.parametrize(
    ("factory", "inputs"),
    [
        (lambda: Llama(kv_heads=2), [integers(2, 6)]),
        (lambda: MixtureOfExperts(layers=1), [integers(2, 6)]),
        (
            lambda: nn.Transformer(8, 2, 1, 1, 16, dropout=0, normalize_before=True),
            [normal(2, 5, 8), normal(2, 3, 8), integers(2, 1, 5, 5) > 0],
        ),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 3)), [normal(2, 4)]),
        (models.LeNet, [normal(2, 1, 28, 28)]),
        (lambda: models.resnet.BasicBlock(4, 4), [normal(3, 4, 6, 6)]),
        (
            lambda: evaluating(
                models.mobilenetv3.InvertedResidual(
                    8, 16, 8, 3, 1, True, nn.Hardswish, nn.BatchNorm2D
                )
            ),
            [normal(2, 8, 6, 6)],
        ),
        (lambda: models.shufflenetv2.InvertedResidual(8, 8, 1), [normal(2, 8, 6, 6)]),
    ],
    ids=[
        "llama",
        "experts",
        "transformer",
        "weight_norm",
        "lenet",
        "resnet",
        "mobilenet",
        "shufflenet",
    ],
)
def test_a_training_graph_gives_the_eager_loss_and_gradients(factory, inputs):
    paddle.seed(0)
    assert_like_eager(factory(), *inputs)


def dispatch(x, ids):
    tokens, chosen = x.reshape([-1, 4]), paddle.nonzero(ids.flatten() == 1).squeeze(-1)
    picked = tokens[chosen]
    return paddle.zeros_like(tokens).index_add(chosen, 0, picked.reshape([picked.shape[0], 4]) ** 2)


def assigning(x, ids):
    y = x * 2
    y[:, 0] = x[:, 1] ** 2
    return y


def assigning_rows(x, ids):
    y = x * 2
    y[paddle.to_tensor([4, 1])] = x[:2] ** 2
    return y.exp()


FUNCTIONS = {
    "attention": lambda x, ids: F.scaled_dot_product_attention(
        *[x.unsqueeze(2)] * 3, is_causal=True
    ),
    "cross_entropy": lambda x, ids: F.cross_entropy(x, ids, reduction="none"),
    "einsum": lambda x, ids: paddle.einsum("bsd,btd->bst", x, x.exp()),
    "lists": lambda x, ids: (x.split([1, 3], -1)[1], x.chunk(2, 2), paddle.stack(x.unbind(1), 2)),
    "repeats": lambda x, ids: (x.tile([1, 2, 1]), x.repeat_interleave(2, 1), x[:, :1].expand_as(x)),
    "sizes": lambda x, ids: (
        x[:, :1].expand(x.shape).reshape([SHARDED, 12]) * paddle.ones([SHARDED, 1])
    ),
    "sorting": lambda x, ids: (x.topk(2), x.sort(1), x.argmax(-1), x.cumsum(1), x.logsumexp(-1)),
    "indexing": lambda x, ids: (x.take_along_axis(ids.unsqueeze(-1), -1), x[..., 1::2]),
    "detach": lambda x, ids: x.detach() * x.masked_fill(x > 0, 2.0),
    "swiglu": lambda x, ids: F.swiglu(x),
    "assigning": assigning,
}


def around(function):
    return Calls(lambda layer, x, ids: function(layer.linear(x), ids))


@pytest.mark.parametrize(
    "function",
    [*FUNCTIONS.values(), dispatch, assigning_rows],
    ids=[*FUNCTIONS, "dispatch", "rows"],
)
def test_assorted_ops_give_the_eager_loss_and_gradients(function):
    assert_like_eager(around(function), normal(SHARDED, 3, 4), integers(SHARDED, 3))


def assert_shards_agree(graph, held, parts=(slice(0, 4), slice(4, 7))):
    """A result that lacks the sharded dimension is a partial sum."""

    def cut(value, part):
        return held[value][tuple(part if size == SHARDED else slice(None) for size in value.shape)]

    for op in graph.ops:
        values = [*all_values(op.operands), *all_values(op.results)]
        if op.name.startswith("mean") or not any(SHARDED in value.shape for value in values):
            continue
        pieces = [
            run(
                op,
                {name: map_values(x, lambda v, p=p: cut(v, p)) for name, x in op.operands.items()},
                {
                    name: map_values(x, lambda v, p=p: cut(v, p).shape)
                    for name, x in op.results.items()
                },
            )
            for p in parts
        ]
        for value, *arrays in zip(all_values(op.results), *map(flattened, pieces), strict=True):
            if SHARDED in value.shape:
                assert_close(
                    np.concatenate(arrays, value.shape.index(SHARDED)), held[value], op.name
                )
            else:
                assert_close(sum(arrays), held[value], op.name)


@pytest.mark.parametrize(
    ("factory", "inputs"),
    [
        (lambda: Llama(kv_heads=2, layers=1), [integers(SHARDED, 3)]),
        (lambda: nn.Conv2D(SHARDED, SHARDED, 3, groups=SHARDED), [normal(2, SHARDED, 5, 5)]),
        (
            lambda: around(lambda *x: [f(*x) for f in FUNCTIONS.values()]),
            [normal(SHARDED, 3, 4), integers(SHARDED, 3)],
        ),
    ],
    ids=["llama", "depthwise", "assorted"],
)
def test_ops_on_shards_give_shards_of_their_results(factory, inputs):
    graph, held = traced(factory(), inputs)
    assert_shards_agree(graph, execute(graph, held))


@pytest.mark.parametrize(
    "function", [lambda x, ids: x.tanh(), lambda x, ids: x.T @ x + x.sum(0)], ids=["tanh", "sums"]
)
def test_a_shard_may_be_empty(function):
    graph, held = traced(around(function), [normal(SHARDED, 4), integers(1)])
    assert_shards_agree(graph, execute(graph, held), (slice(0, 7), slice(7, 7)))


def test_nothing_is_random():
    def noisy(layer, x):
        return F.dropout(layer.linear(x), 0.9) * paddle.rand(x.shape)

    model, x = Calls(noisy), normal(SHARDED, 4)
    graph, held = traced(model, [x])
    assert_shards_agree(graph, execute(graph, held))
    assert_close(held[graph.outputs[0]], model.linear(paddle.to_tensor(x)).numpy() / 2)
    assert_close(held[graph.gradients[graph.sources["linear.bias"]]], np.full(4, 1 / 8, "float32"))


@pytest.mark.parametrize("floats", ["float32", "float64"])
def test_half_floats_are_computed_in_wider_ones(floats):
    model, ids = Llama(layers=1), integers(2, 3)
    graph, held = traced(model.to(dtype="bfloat16"), [ids])
    logits = execute(graph, held, floats=floats)[graph.outputs[0]]
    assert graph.outputs[0].dtype == "bfloat16"
    assert_close(logits, model.to(dtype="float32")(paddle.to_tensor(ids)).numpy().astype(floats))


def test_only_constants_may_be_left_out():
    graph = trace(Calls(lambda layer, x: x.reshape([2, 6])), [InputSpec([3, 4])])
    op = graph.ops[-1]
    assert run(op, {"x": normal(3, 4)})["out"].shape == (2, 6)
    with pytest.raises(ValueError, match="reshape needs its operand 'x'"):
        run(op, {})
