"""Every use of a private name of Paddle."""

from collections.abc import Callable

import paddle

try:
    note_write: Callable[[paddle.Tensor], None] = paddle.Tensor._bump_inplace_version  # type: ignore[attr-defined]
    """Tell autograd that a tensor changed, so that a backward pass that saved it raises."""
except AttributeError as error:
    raise ImportError(
        f"Paddle {paddle.__version__} has no Tensor._bump_inplace_version. Upgrade paddle-comm."
    ) from error
