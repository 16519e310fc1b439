"""Holds every use of Paddle's private API, so that an upgrade affects only this file."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import paddle
from paddle import Tensor


def _find(owner: object, name: str) -> Any:
    try:
        return attrgetter(name)(owner)
    except AttributeError as error:
        raise ImportError(
            f"Paddle {paddle.__version__} has no {name}. Upgrade paddle-comm."
        ) from error


bump_inplace_version: Callable[[Tensor], None] = _find(paddle, "Tensor._bump_inplace_version")
"""Tell autograd that a tensor changed, so that a backward pass that saved it raises."""

is_initialized: Callable[[Tensor], bool] = _find(paddle, "Tensor._is_initialized")
"""Return whether a tensor has memory. It has none if it is empty, or was made under `LazyGuard`."""

allocate: Callable[[list[int], Any, Any], Tensor] = _find(paddle, "_C_ops.empty")
"""Call `paddle.empty(shape, dtype, place)`, without the 6 µs that it spends on its arguments."""

global_store: Callable[[], Any] = _find(paddle, "base.core.create_or_get_global_tcp_store")
"""Return the key-value store that rank 0 holds for the whole job."""


def is_lazy() -> bool:
    """Return whether a `LazyGuard` is active."""
    return bool(_find(paddle, "nn.initializer.lazy_init.lazy_init_helper")().state)


def is_traced(function: object) -> bool:
    """Return whether `to_static` has cached a graph, which would ignore later changes to layers."""
    kind = _find(paddle, "jit.dy2static.program_translator.ASTStaticFunction")
    return isinstance(function, kind) and function.get_traced_count() > 0


def check_before_export(check: Callable[[Any], None]) -> None:
    """Have `jit.save` and `save_inference_model` call `check(program)` before they prune it."""
    module = _find(paddle, "static.pir_io")
    prune = _find(paddle, "static.pir_io.pir_prune_with_input")

    def checked(program: Any, *arguments: Any) -> Any:
        check(program)
        return prune(program, *arguments)

    module.pir_prune_with_input = checked


def embedding_option(layer: paddle.nn.Embedding, name: str) -> Any:
    """Return the value that the embedding's constructor was given for the argument `name`."""
    return _find(layer, f"_{name}")
