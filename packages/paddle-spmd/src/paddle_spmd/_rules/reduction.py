"""Ops that reduce some dimensions to one value."""

from dataclasses import replace
from math import inf
from typing import SupportsInt

from paddle_spmd._inference.description import WHOLE, Description
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import AxisList, factors, resolve_all
from paddle_spmd._sharding import Reduction, Shape

_KINDS = tuple(Reduction)


def _reduce(
    kind: Reduction | None, x: Shape, axis: AxisList | None, keepdim: bool, *, linear: bool = False
) -> Description:
    """An empty `axis` means all axes. A `kind` of None means that shards cannot be combined."""
    axes = resolve_all(axis, len(x)) or range(len(x))
    output = [WHOLE if dim in axes else dim for dim in range(len(x)) if keepdim or dim not in axes]
    if kind is None:
        return Description([factors(x)], [output], whole=axes)
    return Description(
        [factors(x)], [output], dict.fromkeys(axes, kind), linear=[[0]] if linear else []
    )


@rule("reduce_base")
def reduce_base(
    x: Shape, /, axis: AxisList = (), keepdim: bool = False, reduce_type: SupportsInt = 0
) -> Description:
    """`reduce_type` is a position in `Reduction`, which has Paddle's order."""
    if int(reduce_type) not in range(len(_KINDS)):
        raise ValueError(f"reduce_type must be from 0 to {len(_KINDS) - 1}, not {reduce_type}")
    kind = _KINDS[int(reduce_type)]
    return _reduce(kind, x, axis, keepdim, linear=kind in (Reduction.SUM, Reduction.AVG))


def _register(names: str, kind: Reduction | None, *, linear: bool = False) -> None:
    @rule(names)
    def reduce(
        x: Shape, /, axis: AxisList = (), keepdim: bool = False, reduce_all: bool = False
    ) -> Description:
        return _reduce(kind, x, () if reduce_all else axis, keepdim, linear=linear)


_register("sum reduce_sum", Reduction.SUM, linear=True)
_register("mean mean_all", Reduction.AVG, linear=True)
_register("max reduce_max amax", Reduction.MAX)
_register("min amin", Reduction.MIN)
_register("prod", Reduction.PRODUCT)
_register("any", Reduction.ANY)
_register("all", Reduction.ALL)
_register("logsumexp", None)


@rule("frobenius_norm")
def frobenius_norm(
    x: Shape, /, axis: AxisList = (), keep_dim: bool = False, reduce_all: bool = False
) -> Description:
    return _reduce(None, x, () if reduce_all else axis, keep_dim)


@rule("squared_l2_norm")
def squared_l2_norm(
    x: Shape, /, axis: AxisList | None = None, keepdim: bool = False
) -> Description:
    """The op returns a vector of one element. Only Paddle's registered rule takes axes."""
    op = _reduce(Reduction.SUM, x, axis, keepdim)
    return replace(op, outputs=[[WHOLE]]) if axis is None else op


@rule("p_norm")
def p_norm(
    x: Shape,
    /,
    porder: float = 2.0,
    axis: int = -1,
    epsilon: float = 1e-12,
    keepdim: bool = False,
    asvector: bool = False,
) -> Description:
    """Only the orders that take no root can be combined across shards."""
    kinds = {0: Reduction.SUM, 1: Reduction.SUM, inf: Reduction.MAX, -inf: Reduction.MIN}
    return _reduce(kinds.get(porder), x, () if asvector else axis, keepdim)


@rule("argmax argmin")
def argmax(
    x: Shape, /, axis: int = -1, keepdims: bool = False, flatten: bool = False, *_: object
) -> Description:
    return _reduce(None, x, () if flatten else axis, keepdims)
