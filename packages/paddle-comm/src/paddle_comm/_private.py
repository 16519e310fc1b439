"""Every use of a private name of Paddle."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import paddle


def _find(owner: object, name: str) -> Any:
    try:
        return attrgetter(name)(owner)
    except AttributeError as error:
        raise ImportError(
            f"Paddle {paddle.__version__} has no {name}. Upgrade paddle-comm."
        ) from error


bump_inplace_version: Callable[[paddle.Tensor], None] = _find(
    paddle, "Tensor._bump_inplace_version"
)
"""Tell autograd that a tensor changed, so that a backward pass that saved it raises."""

is_initialized: Callable[[paddle.Tensor], bool] = _find(paddle, "Tensor._is_initialized")
"""False for an empty tensor, and for a parameter made under `LazyGuard`."""

allocate: Callable[[list[int], Any, Any], paddle.Tensor] = _find(paddle, "_C_ops.empty")
"""`paddle.empty(shape, dtype, place)`, without the 6 µs that it spends on its arguments."""


def is_lazy() -> bool:
    """Whether this is under `LazyGuard`."""
    return bool(_find(paddle, "nn.initializer.lazy_init.lazy_init_helper")().state)


def is_traced(function: object) -> bool:
    """Whether `to_static` holds a graph of it, which it reuses whatever becomes of the layers."""
    kind = _find(paddle, "jit.dy2static.program_translator.ASTStaticFunction")
    return isinstance(function, kind) and function.get_traced_count() > 0


def embedding_option(layer: paddle.nn.Embedding, name: str) -> Any:
    """The value of the constructor's argument `name`."""
    return _find(layer, f"_{name}")
