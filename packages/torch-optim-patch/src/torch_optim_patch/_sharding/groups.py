"""Lists an optimizer's parameters, and the optimizers that it wraps."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from torch_optim_patch import _private

_CONTAINER_DEPTH = 3


def params_of(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def param_positions(optimizer: Any) -> dict[Any, tuple[int, int]]:
    """Map each parameter to the index of its group and its index within that group."""
    groups = enumerate(optimizer.param_groups)
    return {param: (i, j) for i, group in groups for j, param in enumerate(group["params"])}


def own_attributes(optimizer: Any) -> dict[str, Any]:
    """Return the attributes that neither torch nor the patch manages."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _private.MANAGED_ATTRIBUTES and not name.startswith(_private.HOOK_TABLES)
    }


def held_objects(optimizer: Any) -> Iterator[Any]:
    """Yield what the optimizer's own attributes hold, also within lists and dictionaries."""

    def leaves(value: Any, depth: int) -> Iterator[Any]:
        if not isinstance(value, Mapping | list | tuple | set):
            yield value
        elif depth > 0:
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from leaves(item, depth - 1)

    return leaves(own_attributes(optimizer), _CONTAINER_DEPTH)


def nested_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizer, followed by the optimizers that it holds at any depth."""
    found = [optimizer]
    for outer in found:
        for value in held_objects(outer):
            if isinstance(value, Optimizer) and not any(value is other for other in found):
                found.append(value)
    return found


def wrapped_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizers that step this one's parameters for it, or none if it is no wrapper.

    A wrapper holds optimizers that divide its parameters among them. They are returned in the order
    of those parameters.
    """
    held = {id(value): value for value in held_objects(optimizer) if isinstance(value, Optimizer)}
    inner = [
        value
        for value in held.values()
        if not any(other is optimizer for other in nested_optimizers(value))
    ]
    if not inner or not getattr(optimizer, "param_groups", None):
        return inner
    order = {id(param): i for i, param in enumerate(params_of(optimizer))}
    shares = [[id(param) for param in _all_params(value)] for value in inner]
    if sorted(key for share in shares for key in share) != sorted(order):
        return []
    firsts = [order[share[0]] if share else len(order) for share in shares]
    return [inner[i] for i in sorted(range(len(inner)), key=firsts.__getitem__)]


def innermost_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizers that do the work: the optimizer itself, unless it is a wrapper."""
    inner = wrapped_optimizers(optimizer)
    return [leaf for each in inner for leaf in innermost_optimizers(each)] or [optimizer]


def wrappers_of(optimizer: Any) -> list[Any]:
    """Return the wrappers between the optimizer, inclusive, and its innermost ones."""
    inner = wrapped_optimizers(optimizer)
    return [optimizer, *(each for one in inner for each in wrappers_of(one))] if inner else []


def _all_params(optimizer: Any) -> list[Any]:
    if getattr(optimizer, "param_groups", None):
        return params_of(optimizer)
    return [param for inner in wrapped_optimizers(optimizer) for param in _all_params(inner)]
