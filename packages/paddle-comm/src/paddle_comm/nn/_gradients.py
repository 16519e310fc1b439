"""Moves between replicated and sharded values, with the gradients that the moves need.

A sum over the ranks needs nothing here: it is in place, so its gradient passes straight through.
"""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.jit.marker import unified

from paddle_comm._communicator import Communicator
from paddle_comm._static import transform_gradient


class _SumGradient(PyLayer):
    @staticmethod
    def forward(context: Any, x: Tensor, communicator: Communicator) -> Tensor:
        context.communicator = communicator
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.communicator.all_reduce(gradient.clone())


@unified
def fan_out(x: Tensor, communicator: Communicator) -> Tensor:
    """A replicated value, of which each rank is about to make a different use."""
    if communicator.size == 1 or not _needs_gradient(x):
        return x
    result: Tensor
    if paddle.in_dynamic_mode():
        result = _SumGradient.apply(x, communicator)  # type: ignore[no-untyped-call]
    else:
        result = transform_gradient(x, communicator.all_reduce)
    return result


@unified
def split_columns(x: Tensor, communicator: Communicator) -> Tensor:
    """This rank's block of a replicated value's last dimension."""
    return fan_out(x, communicator).split(communicator.size, axis=-1)[communicator.rank]


@unified
def gather_columns(x: Tensor, communicator: Communicator) -> Tensor:
    """The ranks' blocks, joined along the last dimension."""
    whole = communicator.all_gather(x, axis=-1)
    if not _needs_gradient(x):
        return whole
    blocks = whole.split(communicator.size, axis=-1)
    blocks[communicator.rank] = x
    return paddle.concat(blocks, axis=-1)


def _needs_gradient(x: Tensor) -> bool:
    return not x.stop_gradient and paddle.is_grad_enabled()
