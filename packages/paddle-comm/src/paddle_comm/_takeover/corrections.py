"""Mends the parts of fleet whose result would differ from the serial one."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_comm._takeover.patching import View, module, wrap


def install() -> None:
    ops, utilities = module("fleet.layers.mpu.mp_ops"), module("fleet.utils.hybrid_parallel_util")
    wrap(utilities.broadcast_input_data, _broadcast_inputs)
    wrap(ops.c_split_eager.backward, _join_split_gradient)
    wrap(ops._c_lookup_table, _look_up)

    optimizer = module("fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer")
    sharding = module("fleet.meta_parallel.sharding.group_sharded_utils")
    for clip in optimizer.HybridParallelClipGrad, sharding.GroupShardedClipGrad:
        wrap(clip._dygraph_clip, _clip)


def _broadcast_inputs(_: object, topology: Any, /, *inputs: Any, **keywords: Any) -> Any:
    """Paddle's refuses a CPU, and would read the new values of a slice with its old strides."""
    group = topology.get_model_parallel_group()
    for tensor in filter(paddle.is_tensor, paddle.utils.flatten([inputs, keywords])):
        values = tensor.detach().contiguous() if group.rank == 0 else paddle.empty_like(tensor)
        dist.broadcast(values, group.ranks[0], group)
        if group.rank > 0:
            tensor.get_tensor()._share_data_with(values.get_tensor())
    return inputs, keywords


def _join_split_gradient(_: object, context: Any, gradient: Tensor) -> Any:
    """The forward pass splits the last axis, and Paddle's backward pass joins the first."""
    return module("fleet.layers.mpu.mp_ops")._c_concat(gradient, context.group)


def _look_up(look_up: Callable[..., Any], table: Tensor, *arguments: Any, **options: Any) -> Any:
    """A CPU has a bfloat16 kernel for the serial embedding, but none for the parallel one."""
    if table.dtype != paddle.bfloat16:
        return look_up(table, *arguments, **options)
    return look_up(table.astype("float32"), *arguments, **options).astype(table.dtype)


def _clip(clip: Callable[..., Any], owner: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """Paddle leaves float64 gradients out of the global norm.

    So it gets each one's norm in the gradient's place, as a float32 of one element. What happens
    to that element is then done to the gradient.
    """
    stand_ins, replaced = [], []
    for parameter, gradient in pairs:
        if gradient is None or gradient.dtype != paddle.float64:
            stand_ins.append((parameter, gradient))
        else:
            norm = gradient.square().sum().sqrt().astype("float32").reshape([1])
            stand_ins.append((View(parameter, dtype=paddle.float32), norm))
            replaced.append((gradient, norm.item(), norm))
    clip(owner, stand_ins)
    for gradient, before, after in replaced:
        if before:
            gradient.scale_(after.item() / before)
    return pairs
