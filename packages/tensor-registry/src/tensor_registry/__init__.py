"""Find every tensor of a PyTorch model; digest, compare and copy it exactly.

`scan` lists a model's state, including what `state_dict` misses. `digest` and `diff` compare that
state. `copy`, `save` and `load`, `serve` and `pull`, and `broadcast` copy it and verify the result.
`Publisher` and `Subscriber` send a sharded trainer's weights to inference replicas.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from tensor_registry import _frameworks

_frameworks.require("torch")

# Pickles from 0.1.0 name modules that have since moved. This folder forwards those paths.
__path__.append(str(Path(__file__).with_name("_pickle_compat")))

__all__ = [
    "Difference",
    "Manifest",
    "Publisher",
    "Registry",
    "RegistryError",
    "RegistryWarning",
    "Server",
    "Subscriber",
    "TensorInfo",
    "Transfer",
    "broadcast",
    "copy",
    "diff",
    "digest",
    "load",
    "pull",
    "register_handler",
    "save",
    "scan",
    "serve",
]

# Each name is imported on first use, so that `tensor-registry --help` does not import torch.
_MODULE_OF = {
    "Difference": "_diff",
    "Manifest": "_metadata.manifest",
    "Publisher": "_sync.publisher",
    "Registry": "_registry",
    "RegistryError": "_errors",
    "RegistryWarning": "_errors",
    "Server": "_network.server",
    "Subscriber": "_sync.subscriber",
    "TensorInfo": "_metadata.manifest",
    "Transfer": "_network.client",
    "broadcast": "_network.broadcast",
    "copy": "_copy",
    "diff": "_diff",
    "digest": "_digest",
    "load": "_files.saving",
    "pull": "_network.client",
    "register_handler": "_scan.handlers",
    "save": "_files.saving",
    "scan": "_registry",
    "serve": "_network.server",
}

if TYPE_CHECKING:
    from tensor_registry._copy import copy
    from tensor_registry._diff import Difference, diff
    from tensor_registry._digest import digest
    from tensor_registry._errors import RegistryError, RegistryWarning
    from tensor_registry._files.saving import load, save
    from tensor_registry._metadata.manifest import Manifest, TensorInfo
    from tensor_registry._network.broadcast import broadcast
    from tensor_registry._network.client import Transfer, pull
    from tensor_registry._network.server import Server, serve
    from tensor_registry._registry import Registry, scan
    from tensor_registry._scan.handlers import register_handler
    from tensor_registry._sync.publisher import Publisher
    from tensor_registry._sync.subscriber import Subscriber
else:  # a type checker that saw `__getattr__` would accept any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
