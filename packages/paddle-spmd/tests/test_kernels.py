"""Running a graph op by op matches eager Paddle, both on full tensors and on shards."""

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
from tests.marks import cases
from tests.models import Calls, Llama, MixtureOfExperts

SHARDED = 7
"""Every dimension of this size, and no other, is sharded."""


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def integers(*shape):
    return np.random.default_rng(shape).integers(0, 3, shape)


def trace_with_sources(model, inputs):
    """Returns a training graph, and the array of each of its inputs, parameters and buffers."""
    specs = [InputSpec(array.shape, array.dtype) for array in inputs]
    graph = trace(model, specs, training=True)
    by_name = dict(zip(graph.inputs, inputs, strict=True))
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        by_name[name] = tensor.astype("float32").numpy()
    return graph, {value: by_name[name] for name, value in graph.sources.items()}


def map_ports(ports, function):
    """Applies a function to each value of an op's operands or results."""
    return {name: map_values(item, function) for name, item in ports.items()}


def execute(graph, arrays, **options):
    """Runs every op, adds the results to `arrays`, and returns that dict."""
    for op in graph.ops:
        results = run(op, map_ports(op.operands, arrays.get), **options)
        arrays.update(zip(all_values(op.results), flatten(results), strict=True))
    return arrays


def flatten(results):
    arrays = []
    for item in results.values():
        if isinstance(item, tuple):
            arrays.extend(item)
        elif item is not None:
            arrays.append(item)
    return arrays


def assert_close(actual, expected, message=""):
    tolerance = 1e-3 * np.abs(expected.astype("float64")).max(initial=1e-3)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance, err_msg=message, strict=True
    )


def assert_like_eager(model, *inputs):
    """Compares the outputs, loss and gradients, and returns the graph and its arrays."""
    graph, arrays = trace_with_sources(model, inputs)
    execute(graph, arrays)
    outputs = paddle.utils.flatten(model(*map(paddle.to_tensor, inputs)))
    loss = sum(x.mean() for x in outputs if x.is_floating_point())
    loss.backward()
    for value, expected in zip([*graph.outputs, graph.loss], [*outputs, loss], strict=True):
        assert_close(arrays[value], expected.numpy())
    for name, parameter in model.named_parameters():
        if parameter.trainable:
            assert_close(arrays[graph.gradients[graph.sources[name]]], parameter.grad.numpy(), name)
    return graph, arrays


def in_eval_mode(model):
    model.eval()
    return model


@pytest.mark.slow
@cases(
    ("factory", "inputs"),
    {
        "experts": (lambda: MixtureOfExperts(layers=1), [integers(2, 6)]),
        "transformer": (
            lambda: nn.Transformer(
                d_model=8,
                nhead=2,
                num_encoder_layers=1,
                num_decoder_layers=1,
                dim_feedforward=16,
                dropout=0,
                normalize_before=True,
            ),
            [normal(2, 5, 8), normal(2, 3, 8), integers(2, 1, 5, 5) > 0],
        ),
        "weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(4, 3)), [normal(2, 4)]),
        "lenet": (models.LeNet, [normal(2, 1, 28, 28)]),
        "resnet": (lambda: models.resnet.BasicBlock(4, 4), [normal(3, 4, 6, 6)]),
        "mobilenet": (
            lambda: in_eval_mode(
                models.mobilenetv3.InvertedResidual(
                    in_channels=8,
                    expanded_channels=16,
                    out_channels=8,
                    filter_size=3,
                    stride=1,
                    use_se=True,
                    activation_layer=nn.Hardswish,
                    norm_layer=nn.BatchNorm2D,
                )
            ),
            [normal(2, 8, 6, 6)],
        ),
        "shufflenet": (lambda: models.shufflenetv2.InvertedResidual(8, 8, 1), [normal(2, 8, 6, 6)]),
    },
)
def test_a_training_graph_computes_the_eager_loss_and_gradients(factory, inputs):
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


def after_linear(function):
    return Calls(lambda layer, x, ids: function(layer.linear(x), ids))


@pytest.mark.slow
@cases("function", FUNCTIONS)
def test_assorted_ops_match_eager_paddle_in_full_and_on_shards(function):
    paddle.seed(0)
    model = after_linear(function)
    graph, arrays = assert_like_eager(model, normal(SHARDED, 3, 4), integers(SHARDED, 3))
    assert_shards_agree(graph, arrays)


