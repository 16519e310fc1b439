"""Ops whose every output element depends on the matching input elements alone."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from paddle_spmd._inference.description import WHOLE, Description
from paddle_spmd._inference.policy import ELEMENTWISE, EVEN, Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import along, broadcast, expect, factors
from paddle_spmd._sharding import Shape


@rule(
    """
    abs acos acosh asin asinh atan atanh bernoulli bitwise_not cast ceil celu clip cos cosh digamma
    elementwise_unary elu empty_like erf erfinv exp expm1 fill floor full_like gelu hardshrink
    hardsigmoid hardswish hardtanh leaky_relu lgamma log log10 log1p log2
    logical_not logit logsigmoid mish poisson pow reciprocal relu relu6 round rsqrt selu sigmoid
    sign silu sin sinh softplus softshrink softsign sqrt square stanh swish tan tanh tanh_shrink
    thresholded_relu trunc
    """,
    EVEN,
)
def unary(x: Shape, /, *_: object) -> Description:
    return along(x, ())


@rule("assign conj share_data", EVEN)
def identity(x: Shape, /, *_: object) -> Description:
    return along(x, (), linear=[[0]])


@rule("scale", EVEN)
def scale(x: Shape, /, scale: object = 1.0, bias: object = 0.0, *_: object) -> Description:
    """A partial sum passes only with no bias, which would be added once on each device."""
    return along(x, (), linear=[[0]] if bias == 0 else [])


@rule("dropout", EVEN, backward=replace(EVEN, heeds=[0]))
def dropout(x: Shape, /, *_: object) -> Description:
    """The outputs are the result and its mask."""
    return along(x, (), outputs=2)


def _broadcasting(linear: Sequence[Collection[int]] = (), **shapes: Shape) -> Description:
    inputs, output = broadcast(**shapes)
    return Description(inputs, [output], linear=linear)


@rule(
    """
    atan2 bitwise_and bitwise_or bitwise_xor elementwise_binary elementwise_pow equal floor_divide
    fmax fmin greater_equal greater_than heaviside less_equal less_than logical_and
    logical_or logical_xor maximum minimum not_equal remainder trunc_divide
    """,
    ELEMENTWISE,
)
def binary(x: Shape, y: Shape, /, *_: object) -> Description:
    return _broadcasting(x=x, y=y)


@rule("add elementwise_add subtract", ELEMENTWISE)
def add(x: Shape, y: Shape, /, *_: object) -> Description:
    return _broadcasting([[0, 1]], x=x, y=y)


@rule("multiply", replace(ELEMENTWISE, passes=True))
@rule("elementwise_mul", ELEMENTWISE)
def multiply(x: Shape, y: Shape, /, *_: object) -> Description:
    return _broadcasting([[0], [1]], x=x, y=y)


@rule("divide elementwise_div", ELEMENTWISE)
def divide(x: Shape, y: Shape, /, *_: object) -> Description:
    return _broadcasting([[0]], x=x, y=y)


@rule("where", Policy(heeds=[0, 1]))
def where(condition: Shape, x: Shape, y: Shape, /) -> Description:
    return _broadcasting([[1, 2]], condition=condition, x=x, y=y)


@rule("add_n", Policy(passes=True))
def add_n(inputs: Sequence[Shape], /) -> Description:
    if not inputs:
        raise ValueError("inputs is empty")
    for index, shape in enumerate(inputs):
        expect(f"inputs[{index}]", shape, inputs[0])
    dims = factors(inputs[0])
    return Description([dims] * len(inputs), [dims], linear=[range(len(inputs))])


@rule("fused_dropout_add")
def fused_dropout_add(x: Shape, y: Shape, /, *_: object) -> Description:
    """The outputs are the result and the generator's state."""
    inputs, output = broadcast(x=x, y=y)
    return Description(inputs, [output, [WHOLE]])


@rule("swiglu", ELEMENTWISE)
def swiglu(x: Shape, y: Shape, /) -> Description:
    """Without `y`, the halves of the last dimension of `x` are the gate and the value."""
    if y or not x:
        expect("y", y, x)
        return _broadcasting([[1]], x=x, y=y)
    if x[-1] > 0 and x[-1] % 2:
        raise ValueError(f"without y, x {list(x)} needs an even last size")
    return Description([factors(x), []], [factors(x)], whole=[len(x) - 1])
