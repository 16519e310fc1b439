"""Small sharded models, each with what Paddle does when real ranks run it in dynamic mode.

A case has a name, the expected outcome, a function, and the function's tensors by keyword:

    training("row_parallel", RIGHT, product, x="4 6/mp", w="6/mp 8")

A tensor is written as its sizes, with `/mp` after a size that is sharded over `mp`. So "4/mp 6" has
the shape (4, 6) and the spec ("mp", None). The tensor's name decides its role: see `PARAMETERS` and
`INDICES`. A case runs on two ranks, or on four if it uses `dp` too.

The name is the test id, so `pytest tests/test_check.py -k row_parallel_bias` runs one case.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle.static import InputSpec

from tests import comparison

PARAMETERS = {"u", "v", "w", "b"}
"""The names of parameters. Every other tensor is an input."""
INDICES = {"i"}
"""The names of int64 inputs, which hold values from 0 to 3. Every other tensor is float32."""


@dataclass(frozen=True)
class Expected:
    kinds: tuple[str, ...]
    """The acceptable kinds of `comparison.Outcome`."""
    message: str = ""
    """Text that the outcome's message must contain."""


def crash(message):
    return Expected(("crash",), message)


RIGHT = Expected(("right",))
WRONG = Expected(("wrong",))
SLOW = Expected(("right", "slow"))
"""The result is right, and `check` reports that Paddle has to undo the sharding."""
UNDEFINED = Expected(("wrong", "crash"))
"""Paddle reads or writes outside a buffer, so the case needs processes of its own."""
NO_ALL_TO_ALL = crash("Unimplemented cpu kernel for all_to_all")
NO_REDUCE_SCATTER = crash("Unimplemented cpu kernel for CReduceScatterOp")
NO_16_BIT = crash("is not implemented for data type")
CPU_ONLY = (NO_ALL_TO_ALL, NO_REDUCE_SCATTER, NO_16_BIT)
"""The crashes whose only cause is a missing CPU kernel."""
UNEVEN = crash("only support local shape dim is divisible")
MATMUL_GRAD = crash("The matmul grad infer spmd")
CHANNELS = crash("channel's dims mapping must be equal")


@dataclass(frozen=True)
class Case:
    expected: Expected
    training: bool
    function: Callable
    shapes: dict[str, tuple[int, ...]]
    shardings: dict[str, tuple[tuple[str, ...], ...]]
    """The mesh axes that shard each dimension, for every input and parameter."""

    @property
    def mesh(self):
        used = {axis for spec in self.shardings.values() for axes in spec for axis in axes}
        return {"dp": 2, "mp": 2} if "dp" in used else {"mp": 2}

    @property
    def input_names(self):
        return [name for name in self.shapes if name not in PARAMETERS]

    def input_specs(self):
        return [
            InputSpec(self.shapes[name], self.array(name).dtype, name) for name in self.input_names
        ]

    def inputs(self):
        return [self.array(name) for name in self.input_names]

    def array(self, name):
        rng = np.random.default_rng(seed=ord(name))
        if name in INDICES:
            return rng.integers(4, size=self.shapes[name])
        return rng.normal(size=self.shapes[name]).astype("float32")

    def layer(self):
        return _CaseLayer(self)

    def shard(self, layer, inputs):
        """Shards the layer in place, and returns the sharded inputs."""
        ranks = np.arange(dist.get_world_size()).reshape(list(self.mesh.values()))
        mesh = dist.ProcessMesh(ranks, list(self.mesh))

        def shard_tensor(name, tensor):
            placements = dict.fromkeys(self.mesh, dist.Replicate())
            for dim, axes in enumerate(self.shardings[name]):
                for axis in axes:
                    placements[axis] = dist.Shard(dim)
            return dist.shard_tensor(tensor, mesh, list(placements.values()))

        for name, parameter in list(layer.named_parameters()):
            setattr(layer, name, shard_tensor(name, parameter))
        return list(map(shard_tensor, self.input_names, inputs))


class _CaseLayer(paddle.nn.Layer):
    def __init__(self, case):
        super().__init__()
        self.function, self.input_names = case.function, case.input_names
        for name, shape in case.shapes.items():
            if name in PARAMETERS:
                values = paddle.nn.initializer.Assign(case.array(name))
                setattr(self, name, self.create_parameter(shape, default_initializer=values))

    def forward(self, first=None, second=None, third=None):  # `to_static` does not accept *inputs.
        given = first, second, third
        inputs = {name: given[index] for index, name in enumerate(self.input_names)}
        parameters = {name: getattr(self, name) for name in self._parameters}
        return self.function(**inputs, **parameters)


CASES = {}


def observe(name):
    """Runs a case on this rank, for `comparison.compare`."""
    case = CASES[name]
    return comparison.observe(case.layer, case.inputs(), case.shard, training=case.training)


def forward(name, expected, function, **tensors):
    """Adds a case that compares the outputs."""
    _add_case(name, expected, function, tensors, training=False)


def training(name, expected, function, **tensors):
    """Adds a case that compares the outputs, the loss and the gradients."""
    _add_case(name, expected, function, tensors, training=True)


def _add_case(name, expected, function, tensors, *, training):
    assert name not in CASES, name
    shapes, shardings = {}, {}
    for tensor, text in tensors.items():
        shapes[tensor], shardings[tensor] = _parse_tensor(text)
    CASES[name] = Case(expected, training, function, shapes, shardings)


