"""Finds an optimizer's adapter. Libraries are known by name, so none is imported here."""

from typing import Any

from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._adapters.bitsandbytes import Bitsandbytes
from torch_optim_patch._adapters.flashoptim import Flashoptim
from torch_optim_patch._adapters.prodigy import Prodigy
from torch_optim_patch._adapters.torchao import Torchao


class TorchElementwise(Adapter):
    """One of torch's own, whose state does not depend on the parameter's size."""

    separately = True


class PerTensor(Adapter):
    """It looks across each tensor, and never across two."""

    stepping = "whole"
    separately = True


# Not Rprop, which cannot step on torch 2.7's DTensors: the rehearsal finds that out.
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop SGD"
_BUILT_IN: dict[tuple[str, str], type[Adapter]] = {
    **{("torch", name): TorchElementwise for name in _ELEMENTWISE.split()},
    ("torch", "Adafactor"): PerTensor,
    ("torch", "Muon"): PerTensor,
    ("bitsandbytes", "Optimizer8bit"): Bitsandbytes,
    ("flashoptim", "FlashOptimizer"): Flashoptim,
    ("prodigyopt", "Prodigy"): Prodigy,
    ("torchao", "_AdamBase"): Torchao,
}
_registered: dict[type, type[Adapter]] = {}


def register_adapter(optimizer_class: type, adapter: type[Adapter]) -> None:
    """Make later calls of `patch` use `adapter` for this class and its subclasses."""
    if not isinstance(optimizer_class, type):
        raise TypeError(f"give the optimizer's class, not a {type(optimizer_class).__name__}")
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise TypeError(f"the adapter must be a subclass of Adapter, not {adapter!r}")
    if adapter.stepping not in ("distributed", "local", "whole"):
        raise ValueError(f"stepping is 'distributed', 'local' or 'whole', not {adapter.stepping!r}")
    _registered[optimizer_class] = adapter


def find_adapter(optimizer: Any) -> tuple[Adapter | None, set[str]]:
    """Also gives the names that subclasses, which the adapter does not know, have defined."""
    classes = type(optimizer).__mro__
    for depth, cls in enumerate(classes):
        if adapter := _registered.get(cls):
            return adapter(optimizer), {name for it in classes[:depth] for name in vars(it)}
        if adapter := _BUILT_IN.get((_library(cls), cls.__name__)):
            foreign = [it for it in classes[:depth] if _library(it) != _library(cls)]
            return adapter(optimizer), {name for it in foreign for name in _overrides(it, cls)}
    return None, set()


def _library(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _overrides(cls: type, base: type) -> list[str]:
    # torch copies an inherited `step` into the subclass when it adds the hooks.
    return [name for name, value in vars(cls).items() if _library(value) != _library(base)]
