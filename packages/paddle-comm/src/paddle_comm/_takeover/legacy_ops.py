"""Gives Paddle's legacy eager ops their ring, which they look up only on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from paddle import _C_ops, _legacy_C_ops

from paddle_comm._backends import bridge

_COLLECTIVES = [
    *("all_gather", "all_reduce", "all_reduce_", "all_to_all", "barrier", "broadcast"),
    *("broadcast_", "c_softmax_with_cross_entropy", "mp_allreduce_sum", "mp_allreduce_sum_"),
    *("p_recv", "p_send", "partial_allgather", "partial_allgather_", "partial_recv"),
    *("partial_send", "reduce", "reduce_", "reduce_scatter"),
]
# These also communicate in their backward pass, which only the current form of the op can.
_EXPERT_OPS = ["global_gather", "global_scatter"]


def install() -> None:
    for name in _COLLECTIVES:
        setattr(_legacy_C_ops, name, partial(_run_on_ring, getattr(_legacy_C_ops, name)))
    for name in _EXPERT_OPS:
        setattr(_legacy_C_ops, name, partial(_run_current_form, getattr(_C_ops, name)))


def _ring_id(arguments: tuple[Any, ...]) -> Any:
    """A legacy op takes its tensors, and then each attribute's name and value."""
    names = [value if isinstance(value, str) else None for value in arguments]
    return arguments[names.index("ring_id") + 1] if "ring_id" in names else 0


def _run_on_ring(op: Callable[..., Any], *arguments: Any) -> Any:
    bridge.load().select_ring(_ring_id(arguments))
    return op(*arguments)


def _run_current_form(op: Callable[..., Any], *arguments: Any) -> Any:
    tokens, local_count, global_count = arguments[:3]
    return op(tokens, local_count, global_count, _ring_id(arguments))