def _parse_tensor(text):
    """Parses "4/dp*mp 6" into the shape (4, 6) and the spec (("dp", "mp"), ())."""
    shape, spec = [], []
    for dimension in text.split():
        size, _, axes = dimension.partition("/")
        shape.append(int(size))
        spec.append(tuple(axes.split("*")) if axes else ())
    return tuple(shape), tuple(spec)


# The loss gives every element of an output the same gradient, which would hide many faults, so
# most training cases end in `sin`.


def product(x, w):
    return (x @ w).sin()


def mlp(x, u, v):
    return (F.gelu(x @ u) @ v).sin()


def attention(x, u, v, w):
    q, k, values = (
        (x @ weight).reshape([2, 4, 2, 4]).transpose([0, 2, 1, 3]) for weight in (u, v, w)
    )
    weights = F.softmax(paddle.matmul(q, k, transpose_y=True) * 0.1)
    return (weights @ values).transpose([0, 2, 1, 3]).reshape([2, 4, 8]).sin()


def conv(**options):
    return lambda x, w: F.conv2d(x, w, **options).sin()


def batch_norm(x, w, b):
    return F.batch_norm(x, paddle.zeros([4]), paddle.ones([4]), w, b, training=True).sin()


def split_then_multiply(w, u, v):
    first, second = w.split(2, 1)
    return ((first @ u) * (second @ v)).sin()


def embed(i, w):
    return F.embedding(i, w).sin()


def hard_loss(w, i):
    return F.cross_entropy(w, i)


def soft_loss(x, y):
    return F.cross_entropy(x, F.softmax(y), soft_label=True)


def set_rows(x, i):
    x = x.sin()
    x[i] = 2.0
    return x


def fill_where_positive(x):
    x = x.sin()
    x[x > 0] = 2.0
    return x


def set_columns(u, v):
    u = u.sin()
    u[:, :2] = v
    return u.sin()


def concat_then_multiply(u, v, w):
    return product(paddle.concat([u, v], 1), w)


# Common layers
training("data_parallel", RIGHT, product, x="4/mp 6", w="6 8")
training("column_parallel", RIGHT, product, x="4 6", w="6 8/mp")
training("row_parallel", RIGHT, product, x="4 6/mp", w="6/mp 8")
training("megatron_mlp", RIGHT, mlp, x="2 4 6", u="6 8/mp", v="8/mp 6")
training("sequence_parallel_mlp", RIGHT, mlp, x="2 4/mp 6", u="6 8", v="8 6")
training(
    "row_parallel_bias", RIGHT, lambda x, w, b: F.linear(x, w, b).sin(), x="4 6", w="6/mp 8", b="8"
)
training(
    "column_parallel_bias",
    RIGHT,
    lambda x, w, b: F.linear(x, w, b).sin(),
    x="4 6",
    w="6 8/mp",
    b="8/mp",
)
training("attention_by_heads", RIGHT, attention, x="2 4 8", u="8 8/mp", v="8 8/mp", w="8 8/mp")
training("attention_by_batch", RIGHT, attention, x="2/mp 4 8", u="8 8", v="8 8", w="8 8")
training(
    "rms_norm",
    RIGHT,
    lambda w, b: (w * (w.square().mean(-1, keepdim=True) + 1).rsqrt() * b).sin(),
    w="4/mp 6",
    b="6",
)
training("tied_weight", RIGHT, lambda x, w: (x @ w @ w).sin(), x="4/mp 6", w="6 6")
training("pooling", RIGHT, lambda w: F.max_pool2d(w, 2).sin(), w="2 2 4/mp 4")
training("interpolate", RIGHT, lambda w: F.interpolate(w, scale_factor=2).sin(), w="2 2 4/mp 4")
training("softmax_of_the_sharded_axis", RIGHT, lambda w: F.softmax(w).sin(), w="4 6/mp")
training("slice_of_the_sharded_axis", RIGHT, lambda w: w[1:3].sin(), w="4/mp 6")
training("strided_slice", RIGHT, lambda w: w[::2].sin(), w="4/mp 6")
training("roll", RIGHT, lambda w: w.roll(1, 0).sin(), w="4/mp 6")
training("tile", RIGHT, lambda w: w.tile([2, 1]).sin(), w="4/mp 6")
training("triu", RIGHT, lambda w: w.triu().sin(), w="4/mp 6")
training("cummax", RIGHT, lambda w: w.cummax(0)[0].sin(), w="4/mp 6")
training("gather", RIGHT, lambda w, i: w.gather(i).sin(), w="4/mp 6", i="4/mp")
training("index_select", RIGHT, lambda w, i: w.index_select(i).sin(), w="4 6", i="4/mp")
training("where", RIGHT, lambda x, w: paddle.where(x > 0, x, w).sin(), x="4/mp 6", w="4 6")
forward("argmax", RIGHT, lambda x: x.argmax(0), x="4/mp 6")
forward("one_hot", RIGHT, lambda i: F.one_hot(i, 4), i="4/mp 2")

