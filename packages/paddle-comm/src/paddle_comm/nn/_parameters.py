"""Creates and shards parameters, and finds the communicator that a group's layers share."""

from functools import cache
from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_comm._communicator import Communicator
from paddle_comm._groups import model_parallel_group
from paddle_comm._private import is_lazy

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


def shard_bounds(length: int, communicator: Communicator) -> tuple[int, int]:
    """Return the start and the end of this rank's shard of a dimension."""
    rank, size = communicator.rank, communicator.size
    return length * rank // size, length * (rank + 1) // size


def create_shard(
    layer: Any, shape: list[int], *, axis: int, attr: Any = None, is_bias: bool = False
) -> Any:
    """Create this rank's shard of a parameter whose full shape is `shape`."""
    start, stop = shard_bounds(shape[axis], layer.communicator)
    shard_shape = [*shape[:axis], stop - start, *shape[axis + 1 :]]
    # Initializing the full parameter reproduces the serial layer's values. If ranks with one seed
    # initialized only their shards, all shards would be equal.
    can_slice = paddle.in_dynamic_mode() and not is_lazy()
    parameter = layer.create_parameter(shape if can_slice else shard_shape, attr, is_bias=is_bias)
    if list(parameter.shape) == shard_shape:  # As in fleet, `attr` may also assign just the shard.
        _mark_distributed(parameter, axis, layer.communicator)
    elif list(parameter.shape) == shape:
        shard_parameter(parameter, axis, layer.communicator)
    else:
        raise ValueError(
            f"weight_attr gave the shape {list(parameter.shape)}. Give the full weight, {shape}, "
            f"or this rank's shard, {shard_shape}."
        )
    return parameter


def shard_parameter(parameter: Any, axis: int, communicator: Communicator) -> None:
    """Shard a full parameter in place, so that it keeps its name, its settings and its ties."""
    start, stop = shard_bounds(parameter.shape[axis], communicator)
    with paddle.no_grad():
        parameter.data = paddle.slice(parameter, [axis], [start], [stop]).clone()
    _mark_distributed(parameter, axis, communicator)


def set_bias(layer: Any, bias: Any) -> None:
    """Register a layer's bias as a parameter, even if it is None.

    Otherwise, `to_static` fails on a model that has layers of one class with and without a bias.
    """
    vars(layer).pop("bias", None)
    layer.add_parameter("bias", bias)


def _mark_distributed(parameter: Any, axis: int, communicator: Communicator) -> None:
    """Set the attributes that fleet's optimizers and checkpoints read."""
    parameter.is_distributed = communicator.size > 1
    if communicator.size > 1:
        parameter.split_axis = axis
