"""Holds what is known about each optimizer library, and finds the adapter for an optimizer.

Libraries are recognized by name, so none is imported here.
"""

from typing import Any

from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._adapters.bitsandbytes import Bitsandbytes
from torch_optim_patch._adapters.flashoptim import Flashoptim
from torch_optim_patch._adapters.prodigy import Prodigy
from torch_optim_patch._adapters.torchao import Torchao


class TorchElementwise(Adapter):
    """An element-wise optimizer of torch's, whose state does not depend on a parameter's size."""

    separately = True


class PerTensor(Adapter):
    """An optimizer that reduces over each parameter, but never over two at once."""

    stepping = "whole"
    separately = True


class TorchMuon(PerTensor):
    """torch's Muon, whose matrix products are worth running on only one rank each."""

    zero_state = ("momentum_buffer",)
    """The keys of the state, which is tensors like the gradient that start as zeros."""


# Rprop is left to the dry run, because it cannot step on torch 2.7's DTensors.
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop SGD"
_BUILT_IN: dict[tuple[str, str], type[Adapter]] = {
    **{("torch", name): TorchElementwise for name in _ELEMENTWISE.split()},
    ("torch", "Adafactor"): PerTensor,
    ("torch", "Muon"): TorchMuon,
    ("bitsandbytes", "Optimizer8bit"): Bitsandbytes,
    ("flashoptim", "FlashOptimizer"): Flashoptim,
    ("prodigyopt", "Prodigy"): Prodigy,
    ("torchao", "_AdamBase"): Torchao,
}
_registered: dict[type, type[Adapter]] = {}


def register_adapter(optimizer_class: type, adapter: type[Adapter]) -> None:
    """Make later calls of `patch` use `adapter` for an optimizer class and its subclasses.

    The patch trusts the adapter, and skips the dry run that it gives an unknown optimizer. A
    registered adapter takes precedence over a built-in one for the same class.

    Args:
        optimizer_class: The optimizer's class.
        adapter: A subclass of `Adapter`.

    Raises:
        TypeError: `optimizer_class` is not a class, or `adapter` is not a subclass of `Adapter`.
        ValueError: The adapter's `stepping` is not "distributed", "local" or "whole".

    Example:
        ```python
        import torch
        from torch_optim_patch import Adapter, patch, register_adapter


        class NormalizedSGD(torch.optim.SGD):
            def step(self, closure=None):
                for group in self.param_groups:
                    for param in group["params"]:
                        param.grad /= param.grad.norm()
                super().step(closure)


        class PerTensor(Adapter):
            stepping = "whole"  # the norm needs the full gradient
            separately = True  # but only one parameter's at a time


        register_adapter(NormalizedSGD, PerTensor)
        optimizer = patch(NormalizedSGD(torch.nn.Linear(2, 2).parameters()))
        ```
    """
    if not isinstance(optimizer_class, type):
        raise TypeError(f"give the optimizer's class, not a {type(optimizer_class).__name__}")
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise TypeError(f"the adapter must be a subclass of Adapter, not {adapter!r}")
    if adapter.stepping not in ("distributed", "local", "whole"):
        raise ValueError(f"stepping is 'distributed', 'local' or 'whole', not {adapter.stepping!r}")
    _registered[optimizer_class] = adapter


def find_adapter(optimizer: Any) -> tuple[Adapter | None, set[str]]:
    """Return the optimizer's adapter, and the names defined by subclasses that it does not know."""
    classes = type(optimizer).__mro__
    for depth, cls in enumerate(classes):
        subclasses = classes[:depth]
        if adapter := _registered.get(cls):
            return adapter(optimizer), {name for sub in subclasses for name in vars(sub)}
        if adapter := _BUILT_IN.get((_library(cls), cls.__name__)):
            foreign = [sub for sub in subclasses if _library(sub) != _library(cls)]
            return adapter(optimizer), {name for sub in foreign for name in _overrides(sub, cls)}
    return None, set()


def _library(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _overrides(cls: type, base: type) -> list[str]:
    # torch copies an inherited `step` into the subclass when it adds the hooks.
    return [name for name, value in vars(cls).items() if _library(value) != _library(base)]