# Reductions
training("sum", RIGHT, lambda w: w.sum(0).sin(), w="3/mp 6")
training("max", RIGHT, lambda w: w.max(0).sin(), w="4/mp 6")
training("prod", RIGHT, lambda w: w.prod(0).sin(), w="4/mp 6")
forward("any", RIGHT, lambda x: (x > 0).any(0).logical_not(), x="2/mp 8")
training("mean", RIGHT, lambda w: w.mean(0).sin(), w="4/mp 6")
forward("mean_of_uneven_shards", WRONG, lambda x: x.mean(0), x="3/mp 6")
forward("mean_beside_uneven_shards", RIGHT, lambda x: x.mean(1), x="3/mp 6")
forward(
    "l2_norm_of_the_sharded_axis", WRONG, lambda x: paddle.linalg.norm(x, 2, axis=0), x="4/mp 6"
)
forward("l2_norm_of_another_axis", RIGHT, lambda x: paddle.linalg.norm(x, 2, axis=1), x="4/mp 6")
forward(
    "l1_norm_of_the_sharded_axis", RIGHT, lambda x: paddle.linalg.norm(x, 1, axis=0), x="4/mp 6"
)
forward("normalize_the_sharded_axis", WRONG, lambda x: F.normalize(x), x="4 6/mp")
forward("logsumexp_of_the_sharded_axis", WRONG, lambda x: x.logsumexp(0), x="4/mp 6")
forward("logsumexp_of_another_axis", RIGHT, lambda x: x.logsumexp(1), x="4/mp 6")

# Uneven and empty shards
forward("uneven_transpose", WRONG, lambda x: x.transpose([1, 0]), x="3/mp 2")
training("even_transpose", RIGHT, lambda w: w.transpose([1, 0]).sin(), w="3 2/mp")
forward("uneven_softmax", WRONG, lambda x: F.softmax(x), x="3/mp 2")
forward("uneven_log_softmax", WRONG, lambda x: F.log_softmax(x), x="3/mp 2")
forward("softmax_of_the_uneven_axis", RIGHT, lambda x: F.softmax(x, 0), x="3/mp 2")
forward("uneven_reshape", UNEVEN, lambda x: x.reshape([3, 2, 2]), x="3/mp 4")
forward("reshape_that_merges_the_uneven_axis", RIGHT, lambda x: x.reshape([12]), x="3/mp 4")
forward("uneven_expand", UNEVEN, lambda x: x.expand([2, 3, 4]), x="3/mp 4")
training("even_expand", RIGHT, lambda w: w.expand([2, 4, 3]).sin(), w="4/mp 3")
training("uneven_elementwise", RIGHT, lambda x, w: (x * w).sin(), x="3/mp 4", w="4")
forward("uneven_rows", RIGHT, product, x="3/mp 4", w="4 4")
training("uneven_rows_gradient", MATMUL_GRAD, product, x="3/mp 4", w="4 4")
training("uneven_columns_gradient", MATMUL_GRAD, product, x="4 4", w="4 5/mp")
training("uneven_contraction_gradient", RIGHT, product, x="4 5/mp", w="5/mp 4")
training("uneven_batch_gradient", RIGHT, product, x="3/mp 2 4", w="4 4")
forward("gather_an_empty_shard", UNDEFINED, lambda x: x.flip(1), x="1/mp 4")
forward("gather_a_short_shard", RIGHT, lambda x: x.flip(1), x="3/mp 4")

# Partial values
forward("partial_plus_a_scalar", RIGHT, lambda x: x.sum(0) + 10, x="4/mp 6")
forward("partial_plus_a_tensor", RIGHT, lambda x, y: x.sum(0) + y, x="4/mp 6", y="6")
forward("clip_a_partial", RIGHT, lambda x: x.sum(0).clip(-1, 1), x="4/mp 6")
forward("full_like_a_partial", RIGHT, lambda x: paddle.full_like(x.sum(0), 3), x="4/mp 6")
forward("cast_a_partial_to_an_integer", WRONG, lambda x: (x * 4).sum(0).cast("int32"), x="4/mp 8")
forward(
    "cast_a_partial_to_bool",
    WRONG,
    lambda x: (x > 0).cast("float32").sum(0).cast("bool").cast("float32"),
    x="4/mp 8",
)
forward("cast_a_partial_to_float64", RIGHT, lambda x: x.sum(0).cast("float64"), x="4/mp 8")
forward("cast_a_partial_maximum", RIGHT, lambda x: (x * 4).max(0).cast("int32"), x="4/mp 8")
forward("multiply_a_partial_maximum", WRONG, lambda x, y: x.max(0) * y, x="4/mp 8", y="8")
forward("multiply_a_partial_sum", RIGHT, lambda x, y: x.sum(0) * y, x="4/mp 8", y="8")
forward("unbind_a_partial", WRONG, lambda x: x.sum(0).unbind(0), x="4/mp 2 3")
forward("split_a_partial", RIGHT, lambda x: x.sum(0).split(2), x="4/mp 2 3")
forward("expand_a_partial", WRONG, lambda x: x.sum(0).expand([2, 6]), x="4/mp 6")
forward("tile_a_partial", RIGHT, lambda x: x.sum(0).tile([2, 1]), x="4/mp 6")
forward(
    "concat_partials",
    WRONG,
    lambda x, y: paddle.concat([x.sum(0), y.sum(0)]),
    x="4/mp 2 4",
    y="4/mp 2 4",
)
forward(
    "concat_a_partial_vector", WRONG, lambda x, y: paddle.concat([x.sum(0), y]), x="4/mp 6", y="6"
)
forward(
    "concat_a_partial_matrix",
    NO_REDUCE_SCATTER,
    lambda x, y: paddle.concat([x.sum(0), y]),
    x="4/mp 2 4",
    y="2 4",
)
forward(
    "concat_a_reduced_partial",
    RIGHT,
    lambda x, y: paddle.concat([x.sum(0).sin(), y]),
    x="4/mp 6",
    y="6",
)
forward(
    "stack_a_partial_scalar_and_a_replicated_one",
    WRONG,
    lambda x, y: paddle.stack([x.sum(), y.sum()]),
    x="4/mp",
    y="4",
)
forward(
    "stack_partial_scalars",
    RIGHT,
    lambda x, y: paddle.stack([x.sum(), y.sum()]),
    x="4/mp",
    y="4/mp",
)
training(
    "layer_norm_of_a_partial_gradient",
    WRONG,
    lambda x, w: F.layer_norm(x @ w, [8]).sin(),
    x="4 6/mp",
    w="6/mp 8",
)
forward(
    "layer_norm_of_a_partial", RIGHT, lambda x, w: F.layer_norm(x @ w, [8]), x="4 6/mp", w="6/mp 8"
)
training(
    "layer_norm_after_a_bias_gradient",
    RIGHT,
    lambda x, w, b: F.layer_norm(x @ w + b, [8]).sin(),
    x="4 6/mp",
    w="6/mp 8",
    b="8",
)
training(
    "reshape_a_partial_minimum_gradient",
    WRONG,
    lambda w: w.min(0).reshape([2, 3]).sin(),
    w="4/mp 6",
)
training(
    "reshape_a_partial_sum_gradient", RIGHT, lambda w: w.sum(0).reshape([2, 3]).sin(), w="4/mp 6"
)

