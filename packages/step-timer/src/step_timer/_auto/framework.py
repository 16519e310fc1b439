"""What the tracker needs to know of torch or Paddle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Framework:
    tensor: type
    module: type
    optimizer: type
    is_tracing: Callable[[], bool]
    """Whether a compiler is reading the caller's code, and not running it."""
    has_grad: Callable[[], bool]
    find_model: Callable[[], None] = lambda: None
    after_gradients: Callable[[Any, Callable[[], None]], Any] | None = None
    """With DDP: takes a loss and an action, and gives a hook's handle or None."""

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle takes a script's class with its probes. The search for the model stays."""
        return Framework, (self.tensor, self.module, self.optimizer, self.is_tracing, self.has_grad)
