"""Reductions, and ops that normalize by one."""

from collections.abc import Sequence

from paddle_spmd._description import WHOLE, Description, Factor
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import factors, resolve, resolve_all
from paddle_spmd._sharding import Reduction, Shape

Axes = int | Sequence[int]


def _reduce(kind: Reduction, x: Shape, axis: Axes, keepdim: bool) -> Description:
    axes = resolve_all(axis, len(x)) or range(len(x))
    output = [WHOLE if dim in axes else dim for dim in range(len(x)) if keepdim or dim not in axes]
    # A mean of means needs equal shards, and an empty shard has no maximum.
    even: dict[Factor, int] = {} if kind is Reduction.SUM or not x else {a: x[a] for a in axes}
    return Description([factors(x)], [output], reduced=dict.fromkeys(axes, kind), even=even)


@rule("sum reduce_sum")
def total(x: Shape, /, axis: Axes = (), keepdim: bool = False) -> Description:
    return _reduce(Reduction.SUM, x, axis, keepdim)


@rule("mean")
def mean(x: Shape, /, axis: Axes = (), keepdim: bool = False) -> Description:
    return _reduce(Reduction.AVG, x, axis, keepdim)


@rule("max reduce_max amax")
def largest(x: Shape, /, axis: Axes = (), keepdim: bool = False) -> Description:
    return _reduce(Reduction.MAX, x, axis, keepdim)


@rule("min amin")
def smallest(x: Shape, /, axis: Axes = (), keepdim: bool = False) -> Description:
    return _reduce(Reduction.MIN, x, axis, keepdim)


@rule("softmax log_softmax")
def softmax(x: Shape, /, axis: int = -1) -> Description:
    return Description([factors(x)], [factors(x)], whole=[resolve(axis, len(x))])


@rule("layer_norm")
def layer_norm(
    x: Shape, scale: Shape, bias: Shape, /, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> Description:
    """Gives the result, and each row's mean and variance."""
    begin = resolve(begin_norm_axis, len(x))
    inputs = [factors(x), [WHOLE] * len(scale), [WHOLE] * len(bias)]
    rows = factors(x[:begin])
    return Description(inputs, [factors(x), rows, rows], whole=range(begin, len(x)))