# Partial gradients. A column-parallel product returns one for its left operand.
training(
    "divisor_partial_gradient",
    WRONG,
    lambda x, u, w: product(x / u.exp(), w),
    x="4 6",
    u="4 1",
    w="6 4/mp",
)
training(
    "dividend_partial_gradient",
    RIGHT,
    lambda x, u, w: product(u / x.exp(), w),
    x="4 1",
    u="4 6",
    w="6 4/mp",
)
training(
    "factor_partial_gradient",
    RIGHT,
    lambda x, u, w: product(x * u.exp(), w),
    x="4 6",
    u="4 1",
    w="6 4/mp",
)
training(
    "expand_partial_gradient",
    WRONG,
    lambda u, w: product(u.expand([4, 6]), w),
    u="1 6",
    w="6 4/mp",
)
training(
    "tile_partial_gradient", RIGHT, lambda u, w: product(u.tile([4, 1]), w), u="1 6", w="6 4/mp"
)
training("split_partial_gradients", WRONG, split_then_multiply, w="4 8", u="4 6/mp", v="4 6/mp")
training("split_replicated_gradients", RIGHT, split_then_multiply, w="4/mp 8", u="4 6", v="4 6")
training(
    "scatter_partial_gradient",
    WRONG,
    lambda u, i, y, w: product(u.scatter(i, y), w),
    u="4 6",
    i="1",
    y="1 6",
    w="6 4/mp",
)
training(
    "transposed_matmul_partial_gradient",
    MATMUL_GRAD,
    lambda x, u, w: product(paddle.matmul(x, u, transpose_y=True), w),
    x="4 6",
    u="8 6",
    w="8 4/mp",
)
training(
    "matmul_partial_gradient",
    RIGHT,
    lambda x, u, w: product(x @ u, w),
    x="4 6",
    u="6 8",
    w="8 4/mp",
)

# Replicated gradients. Split and flip gather their input, and do not slice its gradient again.
training(
    "split_of_sharded_columns_gradient",
    MATMUL_GRAD,
    lambda x, w: (x @ w).split(2, 1)[0].sin(),
    x="4 6",
    w="6 8/mp",
)
training(
    "split_after_a_bias_gradient",
    RIGHT,
    lambda x, w, b: (x @ w + b).split(2, 1)[0].sin(),
    x="4 6",
    w="6 8/mp",
    b="8/mp",
)
training(
    "slice_of_sharded_columns_gradient",
    RIGHT,
    lambda x, w: (x @ w)[:, :4].sin(),
    x="4 6",
    w="6 8/mp",
)
training(
    "conv_then_flip_gradient",
    UNDEFINED,
    lambda x, w: F.conv2d(x, w).flip(2).sin(),
    x="2 2 4 4",
    w="4/mp 2 3 3",
)
training(
    "unsqueeze_then_flip_gradient", UNDEFINED, lambda w: w.unsqueeze(1).flip(2).sin(), w="4/mp 6"
)
training("unsqueeze_gradient", RIGHT, lambda w: w.unsqueeze(1).sin(), w="4/mp 6")

