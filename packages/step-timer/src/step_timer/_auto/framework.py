"""The interface through which the tracker uses torch or Paddle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from step_timer._events.stack import GRAPH, PARAMETER


@dataclass(slots=True)
class Framework:
    """One framework's classes and queries. Pickled probes refer to this class by name."""

    tensor: type
    module: type
    optimizer: type
    is_tracing: Callable[[], bool]
    """Whether a compiler is tracing the caller's code instead of running it."""
    has_grad: Callable[[], bool]
    find_model: Callable[[bool], None] = lambda _: None
    """It takes whether a forward pass has just gone unseen."""
    on_training: Callable[[], None] = lambda: None
    """It is called once, at the first backward pass or update."""
    after_gradients: Callable[[Any, Callable[[], None]], Any] | None = None
    """Under data parallelism, it takes a loss and an action, and returns a handle or None."""

    def role_of(self, value: Any) -> str | None:
        """Tell whether a value is a parameter, or another tensor of the autograd graph."""
        if not issubclass(type(value), self.tensor):
            return None
        is_paddle = hasattr(self.tensor, "stop_gradient")
        if value.stop_gradient if is_paddle else not value.requires_grad:
            return None
        return PARAMETER if value.is_leaf else GRAPH

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out this process's hooks when cloudpickle copies a class that has probes."""
        return Framework, (self.tensor, self.module, self.optimizer, self.is_tracing, self.has_grad)
