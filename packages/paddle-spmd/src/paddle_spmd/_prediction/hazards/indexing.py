"""Ops that read or write by an index."""

from paddle_spmd._prediction.context import Idiom
from paddle_spmd._prediction.execution import Site
from paddle_spmd._prediction.hazards.registry import (
    CRASH,
    WRONG,
    cut,
    hazard,
)


@hazard(
    "scatter scatter_nd_add",
    WRONG,
    "the updates are sharded by row, and Paddle adds up every rank's whole result",
    "Replicate the index and the updates.",
)
def _scattered_twice(site: Site) -> object:
    return cut(site["index"], slice(1)) or cut(site["updates"], slice(1))


@hazard("scatter_nd_add", CRASH, "its rule mishandles sharded updates", "Replicate the updates.")
def _sharded_updates(site: Site) -> object:
    return cut(site["updates"], slice(1, None))


@hazard(
    "embedding gather_nd",
    CRASH,
    "the index and the rows that it picks are cut by the same mesh axis, and the rule raises",
    "Use that mesh axis for only one of them.",
)
def _shared_axis(site: Site) -> object:
    if site.op.name == "embedding":
        return cut(site["x"]) & cut(site["weight"], slice(1, None))
    index = site["index"]
    return cut(index, slice(-1)) & cut(site["x"], slice(index.value.shape[-1], None))


@hazard(
    "gather_nd",
    WRONG,
    "it looks like x[index], which in dynamic mode reads a gathered x with a shard's strides",
    "Call paddle.index_select or paddle.gather.",
)
def _subscript(site: Site) -> object:
    """A cut of the first dimension leaves the strides as they are."""
    x = site["x"]
    return site.is_idiom(Idiom.SUBSCRIPT) and cut(x) - {*x.before.dims[site.context.first]}


@hazard(
    "index_put",
    WRONG,
    "if this is x[index] = value, dynamic mode writes outside the shard of x",
    "Replicate x. A call of paddle.index_put itself is safe.",
)
def _subscript_assignment(site: Site) -> object:
    is_masked_fill = site["indices"].value.dtype == "bool" and site["value"].value.shape in (
        (),
        (1,),
    )
    return site.is_idiom(Idiom.SUBSCRIPT) and not is_masked_fill and cut(site["x"])


@hazard(
    "*",
    CRASH,
    "a tensor stands for a number, a shape or a slice's bound, and dynamic mode cannot read a "
    "distributed one",
    "Pass Python numbers: x.shape and not paddle.shape(x), or the tensor's item().",
)
def _tensor_argument(site: Site) -> bool:
    return site.is_idiom(Idiom.TENSOR_ARGUMENT)


@hazard(
    "cross_entropy_with_softmax",
    CRASH,
    "the classes are sharded, which the rule takes only for hard labels on the last axis",
    "Leave the classes whole.",
)
def _sharded_classes(site: Site) -> object:
    logits, axis = site["input"], site.setting("axis")
    is_last = axis in (-1, len(logits.value.shape) - 1)
    return logits.before.dims[axis] and (site.setting("soft_label") or not is_last)