# Other gradients
training("flatten_that_gathers_gradient", UNDEFINED, lambda w: w.flatten(1).sin(), w="4 6 2/mp")
training(
    "flatten_that_keeps_the_shards_gradient", RIGHT, lambda w: w.flatten(1).sin(), w="4 6/mp 2"
)
training("reshape_that_gathers_gradient", RIGHT, lambda w: w.reshape([4, 12]).sin(), w="4 6 2/mp")
forward("pad_the_sharded_axis", RIGHT, lambda x: F.pad(x, [1, 1, 0, 0]), x="4/mp 6")
training(
    "pad_the_sharded_axis_gradient", UNDEFINED, lambda w: F.pad(w, [1, 1, 0, 0]).sin(), w="4/mp 6"
)
training("pad_another_axis_gradient", RIGHT, lambda w: F.pad(w, [0, 0, 1, 1]).sin(), w="4/mp 6")
training(
    "sort_the_sharded_axis_gradient", crash("ArgSortGrad"), lambda w: w.sort(0).sin(), w="4/mp 6"
)
training("sort_another_axis_gradient", RIGHT, lambda w: w.sort(1).sin(), w="4/mp 6")
training("topk_gradient", RIGHT, lambda w: w.topk(2)[0].sin(), w="4 6/mp")
training("matmul_that_broadcasts_a_size_of_1_gradient", WRONG, product, x="2/mp 4 6", w="1 6 4")
training("matmul_with_a_vector_gradient", crash("When trans_y is True"), product, x="4/mp 6", w="6")
forward("matmul_with_a_vector", RIGHT, product, x="4/mp 6", w="6")
training(
    "concat_vectors_gradient",
    crash("align_axis is empty"),
    lambda u, v: paddle.concat([u, v]).sin(),
    u="4",
    v="4",
)
training(
    "concat_matrices_gradient",
    RIGHT,
    lambda u, v: paddle.concat([u, v]).sin(),
    u="4 2/mp",
    v="4 2",
)
training(
    "take_along_axis_index_sharded_on_the_axis",
    WRONG,
    lambda w, i: w.take_along_axis(i, 1).sin(),
    w="4 6",
    i="4 2/mp",
)
training(
    "take_along_axis_index_sharded_elsewhere",
    RIGHT,
    lambda w, i: w.take_along_axis(i, 1).sin(),
    w="4 6",
    i="4/mp 2",
)

# Rules that shard the wrong dimension
forward("cumsum_of_axis_minus_1", UNDEFINED, lambda x: x.cumsum(-1), x="4/mp 6")
forward("cumsum_of_axis_minus_2", UNDEFINED, lambda x: x.cumsum(-2), x="4/mp 6")
training("cumsum_of_axis_0", RIGHT, lambda w: w.cumsum(0).sin(), w="4/mp 6")
forward("unsqueeze_axes_out_of_order", WRONG, lambda x: x.unsqueeze([2, 0]), x="4 6/mp")
forward("unsqueeze_axes_in_order", RIGHT, lambda x: x.unsqueeze([0, 2]), x="4 6/mp")
forward("label_smooth_sharded_classes", WRONG, lambda x: F.label_smooth(x), x="4 6/mp")
forward("label_smooth_sharded_batch", RIGHT, lambda x: F.label_smooth(x), x="4/mp 6")
forward("swiglu_of_one_tensor_sharded_last_axis", WRONG, lambda x: F.swiglu(x), x="4 8/mp")
forward("swiglu_of_one_tensor_sharded_batch", RIGHT, lambda x: F.swiglu(x), x="4/mp 8")
training("swiglu_of_two_tensors", RIGHT, lambda u, v: F.swiglu(u, v).sin(), u="4 8/mp", v="4 8/mp")
forward(
    "einsum",
    crash("Arg must be a vector of TensorDistAttr"),
    lambda x, y: paddle.einsum("ij,jk->ik", x, y),
    x="4/mp 6",
    y="6 4",
)

