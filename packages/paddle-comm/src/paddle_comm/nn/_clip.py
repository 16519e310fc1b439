"""Clips gradients by the norm that the serial model's would have."""

from collections.abc import Iterable

import paddle
from paddle import Tensor

from paddle_comm.nn._layers import GroupLike, communicator_for


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, mp_group: GroupLike = None
) -> Tensor:
    """Scale the gradients in place, to a 2-norm of at most `max_norm`. Gives their norm before.

    Every rank calls this, and gets the same bits.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be a positive number, not {max_norm!r}")
    communicator = communicator_for(mp_group)
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    trained = [(it, it.grad) for it in listed if it.grad is not None]
    for parameter, gradient in trained:
        if not gradient.is_dense():
            raise TypeError(
                f"cannot clip the sparse gradient of {parameter.name}: use sparse=False"
            )
    with paddle.no_grad():
        squares = paddle.zeros([], paddle.float64)
        for parameter, gradient in trained:
            if communicator.rank == 0 or getattr(parameter, "is_distributed", False):
                wide = gradient if gradient.element_size() > 2 else gradient.astype(paddle.float32)
                squares += wide.square().sum().astype(paddle.float64)
        norm = communicator.all_reduce(squares).sqrt()
        scale = 1 / (norm / max_norm).clip(min=1.0)
        for _, gradient in trained:
            gradient.multiply_(scale.astype(gradient.dtype))
    return norm
