"""Ops that slide a window over an image. A spatial shard would need its neighbours' rows."""

from paddle_spmd._inference.description import WHOLE, Description, Dim
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import agree, channels_last, expect, unsharded
from paddle_spmd._sharding import Reduction, Shape


def _image(channel: Dim, data_format: str, ndim: int) -> list[Dim]:
    space = [WHOLE] * (ndim - 2)
    return ["n", *space, channel] if channels_last(data_format) else ["n", channel, *space]


def _convolve(
    ndim: int, x: Shape, filter: Shape, groups: int, data_format: str, *, transposed: bool = False
) -> Description:
    """The number of groups is an attribute, so grouped channels cannot be sharded."""
    expect("input", x, [-1] * ndim)
    expect("filter", filter, [-1] * ndim)
    before = _image("c", data_format, ndim)
    after = ["o" if dim == "c" else dim for dim in before]
    channels, taken = x[before.index("c")], filter[0] if transposed else filter[1]
    if groups < 2 and not transposed and taken > 0:  # Paddle's conv2d rule is not given groups
        groups = max(channels // taken, 1)
    if taken >= 0 and not agree(channels, taken if transposed else taken * groups):
        raise ValueError(f"input {list(x)} does not have the channels of filter {list(filter)}")
    window = [*("co" if transposed else "oc"), *unsharded(filter[2:])]
    return Description(
        [before, window],
        [after],
        {"c": Reduction.SUM},
        whole="co" if groups > 1 or channels != taken or taken < 0 else (),
        linear=[[0], [1]],
        shunned="c" if taken == 1 and not transposed else (),
    )


@rule("conv2d")
def conv2d(
    input: Shape,
    filter: Shape,
    /,
    strides: object = None,
    paddings: object = None,
    padding_algorithm: object = None,
    dilations: object = None,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Description:
    return _convolve(4, input, filter, groups, data_format)


def _register(name: str, ndim: int) -> None:
    @rule(name)
    def convolve(
        input: Shape,
        filter: Shape,
        /,
        strides: object = None,
        paddings: object = None,
        padding_algorithm: object = None,
        groups: int = 1,
        dilations: object = None,
        data_format: str = "NCHW",
    ) -> Description:
        return _convolve(ndim, input, filter, groups, data_format)


_register("conv3d", 5)
_register("depthwise_conv2d", 4)


@rule("conv2d_transpose")
def conv2d_transpose(
    x: Shape,
    filter: Shape,
    /,
    strides: object = None,
    paddings: object = None,
    output_padding: object = None,
    output_size: object = None,
    padding_algorithm: object = None,
    groups: int = 1,
    dilations: object = None,
    data_format: str = "NCHW",
) -> Description:
    return _convolve(4, x, filter, groups, data_format, transposed=True)


@rule("roi_align")
def roi_align(x: Shape, boxes: Shape, boxes_num: Shape, /, *_: object) -> Description:
    """`boxes_num` assigns boxes to images by position, so only the channels can be sharded."""
    expect("x", x, [-1] * 4)
    expect("boxes", boxes, [-1, 4])
    expect("boxes_num", boxes_num, x[:1], [])
    image = [WHOLE, "c", WHOLE, WHOLE]
    return Description([image, unsharded(boxes), unsharded(boxes_num)], [image], linear=[[0]])