# Indexing
forward(
    "scatter_sharded_updates", WRONG, lambda x, i, y: x.scatter(i, y), x="4 6", i="2", y="2/mp 6"
)
forward(
    "scatter_into_a_sharded_tensor",
    RIGHT,
    lambda x, i, y: x.scatter(i, y),
    x="4/mp 6",
    i="1",
    y="1 6",
)
forward(
    "scatter_nd_add_sharded_updates",
    WRONG,
    lambda x, i, y: paddle.scatter_nd_add(x, i, y),
    x="4 6",
    i="2 1",
    y="2/mp 6",
)
forward(
    "scatter_nd_add_sharded_columns",
    crash("Updates has wrong shape"),
    lambda x, i, y: paddle.scatter_nd_add(x, i, y),
    x="4 6",
    i="2 1",
    y="2 6/mp",
)
forward(
    "scatter_nd_add_into_a_sharded_tensor",
    RIGHT,
    lambda x, i, y: paddle.scatter_nd_add(x, i, y),
    x="4/mp 6",
    i="2 1",
    y="2 6",
)
forward(
    "gather_nd_both_sharded",
    crash("can't be mapped to two"),
    lambda x, i: x.gather_nd(i),
    x="4 6/mp",
    i="4/mp 1",
)
forward("gather_nd_sharded_index", RIGHT, lambda x, i: x.gather_nd(i), x="4 6", i="4/mp 1")
forward("subscript_by_a_tensor_sharded_columns", WRONG, lambda x, i: x[i], x="4 6/mp", i="4")
forward("subscript_by_a_tensor_sharded_rows", RIGHT, lambda x, i: x[i], x="4/mp 6", i="4")
forward("assign_by_a_tensor_subscript_sharded", UNDEFINED, set_rows, x="4/mp 6", i="2")
forward("assign_by_a_tensor_subscript_replicated", RIGHT, set_rows, x="4 6", i="2")
forward("subscript_of_columns_sharded_columns", WRONG, lambda x, i: x[:, i], x="4 6/mp", i="4")
forward("subscript_of_columns_sharded_rows", RIGHT, lambda x, i: x[:, i], x="4/mp 6", i="4")
forward("assign_by_a_mask_sharded", RIGHT, fill_where_positive, x="4/mp 6")
training(
    "assign_a_sharded_slice", crash("can not be accumulated"), set_columns, u="4 6", v="4/mp 2"
)
training("assign_to_a_slice_of_a_sharded_tensor", RIGHT, set_columns, u="4/mp 6", v="4 2")
forward(
    "where_a_partial_operand_is_broadcast",
    WRONG,
    lambda x, y: paddle.where(x > 0, x, y.sum(0)),
    x="4 6",
    y="4/mp 6",
)
forward(
    "where_a_partial_operand",
    RIGHT,
    lambda x, y: paddle.where(x > 0, x, y.sum(0)),
    x="6",
    y="4/mp 6",
)
forward(
    "where_uneven_shards_are_broadcast",
    UNEVEN,
    lambda x, y: paddle.where(x > 0, x, y),
    x="4 5",
    y="5/mp",
)
forward("expand_as_uneven", UNEVEN, lambda x, y: x.expand_as(y), x="3/mp 1", y="3/mp 4")
forward("softmax_of_an_uneven_copy", WRONG, lambda x: F.softmax(x.clone().detach()), x="3/mp 2")
training(
    "fill_with_a_trained_value",
    crash("is not defined yet"),
    lambda u, b: u.masked_fill(u > 0, b),
    u="4 6",
    b="",
)
training("fill_with_a_constant", RIGHT, lambda u: u.masked_fill(u > 0, 2.0).sin(), u="4/mp 6")
forward(
    "reshape_by_a_tensor", crash("pointer is null"), lambda x: x.reshape(paddle.shape(x)), x="4 6"
)
forward(
    "ones_of_a_tensors_shape",
    crash("pointer is null"),
    lambda x: x + paddle.ones(paddle.shape(x)),
    x="4 6",
)
forward(
    "reshape_by_a_list_of_tensors",
    RIGHT,
    lambda x: x.reshape([paddle.shape(x)[0], 2, 3]),
    x="4/mp 6",
)
forward(
    "slice_at_a_tensor", crash("only support DenseTensor"), lambda x, i: x[:, i[0]], x="4 6", i="2"
)
training(
    "stack_a_sharded_tensor_and_a_replicated_one",
    RIGHT,
    lambda u, v: paddle.stack([u, v]).sin(),
    u="4/mp 6",
    v="4 6",
)
training(
    "stack_a_sharded_tensor_and_an_input",
    RIGHT,
    lambda u, x: paddle.stack([u, x]).sin(),
    u="4/mp 6",
    x="4 6",
)
forward("argmax_of_all", crash("are not matched"), lambda x: x.argmax().cast("float32"), x="4 6")
forward(
    "argmax_of_a_flat_tensor", RIGHT, lambda x: x.flatten().argmax(0).cast("float32"), x="4/mp 6"
)
training(
    "concat_partial_gradient", NO_REDUCE_SCATTER, concat_then_multiply, u="4 2", v="4 4", w="6 8/mp"
)
training("concat_sharded_gradient", RIGHT, concat_then_multiply, u="4 2", v="4 4", w="6/mp 8")
training(
    "concat_all_sharded_along_the_axis_gradient",
    NO_ALL_TO_ALL,
    concat_then_multiply,
    u="4 2/mp",
    v="4 4/mp",
    w="6 8",
)
training(
    "embedding_partial_table",
    WRONG,
    lambda i, u, v: embed(i, u @ v),
    i="4 2",
    u="4 6/mp",
    v="6/mp 8",
)
training("embedding_sharded_ids", RIGHT, embed, i="4/mp 2", w="4 6")
training("embedding_sharded_vocabulary", RIGHT, embed, i="4 2", w="4/mp 6")
training("embedding_sharded_features", RIGHT, embed, i="4 2", w="4 6/mp")
forward(
    "embedding_sharded_ids_and_features",
    crash("sharded by same mesh dimension"),
    embed,
    i="4/mp 2",
    w="4 6/mp",
)
training("cross_entropy_sharded_batch", RIGHT, hard_loss, w="4/mp 4", i="4/mp")
training("cross_entropy_sharded_classes", RIGHT, hard_loss, w="4 4/mp", i="4")
forward("cross_entropy_uneven_batch", WRONG, hard_loss, w="3/mp 4", i="3/mp")
forward(
    "soft_labels_sharded_classes",
    crash("soft_label is set as True"),
    soft_loss,
    x="4 6/mp",
    y="4 6",
)
forward("soft_labels_sharded_batch", RIGHT, soft_loss, x="4/mp 6", y="4 6")

