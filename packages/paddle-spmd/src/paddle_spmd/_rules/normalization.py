"""Ops that normalize by statistics of their input."""

from math import prod

from paddle_spmd._inference.description import WHOLE, Description, Dim
from paddle_spmd._inference.policy import STACKING, Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import (
    along,
    channels_last,
    expect,
    expect_at_least,
    factors,
    resolve,
    unsharded,
)
from paddle_spmd._sharding import Shape


@rule("softmax log_softmax", STACKING)
def softmax(x: Shape, /, axis: int = -1) -> Description:
    return along(x, [resolve(axis, len(x))])


@rule("layer_norm", Policy(late=True))
def layer_norm(
    x: Shape, scale: Shape, bias: Shape, /, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> Description:
    """The outputs are the result, and each row's mean and variance."""
    begin = resolve(begin_norm_axis, len(x))
    width = prod(x[begin:]) if -1 not in x[begin:] else -1
    for name, shape in ("scale", scale), ("bias", bias):
        expect(name, shape, [width], x[begin:], [])
    inputs, rows = [factors(x), unsharded(scale), unsharded(bias)], factors(x[:begin])
    return Description(inputs, [factors(x), rows, rows], whole=range(begin, len(x)))


@rule("fused_rms_norm", Policy(late=True))
def rms_norm(x: Shape, scale: Shape, /, *_: object) -> Description:
    """The outputs are the result, and the inverse of each row's root mean square."""
    expect_at_least("x", x, 1)
    expect("scale", scale, x[-1:], [])
    return Description(
        [factors(x), unsharded(scale)], [factors(x), factors(x[:-1])], whole=[len(x) - 1]
    )


def _channel(x: Shape, data_format: str, **per_channel: Shape) -> tuple[int, list[list[Dim]]]:
    """Return the channel dimension of `x`, and the dimensions of the per-channel operands."""
    expect_at_least("x", x, 2)
    channel = len(x) - 1 if channels_last(data_format) else 1
    for name, shape in per_channel.items():
        expect(name, shape, [x[channel]], [])
    return channel, [[channel] if shape else [] for shape in per_channel.values()]


@rule("batch_norm", Policy(heeds=[0]))
def batch_norm(
    x: Shape,
    mean: Shape,
    variance: Shape,
    scale: Shape,
    bias: Shape,
    /,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Description:
    """The outputs are the result, the running and batch means and variances, and a workspace."""
    channel, vectors = _channel(
        x, data_format, mean=mean, variance=variance, scale=scale, bias=bias
    )
    others = set(range(len(x))) - {channel}
    uses_running_stats = use_global_stats or (is_test and not trainable_statistics)
    statistics: list[list[Dim]] = [[channel]] * 4
    outputs = [factors(x), *statistics, [WHOLE]]
    return Description(
        [factors(x), *vectors], outputs, whole=() if uses_running_stats else others, shunned=others
    )


@rule("instance_norm", Policy(heeds=[0]))
def instance_norm(x: Shape, scale: Shape, bias: Shape, /, *_: object) -> Description:
    """The outputs are the result, and a mean and variance for each sample and channel."""
    vectors = _channel(x, "NCHW", scale=scale, bias=bias)[1]
    outputs: list[list[Dim]] = [factors(x), [0, 1], [0, 1]]
    return Description([factors(x), *vectors], outputs, whole=range(2, len(x)), shunned=[1])


@rule("group_norm", Policy(heeds=[0]))
def group_norm(
    x: Shape,
    scale: Shape,
    bias: Shape,
    /,
    epsilon: float = 1e-5,
    groups: int = -1,
    data_format: str = "NCHW",
) -> Description:
    """The outputs are the result, and a mean and variance for each sample and group."""
    channel, vectors = _channel(x, data_format, scale=scale, bias=bias)
    if groups > 0 and max(x[channel], 0) % groups:
        raise ValueError(f"the {x[channel]} channels of x do not form {groups} equal groups")
    outputs = [factors(x), [0, WHOLE], [0, WHOLE]]
    return Description([factors(x), *vectors], outputs, whole=range(1, len(x)))
