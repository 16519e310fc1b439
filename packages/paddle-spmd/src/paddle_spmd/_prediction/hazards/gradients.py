"""Gradient ops that fail where their forward ops are right."""

from paddle_spmd._prediction.context import Idiom
from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._prediction.hazards.registry import (
    ADDITIVE,
    CRASH,
    MAKE_EVEN,
    REDUCE_FIRST,
    WRONG,
    hazard,
    sharding_axes,
    uneven_dims,
)
from paddle_spmd._sharding import Reduction


def _forward(execution: OpExecution) -> OpExecution:
    assert execution.forward
    return execution.forward


@hazard(
    "depthwise_conv2d_grad",
    WRONG,
    "the batch is sharded, and Paddle takes each rank's part of the filter's gradient for "
    "the full tensor",
    "Leave the batch unsharded, or use an ordinary convolution.",
)
@hazard(
    "take_along_axis_grad",
    WRONG,
    "the index is sharded along the axis, and Paddle takes each rank's part of the gradient for "
    "the full tensor",
    "Replicate the index.",
)
def _unsummed(execution: OpExecution) -> bool:
    return any(port.before.partial for port in execution.results)


@hazard(
    "matmul_grad",
    WRONG,
    "a batch dimension of size 1 is broadcast against a sharded one, and its gradient is not "
    "summed",
    "Tile that operand first, or drop its dimension of size 1.",
)
def _broadcast_batch(execution: OpExecution) -> bool:
    batch = _forward(execution)["out"].before.dims[-3::-1]
    return any(
        axes and size == 1
        for port in execution.results
        for size, axes in zip(port.value.shape[-3::-1], batch, strict=False)
    )


@hazard("layer_norm_grad", WRONG, "its input is partial, and is not reduced again", REDUCE_FIRST)
def _partial_input(execution: OpExecution) -> object:
    return execution["x"].kinds


@hazard(
    "embedding_grad",
    WRONG,
    "its table is a partial sum, and its full gradient is taken for one too",
    REDUCE_FIRST,
)
def _partial_table(execution: OpExecution) -> bool:
    return Reduction.SUM in execution["weight"].kinds


@hazard(
    "reshape_grad",
    CRASH,
    "it is the gradient of Tensor.view, which has no kernel for a distributed tensor",
    "Call reshape instead.",
)
def _view(execution: OpExecution) -> object:
    return execution.dynamic and _forward(execution).attribute_value("is_view")


@hazard("reshape_grad", WRONG, "it reshapes a partial maximum or minimum", REDUCE_FIRST)
def _partial_extreme(execution: OpExecution) -> object:
    return _forward(execution)["out"].kinds - ADDITIVE


@hazard(
    "divide_grad expand_grad scatter_grad",
    WRONG,
    "the incoming gradient is partial, as after a column-parallel product, and its rule mishandles "
    "that",
    "Multiply by a reciprocal instead of dividing, use tile for expand, or reshard the result to "
    "replicated.",
)
def _partial_gradient(execution: OpExecution) -> object:
    affected = (
        execution.all("y_grad") if execution.op.name == "divide_grad" else execution.all("x_grad")
    )
    return affected and execution["out_grad"].kinds


@hazard(
    "flatten_grad squeeze_grad unsqueeze_grad pad_grad",
    WRONG,
    "its input was gathered, and the gradient is given the shape of the input's shard",
    "Use reshape, or concat for padding, or leave that dimension unsharded.",
)
def _local_shape(execution: OpExecution) -> bool:
    return execution["x"].before.dims != execution["x"].after.dims


@hazard(
    "matmul_grad bmm_grad conv2d_grad conv3d_grad conv2d_transpose_grad",
    CRASH,
    "the incoming gradient does not lie as the result did, as when split or flip has gathered it",
    "Take slices instead of calling split, or give the layer a bias.",
)
def _unlike_gradient(execution: OpExecution) -> bool:
    return execution["out_grad"].before.dims != _forward(execution)["out"].before.dims


@hazard("matmul_grad bmm_grad", CRASH, "its rows or columns are sharded unevenly", MAKE_EVEN)
def _uneven_product(execution: OpExecution) -> object:
    out = _forward(execution)["out"]
    return uneven_dims(execution, out, out.before)


