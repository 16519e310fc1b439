"""Hazards of rules that mishandle uneven shards, an axis, or a partial value."""

from paddle_spmd._prediction.context import Idiom
from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._prediction.hazards.registry import (
    ADDITIVE,
    CRASH,
    MAKE_EVEN,
    REDUCE_FIRST,
    SLOW,
    WRONG,
    hazard,
    sharding_axes,
    uneven_dims,
)


@hazard(
    "transpose softmax log_softmax",
    WRONG,
    "the shards are uneven, and Paddle labels each rank's shard of the result as the full tensor",
    MAKE_EVEN,
)
def _mislabelled(execution: OpExecution) -> object:
    return uneven_dims(execution, execution["x"], execution["x"].after)


@hazard("mean mean_all", WRONG, "it takes the mean of the means of uneven shards", MAKE_EVEN)
def _mean_of_means(execution: OpExecution) -> bool:
    x, averaged = execution["x"], dict(execution["out"].before.partial).keys()
    return any(averaged & set(x.after.dims[dim]) for dim in uneven_dims(execution, x, x.after))


@hazard(
    "reshape expand expand_as",
    CRASH,
    "Paddle cannot work out the shape of uneven shards",
    MAKE_EVEN,
)
def _uneven_shape(execution: OpExecution) -> object:
    return uneven_dims(execution, execution["out"], execution["out"].before)


@hazard(
    "reshape",
    CRASH,
    "it is the in-place reshape_, and its input has to be gathered",
    "Call reshape instead.",
)
def _gathered_in_place(execution: OpExecution) -> object:
    x = execution["x"]
    return (
        execution.dynamic
        and execution.attribute_value("in_place")
        and x.before.dims != x.after.dims
    )


@hazard(
    "reshape",
    WRONG,
    "it is Tensor.view, which changes the shape of a distributed tensor and not that of its data",
    "Call reshape instead.",
)
def _view(execution: OpExecution) -> object:
    is_changed = execution["x"].value.shape != execution["out"].value.shape
    return execution.dynamic and execution.attribute_value("is_view") and is_changed


@hazard(
    "reshape",
    SLOW,
    "a projection is sharded over more ranks than it has heads, as when there are more ranks than "
    "KV heads, so Paddle moves it between the ranks in every layer",
    "Use at most as many ranks as there are KV heads, or repeat the KV heads in the weights.",
)
def _more_ranks_than_heads(execution: OpExecution) -> bool:
    if execution.context.idiom is not Idiom.HEADS:
        return False
    return execution.mesh.devices(execution["x"].before.dims[-1]) > execution["out"].value.shape[2]


@hazard(
    "p_norm",
    WRONG,
    "it reduces a sharded dimension, and Paddle adds up the shards' norms",
    "Write it as (x * x).sum(axis).sqrt(), or leave that dimension unsharded.",
)
def _sum_of_norms(execution: OpExecution) -> object:
    return execution["out"].before.partial and execution.attribute_value("porder") not in (0, 1)


@hazard(
    "logsumexp",
    WRONG,
    "it reduces a sharded dimension, and Paddle adds up the shards' results",
    "Write it with max, exp, sum and log, or leave that dimension unsharded.",
)
def _sum_of_logarithms(execution: OpExecution) -> object:
    return execution["out"].before.partial


@hazard(
    "cumsum",
    WRONG,
    "its axis is negative, so Paddle's rule writes out of bounds: the sum restarts on each shard, "
    "or the process dies",
    "Count the axis from the front.",
)
def _negative_axis(execution: OpExecution) -> object:
    return execution.attribute_value("axis") < 0 and not execution.attribute_value("flatten")


@hazard(
    "label_smooth",
    WRONG,
    "the classes are sharded, and each rank smooths by its own number of them",
    "Leave the last dimension unsharded.",
)
def _local_classes(execution: OpExecution) -> object:
    return execution["label"].after.dims[-1] and not execution.all("prior_dist")


@hazard(
    "swiglu",
    WRONG,
    "its one operand is sharded on the last dimension, and each rank halves its own shard",
    "Pass the gate and the value as two tensors.",
)
def _local_split(execution: OpExecution) -> object:
    return execution["x"].after.dims[-1] and not execution.all("y")


