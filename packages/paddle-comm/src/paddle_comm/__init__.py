"""Fast, checked tensor-parallel collectives for Paddle.

`Communicator` runs the collectives. `paddle_comm.nn` has tensor-parallel layers, and
`paddle_comm.communication` has FastDeploy's functions.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paddle_comm import _frameworks
from paddle_comm._errors import CommError

if TYPE_CHECKING:
    from paddle_comm._communicator import Communicator

__all__ = ["CommError", "Communicator"]

_SUBMODULES = ("communication", "nn")


def __getattr__(name: str) -> Any:
    # Paddle is imported on first use, so that the command starts quickly and can explain how to
    # install Paddle.
    if name == "Communicator":
        _frameworks.require("paddle")
        return import_module("paddle_comm._communicator").Communicator
    if name in _SUBMODULES:
        return import_module(f"paddle_comm.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
