"""Moves between replicated and sharded values, with the gradients that the moves need."""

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
        return reduce_from_ranks(gradient.clone(), context.communicator)


class _Gather(PyLayer):
    @staticmethod
    def forward(context: Any, x: Tensor, communicator: Communicator) -> Tensor:
        context.communicator = communicator
        return communicator.all_gather(x, axis=-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return scatter_to_ranks(gradient, context.communicator).clone()


@unified
def copy_to_ranks(x: Tensor, communicator: Communicator) -> Tensor:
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
def reduce_from_ranks(x: Tensor, communicator: Communicator) -> Tensor:
    """The sum over the ranks. It is in place, so its gradient passes straight through."""
    communicator.all_reduce(x)
    if not x.stop_gradient and paddle.in_dynamic_mode():
        # Each rank makes a different use of the gradient, which matters if that is differentiated.
        x.register_hook(lambda gradient: copy_to_ranks(gradient, communicator))
    return x


@unified
def scatter_to_ranks(x: Tensor, communicator: Communicator) -> Tensor:
    """This rank's block of a replicated value's last dimension."""
    return copy_to_ranks(x, communicator).split(communicator.size, axis=-1)[communicator.rank]


@unified
def gather_from_ranks(x: Tensor, communicator: Communicator) -> Tensor:
    """The ranks' blocks, joined along the last dimension."""
    if not _needs_gradient(x):
        return communicator.all_gather(x, axis=-1)
    if paddle.in_dynamic_mode():
        whole: Tensor = _Gather.apply(x, communicator)  # type: ignore[no-untyped-call]
        return whole
    blocks = communicator.all_gather(x, axis=-1).split(communicator.size, axis=-1)
    blocks[communicator.rank] = x
    return paddle.concat(blocks, axis=-1)


def _needs_gradient(x: Tensor) -> bool:
    return not x.stop_gradient and paddle.is_grad_enabled()
