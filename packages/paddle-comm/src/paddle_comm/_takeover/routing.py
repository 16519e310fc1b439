"""The routing ops of Paddle's `MoELayer`, which have no CPU kernels.

A token's choice is the index of an expert among those of all ranks, or -1 if the token is dropped.
"""

import numpy as np
import paddle
from paddle import Tensor
from paddle.incubate.distributed.models.moe import moe_layer

from paddle_comm._private import wrap
from paddle_comm._takeover.patching import module


def install() -> None:
    ops = module("models.moe.utils")
    wrap(ops._number_count, _count_choices)
    wrap(ops._assign_pos, _order_by_expert)
    wrap(ops._limit_by_capacity, _limit_counts)
    wrap(ops._prune_gate_by_capacity, _drop_overflow)
    wrap(ops._random_routing, _drop_weak_seconds)
    wrap(module("utils.nccl_utils").check_nccl_version_for_p2p, lambda _: None)
    wrap(moe_layer._local_gather, _add_rows)


def _count_choices(_: object, numbers: Tensor, upper_range: int) -> Tensor:
    choices = numbers.numpy().ravel()
    return paddle.to_tensor(np.bincount(choices[choices >= 0], minlength=upper_range))


def _order_by_expert(_: object, x: Tensor, cum_count: Tensor) -> Tensor:
    choices = x.numpy().ravel()
    return paddle.to_tensor(np.argsort(choices, kind="stable")[np.count_nonzero(choices < 0) :])


def _limit_counts(_: object, expert_count: Tensor, capacity: Tensor, n_worker: int) -> Tensor:
    """The ranks take up each expert's capacity in their order."""
    totals = np.minimum(expert_count.numpy().reshape(n_worker, -1).cumsum(0), capacity.numpy())
    return paddle.to_tensor(np.diff(totals, axis=0, prepend=0).reshape(expert_count.shape))


def _drop_overflow(
    _: object, gate_idx: Tensor, expert_count: Tensor, n_expert: int, n_worker: int
) -> Tensor:
    choices = gate_idx.numpy().flatten()
    for expert, count in enumerate(expert_count.numpy().ravel()):
        choices[np.flatnonzero(choices == expert)[count:]] = -1
    return paddle.to_tensor(choices.reshape(gate_idx.shape))


def _drop_weak_seconds(
    _: object, topk_idx: Tensor, topk_value: Tensor, prob: Tensor, topk: int = 2
) -> Tensor:
    if topk != 2:
        raise ValueError(f"random routing needs topk=2, not {topk}")
    choices = topk_idx.numpy().copy()
    choices[2 * topk_value.numpy()[:, 1] < prob.numpy(), 1] = -1
    return paddle.to_tensor(choices)


def _add_rows(
    _: object, inp: Tensor, pos: Tensor, out_batch_size: int, maybe_overlap: bool = True
) -> Tensor:
    """Paddle's overwrites, so a token with two experts gets the gradient of only one."""
    zeros = paddle.zeros([out_batch_size, inp.shape[-1]], inp.dtype)
    return paddle.index_add(zeros, pos, 0, inp) if len(pos) else zeros