@cases("function", {"dispatch": dispatch, "assigning_rows": assigning_rows})
def test_ops_that_index_rows_match_eager_paddle(function):
    paddle.seed(0)
    assert_like_eager(after_linear(function), normal(SHARDED, 3, 4), integers(SHARDED, 3))


def run_on_shard(op, arrays, span):
    """Runs an op on one slice of the sharded dimensions, and returns its results as a list."""

    def shard_of(value):
        index = tuple(span if size == SHARDED else slice(None) for size in value.shape)
        return arrays[value][index]

    shapes = map_ports(op.results, lambda value: shard_of(value).shape)
    return flatten(run(op, map_ports(op.operands, shard_of), shapes))


def assert_shards_agree(graph, arrays, boundary=4):
    """Runs each op on two shards, and checks that the results reassemble into the full ones."""
    for op in graph.ops:
        values = [*all_values(op.operands), *all_values(op.results)]
        if op.name.startswith("mean") or not any(SHARDED in value.shape for value in values):
            continue
        firsts = run_on_shard(op, arrays, slice(0, boundary))
        seconds = run_on_shard(op, arrays, slice(boundary, SHARDED))
        for value, first, second in zip(all_values(op.results), firsts, seconds, strict=True):
            if SHARDED in value.shape:
                full = np.concatenate([first, second], value.shape.index(SHARDED))
            else:  # A result that lacks the sharded dimension is a partial sum.
                full = first + second
            assert_close(full, arrays[value], op.name)


@pytest.mark.slow
@cases(
    ("factory", "inputs"),
    {
        "llama": (lambda: Llama(kv_heads=2, layers=1), [integers(SHARDED, 3)]),
        "depthwise": (
            lambda: nn.Conv2D(SHARDED, SHARDED, 3, groups=SHARDED),
            [normal(2, SHARDED, 5, 5)],
        ),
    },
)
def test_a_model_matches_eager_paddle_in_full_and_on_shards(factory, inputs):
    paddle.seed(0)
    graph, arrays = assert_like_eager(factory(), *inputs)
    assert_shards_agree(graph, arrays)


@pytest.mark.parametrize(
    "function", [lambda x, ids: x.tanh(), lambda x, ids: x.T @ x + x.sum(0)], ids=["tanh", "sums"]
)
def test_a_shard_may_be_empty(function):
    graph, arrays = trace_with_sources(after_linear(function), [normal(SHARDED, 4), integers(1)])
    assert_shards_agree(graph, execute(graph, arrays), boundary=SHARDED)


def test_nothing_is_random():
    def noisy(layer, x):
        return F.dropout(layer.linear(x), 0.9) * paddle.rand(x.shape)

    model, x = Calls(noisy), normal(SHARDED, 4)
    graph, arrays = trace_with_sources(model, [x])
    assert_shards_agree(graph, execute(graph, arrays))
    assert_close(arrays[graph.outputs[0]], model.linear(paddle.to_tensor(x)).numpy() / 2)
    assert_close(
        arrays[graph.gradients[graph.sources["linear.bias"]]], np.full(4, 1 / 8, "float32")
    )


@pytest.mark.slow
@pytest.mark.parametrize("floats", ["float32", "float64"])
def test_16_bit_floats_are_computed_in_wider_ones(floats):
    model, ids = Llama(layers=1), integers(2, 3)
    graph, arrays = trace_with_sources(model.to(dtype="bfloat16"), [ids])
    logits = execute(graph, arrays, floats=floats)[graph.outputs[0]]
    assert graph.outputs[0].dtype == "bfloat16"
    assert_close(logits, model.to(dtype="float32")(paddle.to_tensor(ids)).numpy().astype(floats))


def test_only_constants_may_be_left_out():
    graph = trace(Calls(lambda layer, x: x.reshape([2, 6])), [InputSpec([3, 4])])
    op = graph.ops[-1]
    assert run(op, {"x": normal(3, 4)})["out"].shape == (2, 6)
    with pytest.raises(ValueError, match="reshape needs its operand 'x'"):
        run(op, {})
