"""Fast, checked tensor-parallel collectives for Paddle.

`enable` makes it the backend of unedited Paddle programs, and `Communicator` runs collectives
directly. `paddle_comm.nn` has tensor-parallel layers, and `paddle_comm.communication` has
FastDeploy's functions.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paddle_comm import _frameworks
from paddle_comm._errors import CommError

if TYPE_CHECKING:
    from paddle_comm._communicator import Communicator
    from paddle_comm._takeover.enable import enable

__all__ = ["CommError", "Communicator", "enable"]

_MODULE_OF = {"Communicator": "_communicator", "enable": "_takeover.enable"}
_SUBMODULES = ("communication", "nn")


def __getattr__(name: str) -> Any:
    # Paddle is imported on first use, so that the command starts quickly and can explain how to
    # install Paddle.
    if name in _MODULE_OF:
        _frameworks.require("paddle")
        return getattr(import_module(f"paddle_comm.{_MODULE_OF[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"paddle_comm.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