# Convolutions and their norms
training("conv_sharded_batch", RIGHT, conv(), x="4/mp 4 4 4", w="6 4 3 3")
training("conv_sharded_filters", RIGHT, conv(), x="4 4 4 4", w="6/mp 4 3 3")
training("conv_both_sharded_on_channels", RIGHT, conv(), x="4 4/mp 4 4", w="6 4/mp 3 3")
training(
    "conv_with_a_bias",
    RIGHT,
    lambda x, w, b: F.conv2d(x, w, b).sin(),
    x="4/mp 4 4 4",
    w="6 4 3 3",
    b="6",
)
forward("conv_only_the_input_sharded_on_channels", CHANNELS, conv(), x="4 4/mp 4 4", w="6 4 3 3")
forward("conv_only_the_filter_sharded_on_channels", CHANNELS, conv(), x="4 4 4 4", w="6 4/mp 3 3")
forward("conv_sharded_height", WRONG, conv(), x="2 2 4/mp 4", w="2 2 2 2")
forward("conv_sharded_kernel", WRONG, conv(), x="2 2 4 4", w="2 2 2/mp 2")
forward("conv_sharded_batch_and_filters", RIGHT, conv(), x="4/mp 4 4 4", w="6/mp 4 3 3")
training(
    "conv_sharded_batch_and_filters_gradient",
    crash("out of bound"),
    conv(),
    x="4/mp 4 4 4",
    w="6/mp 4 3 3",
)
forward(
    "channels_last_sharded_filters", WRONG, conv(data_format="NHWC"), x="4 4 4 4", w="6/mp 4 3 3"
)
training(
    "channels_last_sharded_batch", RIGHT, conv(data_format="NHWC"), x="4/mp 4 4 4", w="6 4 3 3"
)
forward("grouped_conv_sharded_filters", WRONG, conv(groups=2), x="4 4 4 4", w="8/mp 2 3 3")
forward("grouped_conv_sharded_channels", WRONG, conv(groups=2), x="4 4/mp 4 4", w="8 2/mp 3 3")
training("grouped_conv_sharded_batch", RIGHT, conv(groups=2), x="4/mp 4 4 4", w="8 2 3 3")
forward("depthwise_conv_sharded_batch", RIGHT, conv(groups=4), x="4/mp 4 4 4", w="4 1 3 3")
training(
    "depthwise_conv_sharded_batch_gradient", WRONG, conv(groups=4), x="4/mp 4 4 4", w="4 1 3 3"
)
training("depthwise_conv_sharded_channels", RIGHT, conv(groups=4), x="4 4/mp 4 4", w="4 1 3 3")
forward(
    "depthwise_conv_sharded_filters",
    crash("should be divided by groups"),
    conv(groups=4),
    x="4 4 4 4",
    w="4/mp 1 3 3",
)
training("batch_norm_sharded_batch", RIGHT, batch_norm, x="4/mp 4 2 2", w="4", b="4")
forward(
    "batch_norm_sharded_channels",
    crash("the shape of scale"),
    batch_norm,
    x="4 4/mp 2 2",
    w="4/mp",
    b="4/mp",
)
training(
    "group_norm",
    RIGHT,
    lambda u, w, b: F.group_norm(u, 2, weight=w, bias=b).sin(),
    u="4/mp 4 2 2",
    w="4",
    b="4",
)
training(
    "group_norm_with_no_bias_gradient",
    UNDEFINED,
    lambda u, w: F.group_norm(u, 2, weight=w).sin(),
    u="4/mp 4 2 2",
    w="4",
)
forward(
    "instance_norm_sharded_batch",
    RIGHT,
    lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    x="4/mp 4 2 2",
    w="4",
    b="4",
)
forward(
    "instance_norm_sharded_channels",
    crash("the shape of scale"),
    lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    x="4 4/mp 2 2",
    w="4",
    b="4",
)
training(
    "instance_norm_gradient",
    crash("saved_mean"),
    lambda u, w, b: F.instance_norm(u, weight=w, bias=b).sin(),
    u="4/mp 4 2 2",
    w="4",
    b="4",
)

# Reshards with no CPU kernel
forward(
    "add_sharded_on_different_dimensions",
    NO_ALL_TO_ALL,
    lambda x, y: x + y,
    x="4/mp 6",
    y="4 6/mp",
)
forward(
    "concat_along_the_sharded_axis",
    NO_ALL_TO_ALL,
    lambda x, y: paddle.concat([x, y]),
    x="4/mp 6",
    y="4 6",
)
forward(
    "concat_all_sharded_along_the_axis",
    RIGHT,
    lambda x, y: paddle.concat([x, y]),
    x="4/mp 6",
    y="4/mp 6",
)
forward(
    "add_a_partial_to_a_sharded_tensor",
    NO_REDUCE_SCATTER,
    lambda x, y: x.sum(0) + y,
    x="4/mp 6",
    y="6/mp",
)
forward("sharded_batch_and_weight", RIGHT, product, x="4/mp 6", w="6/mp 8")
training("sharded_batch_and_weight_gradient", NO_REDUCE_SCATTER, product, x="4/mp 6", w="6/mp 8")
forward(
    "gather_bfloat16",
    NO_16_BIT,
    lambda x: x.cast("bfloat16").reshape([24]).cast("float32"),
    x="4 6/mp",
)
forward(
    "add_uneven_on_different_dimensions", NO_ALL_TO_ALL, lambda x, y: x + y, x="3/mp 6", y="3 6/mp"
)
training(
    "reshape_a_partial_mean_partial_gradient",
    crash("Can not reshard"),
    lambda u, w: product(u.mean(0).reshape([2, 3]), w),
    u="4/mp 6",
    w="3 4/mp",
)

# Two mesh axes