@hazard(
    "unsqueeze",
    WRONG,
    "with several axes that do not ascend from 0, Paddle puts the shards on the wrong dimension",
    "Insert one axis at a time.",
)
def _unordered_axes(execution: OpExecution) -> object:
    axes = execution.attribute_value("axis")
    ordered = (
        not isinstance(axes, list) or len(axes) < 2 or (axes == sorted({*axes}) and axes[0] >= 0)
    )
    return not ordered and sharding_axes(execution["x"])


@hazard("cast", WRONG, "it rounds each term of a partial sum on its own", REDUCE_FIRST)
def _rounded_terms(execution: OpExecution) -> object:
    x, out = execution["x"].value, execution["out"].value
    rounds = out.dtype == "bool" or (x.is_floating and "int" in out.dtype)
    return rounds and execution["out"].kinds & ADDITIVE


@hazard(
    "multiply",
    WRONG,
    "it scales the terms of a partial maximum or minimum, which a negative factor reverses",
    REDUCE_FIRST,
)
def _scaled_extremes(execution: OpExecution) -> object:
    return execution["out"].kinds - ADDITIVE


@hazard(
    "expand unbind concat stack",
    WRONG,
    "an operand is partial, and Paddle takes the unreduced terms for the result",
    REDUCE_FIRST,
)
def _forgotten_terms(execution: OpExecution) -> bool:
    parts = execution.all(execution.operands[0].name)
    kept = execution.results[0].before.partial
    name, ndim = execution.op.name, len(parts[0].value.shape)
    # Joined vectors and stacked scalars have no other dimension to scatter a partial value along,
    # so Paddle leaves them partial as they arrive.
    if (name == "concat" and ndim == 1) or (name == "stack" and ndim == 0):
        return any(part.before.partial - kept for part in parts)
    return any(part.after.partial - kept for part in parts)


@hazard(
    "add",
    WRONG,
    "it is where's broadcast of a partial operand, which dynamic mode expands and does not reduce",
    REDUCE_FIRST,
)
def _broadcast_terms(execution: OpExecution) -> object:
    return execution.is_idiom(Idiom.BROADCAST) and execution["x"].kinds


@hazard(
    "add",
    CRASH,
    "it is where's broadcast of an operand with uneven shards, which dynamic mode cannot expand",
    MAKE_EVEN,
)
def _uneven_broadcast(execution: OpExecution) -> object:
    return execution.is_idiom(Idiom.BROADCAST) and uneven_dims(
        execution, execution["x"], execution["x"].before
    )


@hazard(
    "argmax argmin",
    CRASH,
    "it has no axis, and its rule gives the result a dimension that it lacks",
    "Flatten the tensor, and pass axis=0.",
)
def _flattened(execution: OpExecution) -> object:
    return execution.attribute_value("flatten") and len(execution["out"].value.shape) != 1


@hazard(
    "rnn",
    CRASH,
    "Paddle cannot run an LSTM, GRU or SimpleRNN on distributed tensors",
    "Call its cell, such as nn.LSTMCell, in a Python loop.",
    with_no_rule=True,
)
@hazard(
    "einsum",
    CRASH,
    "Paddle cannot run it on distributed tensors",
    "Write it with matmul.",
    with_no_rule=True,
)
@hazard(
    "instance_norm_grad",
    CRASH,
    "its rule expects statistics of another shape, even on replicated tensors",
    "Use group_norm with a group for each channel.",
)
def _always(execution: OpExecution) -> bool:
    return True


@hazard(
    "matmul bmm",
    WRONG,
    "its operands shard the contracted dimension by different mesh axes, and a static program "
    "shards it by one but sums over both",
    "Use the same mesh axis for both.",
)
def _summed_twice(execution: OpExecution) -> object:
    return dict(execution["out"].before.partial).keys() - {
        *execution["x"].after.axes,
        *execution["y"].after.axes,
    }


@hazard(
    "one_hot pad expand take_along_axis embedding_grad",
    WRONG,
    "a dimension is sharded by several mesh axes, and its rule sees only one",
    "Shard each dimension by one mesh axis.",
)
def _stacked(execution: OpExecution) -> bool:
    return execution.dynamic and any(
        len(axes) > 1 for port in execution.operands for axes in port.before.dims
    )
