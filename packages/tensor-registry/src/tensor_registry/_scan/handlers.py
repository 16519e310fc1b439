"""User-registered handlers for types whose state the walk cannot read."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tensor_registry._errors import RegistryError

T = TypeVar("T")


class Handler(NamedTuple):
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object] | None


_HANDLERS: dict[int, tuple[type, Handler]] = {}  # keyed by id: hashing can run a metaclass's code


def register_handler(
    cls: type[T], read: Callable[[T], object], write: Callable[[T, Any], object] | None = None
) -> None:
    """Define how to read and write the state of a type that `scan` cannot see into.

    The handler replaces whatever a scan would otherwise find in instances of `cls` and its
    subclasses. Register it in every process that scans such an object.

    Args:
        cls: The type. A later registration for the same type replaces an earlier one.
        read: Returns an instance's state: a tensor, a container of tensors and floats, or None.
        write: Takes the instance and that state, after a copy has filled the state in. Omit it
            if `read` returns views of the instance's own memory.

    Raises:
        RegistryError: `cls` is not a class, or `read` or `write` is not callable.

    Example:
        ```python
        import torch
        import tensor_registry

        tensor_registry.register_handler(
            torch.Generator, torch.Generator.get_state, torch.Generator.set_state
        )
        source, target = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
        tensor_registry.copy([source], [target])
        print(target.initial_seed())  # 1
        ```
    """
    if not (isinstance(cls, type) and callable(read) and (write is None or callable(write))):
        raise RegistryError(
            "register_handler takes a class, a function that reads an instance's state, and "
            "optionally one that writes it back."
        )
    _HANDLERS[id(cls)] = cls, Handler(read, write)


def handler_for(cls: type) -> Handler | None:
    """Return the handler of the class or of its nearest base that has one."""
    if not _HANDLERS:
        return None
    return next((_HANDLERS[id(base)][1] for base in cls.__mro__ if id(base) in _HANDLERS), None)
