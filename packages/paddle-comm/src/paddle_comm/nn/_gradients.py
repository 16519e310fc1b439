"""Differentiable conversions between replicated, sharded and partial values.

The four functions correspond to Megatron's copy, reduce, scatter and gather mappings.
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
    """Return a replicated value that each rank will use differently. Its gradient is summed."""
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
    """Sum partial values over the ranks, in place. The gradient passes straight through."""
    communicator.all_reduce(x)
    if not x.stop_gradient and paddle.in_dynamic_mode():
        # Each rank uses the gradient differently, which matters for second-order gradients.
        x.register_hook(lambda gradient: copy_to_ranks(gradient, communicator))
    return x


@unified
def scatter_to_ranks(x: Tensor, communicator: Communicator) -> Tensor:
    """Return this rank's shard of a replicated value's last dimension."""
    return copy_to_ranks(x, communicator).split(communicator.size, axis=-1)[communicator.rank]


@unified
def gather_from_ranks(x: Tensor, communicator: Communicator) -> Tensor:
    """Concatenate the ranks' shards along the last dimension."""
    if not _needs_gradient(x):
        return communicator.all_gather(x, axis=-1)
    if paddle.in_dynamic_mode():
        full: Tensor = _Gather.apply(x, communicator)  # type: ignore[no-untyped-call]
        return full
    # In a graph, the gathered tensor has no gradient, so put `x` itself in this rank's place.
    shards = communicator.all_gather(x, axis=-1).split(communicator.size, axis=-1)
    shards[communicator.rank] = x
    return paddle.concat(shards, axis=-1)


def _needs_gradient(x: Tensor) -> bool:
    return not x.stop_gradient and paddle.is_grad_enabled()