training("data_and_column_parallel", RIGHT, product, x="4/dp 6", w="6 8/mp")
forward(
    "add_on_different_axes",
    crash("two different mesh dimension"),
    lambda x, y: x + y,
    x="4/dp 6",
    y="4/mp 6",
)
forward("add_each_axis_on_its_own_dimension", RIGHT, lambda x, y: x + y, x="4/dp 6", y="4 6/mp")
forward("two_axes_on_the_rows", RIGHT, product, x="4/dp*mp 6", w="6 8")
training("two_axes_on_the_rows_gradient", RIGHT, product, x="4/dp*mp 6", w="6 8")
training("two_axes_on_the_batch_of_an_mlp", RIGHT, mlp, x="4/dp*mp 2 6", u="6 8", v="8 6")
training("two_axes_meet_on_the_contraction", RIGHT, product, x="4 8/dp", w="8/mp 8")
training("two_axes_on_ids", WRONG, embed, i="4/dp*mp 2", w="4 6")
forward("two_axes_one_hot", WRONG, lambda i: F.one_hot(i, 4), i="4/dp*mp 2")
forward("two_axes_pad", WRONG, lambda x: F.pad(x, [0, 0, 1, 1]), x="4/dp*mp 6")
forward("two_axes_expand", WRONG, lambda x: x.expand([2, 4, 3]), x="4/dp*mp 3")
forward(
    "two_axes_take_along_axis", WRONG, lambda x, i: x.take_along_axis(i, 1), x="4 6", i="4/dp*mp 2"
)
training(
    "two_axes_meet_on_the_batch",
    RIGHT,
    lambda x, w: paddle.matmul(x, w, transpose_y=True).sin(),
    x="4/dp 2 6",
    w="4/mp 8 6",
)


# Crashes that depend on an op's neighbours.

DIES = crash("died with exit code -")


def reshaped_in_place(x):
    doubled = x * 2
    doubled.reshape_([24])
    return doubled.sin()


forward("reshape_in_place", RIGHT, reshaped_in_place, x="4/mp 6")
forward("reshape_in_place_gathered", crash("input dist_attr"), reshaped_in_place, x="4 6/mp")


forward("view", WRONG, lambda x: (x * 2).view([6, 4]).sum(1), x="4 6")
forward("view_of_the_same_shape", RIGHT, lambda x: (x * 2).view([4, 6]).sin(), x="4/mp 6")
training("view_gradient", crash("view_shape_grad"), lambda w: (w * 2).view([4, 6]).sin(), w="4 6")


def weighted_by_rank(w):
    return (w.argsort(1).astype("float32") * w).sin()


training("argsort_indices_as_floats", RIGHT, weighted_by_rank, w="4/mp 6")
training("argsort_sharded_indices_as_floats", crash("ArgSortGrad"), weighted_by_rank, w="4 6/mp")
forward("argsort_sharded_indices_as_floats_forward", RIGHT, weighted_by_rank, w="4 6/mp")


def grid_product(first, second):
    rows, columns = paddle.meshgrid(first, second)
    return (rows * columns).sin()


training("meshgrid_of_parameters", RIGHT, lambda u, v: grid_product(u, v), u="4/mp", v="6")
training(
    "meshgrid_of_a_parameter_and_an_input", DIES, lambda u, x: grid_product(u, x), u="4", x="6"
)
training("meshgrid_half_used", DIES, lambda u, v: paddle.meshgrid(u, v)[0].sin(), u="4", v="6")


def whole_head_rotary(x, w):
    y = x @ w
    return paddle.concat([y[..., :8] * 2, y[..., 8:]], axis=-1).sin()


forward("empty_slice", RIGHT, whole_head_rotary, x="4/mp 8", w="8 8")
training("empty_slice_gradient", DIES, whole_head_rotary, x="4/mp 8", w="8 8")
training("empty_strided_slice_gradient", DIES, lambda w: (w[:, 8::2].sum() + w).sin(), w="4/mp 8")
training(
    "transposed_row_parallel_product_with_a_sharded_bias",
    NO_REDUCE_SCATTER,
    lambda x, w, b: paddle.matmul(x, w, transpose_y=True) + b,
    x="4 6/mp",
    w="8 6/mp",
    b="8/mp",
)


def grouped_attention(x, u, v):
    """Has 4 query heads, and 2 heads that serve as both keys and values."""
    q = (x @ u).reshape([2, 3, 4, 4]).transpose([0, 2, 1, 3])
    shared = (x @ v).reshape([2, 3, 2, 4]).transpose([0, 2, 1, 3])
    k = shared.unsqueeze(2).tile([1, 1, 2, 1, 1]).reshape([2, 4, 3, 4])
    return (F.softmax(q @ k.transpose([0, 1, 3, 2])) @ k).sin()


forward("as_many_ranks_as_kv_heads", RIGHT, grouped_attention, x="2 3 8", u="8 16/mp", v="8 8/mp")
forward(
    "more_ranks_than_kv_heads", SLOW, grouped_attention, x="2 3 8", u="8 16/dp*mp", v="8 8/dp*mp"
)


def resharded(x, *placements):
    """Is the identity in the serial run."""
    is_serial = paddle.in_dynamic_mode() and not x.is_dist()
    return x if is_serial else dist.reshard(x, dist.ProcessMesh([0, 1], ["mp"]), list(placements))


training(
    "reshard_between_products",
    RIGHT,
    lambda x, u, w: (resharded(x @ u, dist.Replicate()) @ w).sin(),
    x="4 6/mp",
    u="6/mp 8",
    w="8 4/mp",
)
forward(
    "reshard_before_a_norm",
    WRONG,
    lambda x: paddle.linalg.norm(resharded(x, dist.Shard(1)), 2, axis=1),
    x="4 6",
)
