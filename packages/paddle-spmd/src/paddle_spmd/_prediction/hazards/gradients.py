"""Gradient ops that fail where their forward ops are right."""

from paddle_spmd._prediction.execution import Site
from paddle_spmd._prediction.hazards.registry import (
    ADDITIVE,
    CRASH,
    MAKE_EVEN,
    REDUCE_FIRST,
    WRONG,
    cut,
    hazard,
    uneven,
)
from paddle_spmd._sharding import Reduction


def _forward(site: Site) -> Site:
    assert site.forward
    return site.forward


@hazard(
    "depthwise_conv2d_grad",
    WRONG,
    "the batch is sharded, and Paddle takes each rank's part of the filter's gradient for "
    "the whole",
    "Leave the batch whole, or use an ordinary convolution.",
)
@hazard(
    "take_along_axis_grad",
    WRONG,
    "the index is sharded along the axis, and Paddle takes each rank's part of the gradient for "
    "the whole",
    "Replicate the index.",
)
def _unsummed(site: Site) -> bool:
    return any(port.before.partial for port in site.results)


@hazard(
    "matmul_grad",
    WRONG,
    "a batch dimension of size 1 is broadcast against a sharded one, and its gradient is not "
    "summed",
    "Tile that operand first, or drop its dimension of size 1.",
)
def _broadcast_batch(site: Site) -> bool:
    batch = _forward(site)["out"].before.dims[-3::-1]
    return any(
        axes and size == 1
        for port in site.results
        for size, axes in zip(port.value.shape[-3::-1], batch, strict=False)
    )


@hazard("layer_norm_grad", WRONG, "its input is partial, and is not reduced again", REDUCE_FIRST)
def _partial_input(site: Site) -> object:
    return site["x"].kinds


@hazard(
    "embedding_grad",
    WRONG,
    "its table is a partial sum, and its whole gradient is taken for one too",
    REDUCE_FIRST,
)
def _partial_table(site: Site) -> bool:
    return Reduction.SUM in site["weight"].kinds


@hazard("reshape_grad", WRONG, "it reshapes a partial maximum or minimum", REDUCE_FIRST)
def _partial_extreme(site: Site) -> object:
    return _forward(site)["out"].kinds - ADDITIVE


@hazard(
    "divide_grad expand_grad scatter_grad",
    WRONG,
    "the incoming gradient is partial, as after a column-parallel product, and its rule mishandles "
    "that",
    "Multiply by a reciprocal instead of dividing, use tile for expand, or reshard the result to "
    "replicated.",
)
def _partial_gradient(site: Site) -> object:
    spoiled = site.all("y_grad") if site.op.name == "divide_grad" else site.all("x_grad")
    return spoiled and site["out_grad"].kinds


@hazard(
    "flatten_grad squeeze_grad unsqueeze_grad pad_grad",
    WRONG,
    "its input was gathered, and the gradient is given the shape of the input's shard",
    "Use reshape, or concat for padding, or leave that dimension whole.",
)
def _local_shape(site: Site) -> bool:
    return site["x"].before.dims != site["x"].after.dims


@hazard(
    "matmul_grad bmm_grad conv2d_grad conv3d_grad conv2d_transpose_grad",
    CRASH,
    "the incoming gradient does not lie as the result did, as when split or flip has gathered it",
    "Take slices instead of calling split, or give the layer a bias.",
)
def _unlike_gradient(site: Site) -> bool:
    return site["out_grad"].before.dims != _forward(site)["out"].before.dims


@hazard("matmul_grad bmm_grad", CRASH, "its rows or columns are cut unevenly", MAKE_EVEN)
def _uneven_product(site: Site) -> object:
    out = _forward(site)["out"]
    return uneven(site, out, out.before)


@hazard(
    "matmul_grad",
    CRASH,
    "it has a transposed operand, and the incoming gradient is partial",
    "Transpose the operand before the product.",
)
def _transposed(site: Site) -> object:
    return site["out_grad"].kinds and (site.setting("transpose_x") or site.setting("transpose_y"))


@hazard(
    "matmul_grad", CRASH, "its rule cannot take a vector", "Give the vector a second dimension."
)
def _vector(site: Site) -> bool:
    return any(len(site[name].value.shape) == 1 for name in "xy")


@hazard(
    "matmul_grad",
    CRASH,
    "it has a transposed operand, and the operands cut the batch by different mesh axes",
    "Use the same mesh axis for both.",
)
def _transposed_batches(site: Site) -> object:
    batches = zip(*(site[name].before.dims[-3::-1] for name in "xy"), strict=False)
    is_transposed = site.setting("transpose_x") or site.setting("transpose_y")
    return is_transposed and not site.dynamic and any(x and y and x != y for x, y in batches)


@hazard(
    "conv2d_grad conv3d_grad",
    CRASH,
    "the batch and the filters are cut by the same mesh axis",
    "Use that mesh axis for only one of them.",
)
def _batch_and_filters(site: Site) -> object:
    return cut(site["input"], slice(1)) & cut(site["filter"], slice(1))


@hazard("argsort_grad", CRASH, "the sorted dimension is sharded", "Leave that dimension whole.")
def _sorted_shards(site: Site) -> object:
    return site["x"].before.dims[site.setting("axis")]


@hazard("concat_grad", CRASH, "its rule cannot take vectors", "Give them a second dimension.")
def _joined_vectors(site: Site) -> bool:
    return len(site["x"].value.shape) == 1


@hazard(
    "group_norm_grad",
    CRASH,
    "the batch is sharded, and the layer has no weight or no bias",
    "Give it both.",
)
def _not_affine(site: Site) -> object:
    return cut(site["x"], slice(1)) and not (site.all("scale") and site.all("bias"))


@hazard(
    "set_value_with_tensor_grad",
    CRASH,
    "in x[a:b] = value, the value is sharded, and its gradient is given the shape of a shard",
    "Build the result with concat or where.",
    with_no_rule=True,
)
def _assigned_shards(site: Site) -> object:
    return site.dynamic and site.all("values_grad") and cut(site["values"])


@hazard(
    "masked_fill_grad",
    CRASH,
    "the value needs a gradient, which Paddle cannot give a distributed one",
    "Detach the value, or call paddle.where.",
    with_no_rule=True,
)
def _filled_value(site: Site) -> object:
    return site.dynamic and site.all("value_grad")
