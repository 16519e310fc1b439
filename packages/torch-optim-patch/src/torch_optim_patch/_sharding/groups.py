"""Lists an optimizer's parameters, and the optimizers that it wraps."""

from typing import Any

from torch.optim import Optimizer


def params_of(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def param_positions(optimizer: Any) -> dict[Any, tuple[int, int]]:
    """Map each parameter to the index of its group and its index within that group."""
    groups = enumerate(optimizer.param_groups)
    return {param: (i, j) for i, group in groups for j, param in enumerate(group["params"])}


def nested_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizer, followed by the optimizers that it wraps at any depth."""
    found = [optimizer]
    for outer in found:
        found += [
            value
            for value in vars(outer).values()
            if isinstance(value, Optimizer) and value not in found
        ]
    return found
