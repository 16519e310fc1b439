"""Makes `paddle.grad` return whole gradients. It skips the hooks of the tensors it is asked for."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_comm._private import wrap
from paddle_comm.nn._checks import replicas


def install() -> None:
    wrap(paddle.grad, _complete_gradients)


def _complete_gradients(
    grad: Callable[..., list[Any]], outputs: Any, inputs: Any, *arguments: Any, **options: Any
) -> list[Any]:
    gradients = grad(outputs, inputs, *arguments, **options)
    for i, leaf in enumerate(inputs if isinstance(inputs, list | tuple) else [inputs]):
        is_watchable = isinstance(gradients[i], Tensor) and leaf.is_leaf and not leaf.stop_gradient
        if is_watchable and (watch := replicas.watches.get(replicas.address_of(leaf))):
            gradients[i] = watch.complete(gradients[i])
    return gradients
