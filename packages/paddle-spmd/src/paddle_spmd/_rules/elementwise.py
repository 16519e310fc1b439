"""Ops whose every output element depends on the matching input elements alone."""

from paddle_spmd._description import Description
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import broadcast, factors
from paddle_spmd._sharding import Shape


@rule(
    """
    abs acos acosh asin asinh assign atan atanh bernoulli bitwise_not cast ceil celu clip conj cos
    cosh digamma elementwise_unary elu empty_like erf erfinv exp expm1 fill floor full_like gelu
    hardshrink hardsigmoid hardswish hardtanh leaky_relu lgamma log log10 log1p log2 logical_not
    logit logsigmoid mish poisson pow reciprocal relu relu6 round rsqrt scale selu sigmoid sign silu
    sin sinh softplus softshrink softsign sqrt square stanh swish tan tanh tanh_shrink
    thresholded_relu trunc
    """
)
def unary(x: Shape, /, *_: object) -> Description:
    return Description([factors(x)], [factors(x)])


@rule(
    """
    add bitwise_and bitwise_or bitwise_xor divide elementwise_add elementwise_binary elementwise_div
    elementwise_mul elementwise_pow equal floor_divide fmax fmin greater_equal greater_than
    heaviside less_equal less_than logical_and logical_or logical_xor maximum minimum multiply
    not_equal remainder subtract trunc_divide
    """
)
def binary(x: Shape, y: Shape, /) -> Description:
    inputs, output = broadcast([x, y])
    return Description(inputs, [output])


@rule("where")
def where(condition: Shape, x: Shape, y: Shape, /) -> Description:
    inputs, output = broadcast([condition, x, y])
    return Description(inputs, [output])


@rule("dropout")
def dropout(x: Shape, /, *_: object) -> Description:
    """Gives the result and its mask."""
    return Description([factors(x)], [factors(x)] * 2)
