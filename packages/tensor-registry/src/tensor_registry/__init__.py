"""Find every tensor of a PyTorch model; digest, compare and copy it exactly."""

from tensor_registry import _frameworks

_frameworks.require("torch")

from tensor_registry._copy import copy
from tensor_registry._diff import Difference, diff
from tensor_registry._digest import digest
from tensor_registry._errors import RegistryError
from tensor_registry._files.saving import load, save
from tensor_registry._metadata.manifest import Manifest, TensorInfo
from tensor_registry._network.broadcast import broadcast
from tensor_registry._network.client import Transfer, pull
from tensor_registry._network.server import Server, serve
from tensor_registry._registry import Registry, scan
from tensor_registry._scan.handlers import register_handler

__all__ = [
    "Difference",
    "Manifest",
    "Registry",
    "RegistryError",
    "Server",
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