@hazard(
    "matmul_grad",
    CRASH,
    "it has a transposed operand, and the incoming gradient is partial",
    "Transpose the operand before the product.",
)
def _transposed(execution: OpExecution) -> object:
    return execution["out_grad"].kinds and (
        execution.attribute_value("transpose_x") or execution.attribute_value("transpose_y")
    )


@hazard(
    "matmul_grad", CRASH, "its rule cannot take a vector", "Give the vector a second dimension."
)
def _vector(execution: OpExecution) -> bool:
    return any(len(execution[name].value.shape) == 1 for name in "xy")


@hazard(
    "matmul_grad",
    CRASH,
    "it has a transposed operand, and the operands shard the batch by different mesh axes",
    "Use the same mesh axis for both.",
)
def _transposed_batches(execution: OpExecution) -> object:
    batches = zip(*(execution[name].before.dims[-3::-1] for name in "xy"), strict=False)
    is_transposed = execution.attribute_value("transpose_x") or execution.attribute_value(
        "transpose_y"
    )
    return is_transposed and not execution.dynamic and any(x and y and x != y for x, y in batches)


@hazard(
    "conv2d_grad conv3d_grad",
    CRASH,
    "the batch and the filters are sharded by the same mesh axis",
    "Use that mesh axis for only one of them.",
)
def _batch_and_filters(execution: OpExecution) -> object:
    return sharding_axes(execution["input"], slice(1)) & sharding_axes(
        execution["filter"], slice(1)
    )


@hazard(
    "slice_grad strided_slice_grad",
    CRASH,
    "the slice is empty, and Paddle's gradient of it dies, even on replicated tensors",
    "Leave out the empty slice, as in a rotary embedding that covers the whole head.",
)
def _empty_slice(execution: OpExecution) -> bool:
    return execution.dynamic and 0 in execution["out_grad"].value.shape


@hazard("argsort_grad", CRASH, "the sorted dimension is sharded", "Leave that dimension unsharded.")
def _sorted_shards(execution: OpExecution) -> object:
    return execution["x"].before.dims[execution.attribute_value("axis")]


@hazard(
    "argsort",
    CRASH,
    "the sorted dimension is sharded, and its indices are cast to a float, so dynamic mode runs "
    "its gradient",
    "Detach the tensor before sorting it, or leave that dimension unsharded.",
)
def _sorted_indices(execution: OpExecution) -> object:
    return execution.is_idiom(Idiom.SORTED_INDICES) and _sorted_shards(execution)


@hazard(
    "meshgrid_grad",
    CRASH,
    "an operand needs no gradient or a result is unused, and Paddle's gradient then dies",
    "Build the grids with unsqueeze and tile.",
    with_no_rule=True,
)
def _partly_used_grid(execution: OpExecution) -> object:
    return execution.dynamic and (
        execution.context.unread or execution.is_idiom(Idiom.ZERO_GRADIENT)
    )


@hazard("concat_grad", CRASH, "its rule cannot take vectors", "Give them a second dimension.")
def _joined_vectors(execution: OpExecution) -> bool:
    return len(execution["x"].value.shape) == 1


@hazard(
    "group_norm_grad",
    CRASH,
    "the batch is sharded, and the layer has no weight or no bias",
    "Give it both.",
)
def _not_affine(execution: OpExecution) -> object:
    return sharding_axes(execution["x"], slice(1)) and not (
        execution.all("scale") and execution.all("bias")
    )


@hazard(
    "set_value_with_tensor_grad",
    CRASH,
    "in x[a:b] = value, the value is sharded, and its gradient is given the shape of a shard",
    "Build the result with concat or where.",
    with_no_rule=True,
)
def _assigned_shards(execution: OpExecution) -> object:
    return execution.dynamic and execution.all("values_grad") and sharding_axes(execution["values"])


@hazard(
    "masked_fill_grad",
    CRASH,
    "the value needs a gradient, which Paddle cannot give a distributed one",
    "Detach the value, or call paddle.where.",
    with_no_rule=True,
)
def _filled_value(execution: OpExecution) -> object:
    return execution.dynamic and execution.all("value_grad")
