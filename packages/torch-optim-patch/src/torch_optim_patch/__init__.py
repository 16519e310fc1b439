"""Optimizers that step, save, resume and reshard correctly under FSDP2.

Start with `enable`, or with `patch` for one optimizer. `LoadPlanner` reads checkpoints that were
saved without the patch, and `register_adapter` teaches it about another optimizer.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from torch_optim_patch import _frameworks

_frameworks.require("torch")

# Pickles from version 0.1.0 name modules that have since moved.
__path__.append(str(Path(__file__).with_name("_pickle_compat")))

if TYPE_CHECKING:
    from torch_optim_patch._adapters import register_adapter
    from torch_optim_patch._adapters.base import Adapter
    from torch_optim_patch._errors import OptimizerStateError
    from torch_optim_patch._nemo import patch_flashoptim_uneven_shard_support
    from torch_optim_patch._patch import enable, patch
    from torch_optim_patch._planner import LoadPlanner
    from torch_optim_patch._state.quantization import BlockFormat, Quantized

__all__ = [
    "Adapter",
    "BlockFormat",
    "LoadPlanner",
    "OptimizerStateError",
    "Quantized",
    "enable",
    "patch",
    "patch_flashoptim_uneven_shard_support",
    "register_adapter",
]

# Each name is imported at its first use, so that the command's help does not import torch.
_MODULES = {
    "Adapter": "_adapters.base",
    "BlockFormat": "_state.quantization",
    "LoadPlanner": "_planner",
    "OptimizerStateError": "_errors",
    "Quantized": "_state.quantization",
    "enable": "_patch",
    "patch": "_patch",
    "patch_flashoptim_uneven_shard_support": "_nemo",
    "register_adapter": "_adapters",
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
