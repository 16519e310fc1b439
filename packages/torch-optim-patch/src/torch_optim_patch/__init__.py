"""Optimizers that step, save, resume and reshard correctly under FSDP2."""

from torch_optim_patch import _frameworks

_frameworks.require("torch")

from torch_optim_patch._adapters import register_adapter
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._nemo import patch_flashoptim_uneven_shard_support
from torch_optim_patch._patch import patch
from torch_optim_patch._planner import LoadPlanner
from torch_optim_patch._state.quantization import BlockFormat, Quantized

__all__ = [
    "Adapter",
    "BlockFormat",
    "LoadPlanner",
    "OptimizerStateError",
    "Quantized",
    "patch",
    "patch_flashoptim_uneven_shard_support",
    "register_adapter",
]
