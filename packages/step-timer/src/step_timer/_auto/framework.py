"""The interface through which the tracker uses torch or Paddle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Framework:
    """One framework's classes and queries. Pickled probes refer to this class by name."""

    tensor: type
    module: type
    optimizer: type
    is_tracing: Callable[[], bool]
    """Whether a compiler is tracing the caller's code instead of running it."""
    has_grad: Callable[[], bool]
    find_model: Callable[[], None] = lambda: None
    after_gradients: Callable[[Any, Callable[[], None]], Any] | None = None
    """It is set under DDP, takes a loss and an action, and returns a hook's handle or None."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out this process's hooks when cloudpickle copies a class that has probes."""
        return Framework, (self.tensor, self.module, self.optimizer, self.is_tracing, self.has_grad)
