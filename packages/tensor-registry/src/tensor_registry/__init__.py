"""Find every tensor of a PyTorch model; digest, compare and copy it exactly."""

from tensor_registry._copy import copy
from tensor_registry._digest import digest
from tensor_registry._errors import RegistryError
from tensor_registry._registry import Registry, scan

__all__ = ["Registry", "RegistryError", "copy", "digest", "scan"]
