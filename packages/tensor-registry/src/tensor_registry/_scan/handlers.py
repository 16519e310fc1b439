"""Users' ways into types that the walk cannot read."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tensor_registry._errors import RegistryError

T = TypeVar("T")


class Handler(NamedTuple):
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object] | None


_HANDLERS: dict[int, tuple[type, Handler]] = {}  # by id, since hashing runs a metaclass's code


def register_handler(
    cls: type[T], read: Callable[[T], object], write: Callable[[T, Any], object] | None = None
) -> None:
    """Say where the state of `cls` and its subclasses is, in place of what a scan would find.

    For example, `register_handler(torch.Generator, Generator.get_state, Generator.set_state)`.

    Args:
        cls: The type. A later registration replaces an earlier one.
        read: Gives an object's state: a tensor, a container of tensors and floats, or None.
        write: Takes the object and that state, after a copy has filled it in. Not needed when
            `read` gives views of the object's own memory.
    """
    if not (isinstance(cls, type) and callable(read) and (write is None or callable(write))):
        raise RegistryError(
            "register_handler takes a class, a function that reads an instance's state, and "
            "optionally one that writes it back."
        )
    _HANDLERS[id(cls)] = cls, Handler(read, write)


def handler_for(cls: type) -> Handler | None:
    if not _HANDLERS:
        return None
    return next((_HANDLERS[id(base)][1] for base in cls.__mro__ if id(base) in _HANDLERS), None)
