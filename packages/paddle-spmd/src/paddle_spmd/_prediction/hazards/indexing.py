"""Hazards of ops that read or write by an index."""

from paddle_spmd._prediction.context import Idiom
from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._prediction.hazards.registry import (
    CRASH,
    WRONG,
    hazard,
    sharding_axes,
)


@hazard(
    "scatter scatter_nd_add",
    WRONG,
    "the updates are sharded by row, and Paddle adds up every rank's full result",
    "Replicate the index and the updates.",
)
def _scattered_twice(execution: OpExecution) -> object:
    return sharding_axes(execution["index"], slice(1)) or sharding_axes(
        execution["updates"], slice(1)
    )


@hazard("scatter_nd_add", CRASH, "its rule mishandles sharded updates", "Replicate the updates.")
def _sharded_updates(execution: OpExecution) -> object:
    return sharding_axes(execution["updates"], slice(1, None))


@hazard(
    "embedding gather_nd",
    CRASH,
    "the index and the rows that it picks are sharded by the same mesh axis, and the rule raises",
    "Use that mesh axis for only one of them.",
)
def _shared_axis(execution: OpExecution) -> object:
    if execution.op.name == "embedding":
        return sharding_axes(execution["x"]) & sharding_axes(execution["weight"], slice(1, None))
    index = execution["index"]
    return sharding_axes(index, slice(-1)) & sharding_axes(
        execution["x"], slice(index.value.shape[-1], None)
    )


@hazard(
    "gather_nd",
    WRONG,
    "it looks like x[index], which in dynamic mode reads a gathered x with a shard's strides",
    "Call paddle.index_select or paddle.gather.",
)
def _subscript(execution: OpExecution) -> object:
    """Sharding the first dimension is safe, because it leaves the strides as they are."""
    x = execution["x"]
    return execution.is_idiom(Idiom.SUBSCRIPT) and sharding_axes(x) - {
        *x.before.dims[execution.context.first]
    }


@hazard(
    "index_put",
    WRONG,
    "if this is x[index] = value, dynamic mode writes outside the shard of x",
    "Replicate x. A call of paddle.index_put itself is safe.",
)
def _subscript_assignment(execution: OpExecution) -> object:
    is_masked_fill = execution["indices"].value.dtype == "bool" and execution[
        "value"
    ].value.shape in (
        (),
        (1,),
    )
    return (
        execution.is_idiom(Idiom.SUBSCRIPT) and not is_masked_fill and sharding_axes(execution["x"])
    )


@hazard(
    "*",
    CRASH,
    "a tensor stands for a number, a shape or a slice's bound, and dynamic mode cannot read a "
    "distributed one",
    "Pass Python numbers: x.shape and not paddle.shape(x), or the tensor's item().",
)
def _tensor_argument(execution: OpExecution) -> bool:
    return execution.is_idiom(Idiom.TENSOR_ARGUMENT)


@hazard(
    "cross_entropy_with_softmax",
    CRASH,
    "the classes are sharded, which the rule takes only for hard labels on the last axis",
    "Leave the classes unsharded.",
)
def _sharded_classes(execution: OpExecution) -> object:
    logits, axis = execution["input"], execution.attribute_value("axis")
    is_last = axis in (-1, len(logits.value.shape) - 1)
    return logits.before.dims[axis] and (execution.attribute_value("soft_label") or not is_last)
