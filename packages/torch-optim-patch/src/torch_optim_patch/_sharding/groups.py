"""What an optimizer holds: its parameters, and other optimizers."""

from typing import Any

from torch.optim import Optimizer


def params_of(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def param_positions(optimizer: Any) -> dict[Any, tuple[int, int]]:
    """Each parameter's group, and its index there."""
    groups = enumerate(optimizer.param_groups)
    return {param: (i, j) for i, group in groups for j, param in enumerate(group["params"])}


def nested_optimizers(optimizer: Any) -> list[Any]:
    """The optimizer, and those that it wraps at any depth."""
    found = [optimizer]
    for outer in found:
        found += [
            it for it in vars(outer).values() if isinstance(it, Optimizer) and it not in found
        ]
    return found
