"""Creates and shards parameters, and finds the communicator that a group's layers share."""

from functools import cache, partial
from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_comm._communicator import Communicator
from paddle_comm._groups import model_parallel_group
from paddle_comm._private import is_initialized, lazy_initializer, set_lazy_shape
from paddle_comm.nn._layout import Layout, set_layout

GroupLike = Group | Communicator | None

_communicator_of_group = cache(Communicator)


def communicator_for(mp_group: GroupLike) -> Communicator:
    """Return the communicator that a group's layers share. The first call creates it."""
    if isinstance(mp_group, Communicator):
        return mp_group
    return _communicator_of_group(model_parallel_group() if mp_group is None else mp_group)


def check_divisible(name: str, length: int, communicator: Communicator) -> None:
    if length % communicator.size:
        raise ValueError(
            f"{name} is {length}, which the {communicator.size} ranks cannot divide evenly. Pad "
            "it, or use another number of ranks."
        )


def check_one_per_rank(name: str, length: int, communicator: Communicator) -> None:
    if length < communicator.size:
        raise ValueError(f"{name} is {length}, which is fewer than the {communicator.size} ranks")


def create_shard(
    layer: Any, shape: list[int], layout: Layout, *, attr: Any = None, is_bias: bool = False
) -> Any:
    """Create this rank's shard of a parameter whose full shape is `shape`."""
    shard_shape = layout.shard_shape(shape)
    # Initializing the full parameter reproduces the serial layer's values. If ranks with one seed
    # initialized only their shards, all shards would be equal.
    first_shape = shape if paddle.in_dynamic_mode() else shard_shape
    parameter = layer.create_parameter(first_shape, attr, is_bias=is_bias)
    if list(parameter.shape) not in (shape, shard_shape):  # As in fleet, `attr` may assign either.
        raise ValueError(
            f"weight_attr gave the shape {list(parameter.shape)}. Give the full weight, {shape}, "
            f"or this rank's shard, {shard_shape}."
        )
    shard_parameter(parameter, layout)
    return parameter


def shard_parameter(parameter: Any, layout: Layout) -> None:
    """Shard a full parameter in place, so that it keeps its name, its settings and its ties."""
    set_layout(parameter, layout)
    shard_shape = layout.shard_shape(parameter.shape)
    if list(parameter.shape) == shard_shape:
        return
    if is_initialized(parameter):
        parameter.data = layout.take(parameter.detach())
        return
    set_lazy_shape(parameter, shard_shape)
    if initialize := lazy_initializer(parameter):
        parameter.set_init_func(partial(_initialize_shard, initialize, layout))


def _initialize_shard(initialize: Any, layout: Layout, parameter: Any, block: None) -> None:
    if is_initialized(parameter):
        parameter.data = paddle.empty(layout.full_shape(parameter.shape), parameter.dtype)
    else:
        set_lazy_shape(parameter, layout.full_shape(parameter.shape))
    initialize(parameter, block)
    shard_parameter(parameter, layout)


def set_bias(layer: Any, bias: Any) -> None:
    """Register a layer's bias as a parameter, even if it is None.

    Otherwise, `to_static` fails on a model that has layers of one class with and without a bias.
    """
    vars(layer).pop("bias", None)
    layer.add_parameter("bias", bias)
