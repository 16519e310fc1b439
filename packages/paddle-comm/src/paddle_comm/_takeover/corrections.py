"""Mends the parts of Paddle's Python whose result would differ from the serial one."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import PipelineLayer, PipelineParallel
from paddle.distributed.fleet.utils import hybrid_parallel_util, tensor_fusion_helper

from paddle_comm._private import wrap
from paddle_comm._takeover.patching import View, module

_OPTIMIZER_ROLE = int(module("fleet.meta_optimizers.common").OpRole.Optimize)


def install() -> None:
    wrap(hybrid_parallel_util.broadcast_input_data, _broadcast_inputs)
    wrap(mp_ops.c_split_eager.backward, _join_split_gradient)
    wrap(mp_ops._c_identity, _copy_to_ranks)
    wrap(mp_ops._c_split, _split_over_ranks)
    wrap(PipelineLayer._synchronize_shared_weights, _mark_tied_weights)
    wrap(PipelineParallel._broadcast_final_loss, _broadcast_losses)
    wrap(dist.ProcessMesh.get_rank_by_dim_and_process_id, _find_coordinate)
    wrap(module("passes.auto_parallel_gradient_merge")._pir_append_scale_op, _average_merged)

    wrap(tensor_fusion_helper.FusedCommBuffer._record_addr, _mark_fused_gradients)
    EagerParamBase.clear_gradient = _clear_gradient  # type: ignore[method-assign, assignment]

    optimizer = module("fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer")
    sharding = module("fleet.meta_parallel.sharding.group_sharded_utils")
    for clip in optimizer.HybridParallelClipGrad, sharding.GroupShardedClipGrad:
        wrap(clip._dygraph_clip, _clip)


def _broadcast_inputs(_: object, topology: Any, /, *inputs: Any, **keywords: Any) -> Any:
    """Paddle's refuses a CPU, and would read the new values of a slice with its old strides."""
    group = topology.get_model_parallel_group()
    leaves = paddle.utils.flatten([inputs, keywords])
    for tensor in (leaf for leaf in leaves if isinstance(leaf, Tensor)):
        values = tensor.detach().contiguous() if group.rank == 0 else paddle.empty_like(tensor)
        dist.broadcast(values, group.ranks[0], group)
        if group.rank > 0:
            tensor.get_tensor()._share_data_with(values.get_tensor())
    return inputs, keywords


def _join_split_gradient(_: object, context: Any, gradient: Tensor) -> Any:
    """The forward pass splits the last axis, and Paddle's backward pass joins the first."""
    return mp_ops._c_concat(gradient, context.group)


def _copy_to_ranks(
    copy: Callable[..., Any], tensor: Any, group: Any = None, *arguments: Any, **options: Any
) -> Any:
    """In a graph, `c_identity` has no backward pass, so the layers before it get no gradient."""
    if not paddle.framework.in_pir_mode() or tensor.stop_gradient:
        return copy(tensor, group, *arguments, **options)
    return paddle.static.nn.static_pylayer(
        lambda x: copy(x, group), [tensor], lambda dy: mp_ops._mp_allreduce(dy, group=group)
    )


def _split_over_ranks(split: Callable[..., Any], tensor: Any, group: Any = None) -> Any:
    """A graph has no `c_split`."""
    if not paddle.framework.in_pir_mode():
        return split(tensor, group)
    group = group or dist.get_group()
    return paddle.split(mp_ops._c_identity(tensor, group), group.nranks, -1)[group.rank]


def _mark_tied_weights(synchronize: Callable[..., None], layers: Any) -> None:
    """Paddle means to count a tied weight once in the global norm, but its test never matches."""
    synchronize(layers)
    for tie in layers.shared_comm.values():
        for name in tie["weight_attr"]:
            getattr(tie["layer"], name).is_firstly_shared = layers.global_rank == min(tie["ranks"])


def _broadcast_losses(
    broadcast: Callable[..., Any], pipeline: Any, return_micro_batch_loss: bool = False
) -> Any:
    """Paddle's earlier stages take any loss that is not float32 for float16."""
    group, source = pipeline.pp_group, pipeline._hcg.get_rank_from_stage(pipeline.num_stages - 1)
    is_last = pipeline.is_pipeline_last_stage(ignore_virtual=True)
    dtypes = [[each[0].dtype.name for each in pipeline.total_loss] if is_last else None]
    dist.broadcast_object_list(dtypes, source, group)
    if is_last:
        return broadcast(pipeline, return_micro_batch_loss)
    shape = [pipeline.accumulate_steps if return_micro_batch_loss else 1]
    losses = [paddle.empty(shape, name.lower()) for name in dtypes[0] or []]
    for loss in losses:
        dist.broadcast(paddle.empty([], "int64"), source, group)  # whether it is float32
        dist.broadcast(loss, source, group)
    return losses[0] if len(losses) == 1 else losses


def _find_coordinate(find: Callable[..., int], mesh: Any, dim: Any, process_id: int) -> int:
    """Paddle converts an array to an `int` here, which NumPy 2.4 refuses."""
    if process_id not in mesh.process_ids or not isinstance(dim, int | str):
        return find(mesh, dim, process_id)
    axis = dim if isinstance(dim, int) else mesh.dim_names.index(dim)
    return int(np.argwhere(mesh.mesh == process_id)[0, axis])


def _average_merged(_: object, program: Any, pairs: list[tuple[Any, Any]], steps: int) -> None:
    """Paddle divides a sum of gradients after clipping it, or, for most optimizers, many times."""
    ops, scale_in_place = program.global_block().ops, vars(paddle._C_ops)["scale_"]
    for _parameter, total in pairs:
        users = {op.id() for op in total.all_used_ops() if op.op_role == _OPTIMIZER_ROLE}
        first_user = next(op for op in ops if op.id() in users)
        paddle.pir.set_insertion_point(first_user)
        scale = scale_in_place(total, 1 / steps, 0.0, False).get_defining_op()
        scale.op_role = scale.operand_source(1).get_defining_op().op_role = _OPTIMIZER_ROLE
    paddle.pir.set_insertion_point_to_block_end(program.global_block())


def _mark_fused_gradients(record: Callable[..., None], buffer: Any) -> None:
    record(buffer)
    for parameter in buffer.params:
        parameter._has_fused_gradient = not buffer.use_main_grad


def _clear_gradient(parameter: Any, set_to_zero: bool = True) -> None:
    """After Paddle's, the next gradient replaces the old one, and so leaves its fused buffer."""
    if set_to_zero and getattr(parameter, "_has_fused_gradient", False):
        parameter._zero_grads()
    else:
        Tensor.clear_gradient(parameter, set_to_zero)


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
