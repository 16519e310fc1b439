"""Differentiable conversions between replicated, sharded and partial values.

The four functions correspond to Megatron's copy, reduce, scatter and gather mappings.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.jit.marker import unified

from paddle_comm._communicator import Communicator
from paddle_comm._static import transform_gradient
from paddle_comm.nn._layout import Layout

GradientCheck = Callable[[Tensor], None] | None


class CopyToRanks(PyLayer):
    @staticmethod
    def forward(context: Any, x: Tensor, sum_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        context.sum_gradient = sum_gradient
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.sum_gradient(gradient)


class ReduceFromRanks(PyLayer):
    @staticmethod
    def forward(context: Any, x: Tensor, communicator: Communicator, check: GradientCheck) -> Any:
        context.communicator, context.check = communicator, check
        return communicator.all_reduce(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        if context.check:
            context.check(gradient)
        # Each rank uses the gradient differently, which matters for second-order gradients.
        return copy_to_ranks(gradient, context.communicator)


class GatherFromRanks(PyLayer):
    @staticmethod
    def forward(context: Any, x: Tensor, communicator: Communicator, check: GradientCheck) -> Any:
        context.communicator, context.check = communicator, check
        return communicator.all_gather(x, axis=-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        if context.check:
            context.check(gradient)
        return scatter_to_ranks(gradient, context.communicator).clone()


@unified
def copy_to_ranks(x: Tensor, communicator: Communicator) -> Tensor:
    """Return a replicated value that each rank will use differently. Its gradient is summed."""
    if communicator.size == 1 or not needs_gradient(x):
        return x
    return _copy(x, lambda gradient: reduce_from_ranks(gradient.clone(), communicator))


@unified
def copy_shared_heads(parameter: Tensor, layout: Layout) -> Tensor:
    """Return a shard whose replicated heads get their gradient from all the ranks that use them."""
    return _copy(parameter, layout.sum_shared) if needs_gradient(parameter) else parameter


def _copy(x: Tensor, sum_gradient: Callable[[Tensor], Tensor]) -> Tensor:
    apply: Any = CopyToRanks.apply if paddle.in_dynamic_mode() else transform_gradient
    result: Tensor = apply(x, sum_gradient)
    return result


@unified
def reduce_from_ranks(x: Tensor, communicator: Communicator, check: GradientCheck = None) -> Tensor:
    """Sum partial values over the ranks, in place. The gradient passes straight through."""
    if x.stop_gradient or not paddle.in_dynamic_mode():
        return communicator.all_reduce(x)
    total: Tensor = ReduceFromRanks.apply(x, communicator, check)  # type: ignore[no-untyped-call]
    return total


@unified
def scatter_to_ranks(x: Tensor, communicator: Communicator) -> Tensor:
    """Return this rank's shard of a replicated value's last dimension."""
    return copy_to_ranks(x, communicator).split(communicator.size, axis=-1)[communicator.rank]


@unified
def gather_from_ranks(x: Tensor, communicator: Communicator, check: GradientCheck = None) -> Tensor:
    """Concatenate the ranks' shards along the last dimension."""
    if not needs_gradient(x):
        return communicator.all_gather(x, axis=-1)
    if paddle.in_dynamic_mode():
        full: Tensor = GatherFromRanks.apply(x, communicator, check)  # type: ignore[no-untyped-call]
        return full
    # In a graph, the gathered tensor has no gradient, so put `x` itself in this rank's place.
    shards = communicator.all_gather(x, axis=-1).split(communicator.size, axis=-1)
    shards[communicator.rank] = x
    return paddle.concat(shards, axis=-1)


def needs_gradient(x: Tensor) -> bool:
    return not x.stop_gradient and paddle.is_grad_enabled()
