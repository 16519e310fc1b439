"""Hazards of convolutions, and of the norms that follow them."""

from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._prediction.hazards.registry import (
    CRASH,
    WRONG,
    hazard,
    sharding_axes,
)

_CONVOLUTIONS = "conv2d conv3d conv2d_transpose depthwise_conv2d"
_IGNORED_GROUPS = "its filters are sharded, and the rule ignores its groups"


@hazard(
    _CONVOLUTIONS,
    WRONG,
    "the image or the window is sharded, and Paddle exchanges no borders between the shards",
    "Shard the batch or the filters.",
)
def _no_halo(execution: OpExecution) -> object:
    image, window = execution.operands[:2]
    return sharding_axes(window, slice(2, None)) or sharding_axes(image, slice(2, None))


@hazard(
    _CONVOLUTIONS,
    WRONG,
    "the channels come last, and the rule ignores that layout",
    "Shard only the batch.",
)
def _channels_last(execution: OpExecution) -> object:
    image, window = execution.operands[:2]
    return execution.attribute_value("data_format").endswith("C") and (
        sharding_axes(window) or sharding_axes(image, slice(1, 2))
    )


@hazard("conv2d conv3d conv2d_transpose", WRONG, _IGNORED_GROUPS, "Shard only the batch.")
@hazard("depthwise_conv2d", CRASH, _IGNORED_GROUPS, "Shard only the batch.")
def _groups(execution: OpExecution) -> object:
    image, window = execution.operands[:2]
    return execution.attribute_value("groups") > 1 and sharding_axes(
        window, slice(2)
    ) - sharding_axes(image, slice(1))


@hazard(
    "conv2d conv3d conv2d_transpose",
    CRASH,
    "the input's channels and the filter's are not sharded alike, and the rule raises",
    "Shard both by the same mesh axis, or neither.",
)
def _unlike_channels(execution: OpExecution) -> bool:
    image, window = execution.operands[:2]
    input_channels = 0 if execution.op.name == "conv2d_transpose" else 1
    return image.before.dims[1] != window.before.dims[input_channels]


@hazard(
    "batch_norm instance_norm",
    CRASH,
    "the channels are sharded, and the rule leaves the scale replicated",
    "Leave the channels unsharded: do not shard the filters before it.",
)
def _whole_scale(execution: OpExecution) -> object:
    is_last = (execution.attribute_value("data_format") or "").endswith("C")
    return execution["x"].before.dims[-1 if is_last else 1]
