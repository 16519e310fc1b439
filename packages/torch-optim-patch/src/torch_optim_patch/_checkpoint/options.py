"""Matches saved parameter groups to an optimizer's, and recognizes another optimizer's options."""

import inspect
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._state.fields import Entry, is_blank

# What torch and its schedulers add to the groups of any optimizer.
_OF_ANY_OPTIMIZER = frozenset(
    {"params", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr"}
    | {"base_momentum", "max_momentum"}
)


def merged_groups(optimizer: Any, state_dict: Any) -> list[Entry]:
    """Check that the saved groups fit the optimizer's, and return their merged options."""
    if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
        found = list(state_dict)[:3] if isinstance(state_dict, Mapping) else type(state_dict)
        raise OptimizerStateError(
            f"an optimizer's state dict has 'state' and 'param_groups', and this has {found}. "
            "Load a flattened one through set_optimizer_state_dict."
        )
    own_groups, saved_groups = optimizer.param_groups, state_dict["param_groups"]
    own_sizes = [len(group["params"]) for group in own_groups]
    saved_sizes = [len(group["params"]) for group in saved_groups]
    if saved_sizes != own_sizes:
        raise OptimizerStateError(
            f"the state dict has groups of {saved_sizes} parameters, and the optimizer of "
            f"{own_sizes}."
        )
    merged = []
    for own, saved in zip(own_groups, saved_groups, strict=True):
        # An option that was not saved keeps its value. A blank one is left for a step to add.
        group = {
            key: value for key, value in (own | saved).items() if key in own or not is_blank(value)
        }
        for key, value in own.items():
            if isinstance(value, Tensor) and isinstance(group[key], Tensor):
                group[key] = group[key].to(value.device)
        merged.append(group)
    return merged


def check_same_optimizer(
    optimizer: Any, own: Collection[str], saved: Collection[str], unexpected_state: list[str]
) -> None:
    """Raise if a group was saved by another kind of optimizer.

    A checkpoint does not name its optimizer. Another version of the same one lacks some options or
    has more, but not both, and keeps the same state.

    Args:
        optimizer: The optimizer that loads.
        own: The options that its group has, or will get from a step.
        saved: The options that were saved.
        unexpected_state: The keys of the saved state that the optimizer would not keep.
    """
    options = set(saved) - _OF_ANY_OPTIMIZER
    if not options:
        return
    defaults = set(getattr(optimizer, "defaults", ())).intersection(own)
    lacking, foreign = sorted(defaults - options), sorted(options - set(own))
    name = type(optimizer).__name__
    evidence = [
        f"{words} {keys[:4]}"
        for words, keys in [
            ("lacks the options", lacking),
            ("has the options", foreign),
            ("has the state", unexpected_state),
        ]
        if keys
    ]
    if len(evidence) > 1 or (evidence and _is_of_a_torch_sibling(optimizer, defaults, options)):
        raise OptimizerStateError(
            f"the state dict {' and '.join(evidence)}, unlike {name}'s, so another optimizer saved "
            "it. Resume with that optimizer, or load only the model."
        )


def _is_of_a_torch_sibling(optimizer: Any, defaults: set[str], options: set[str]) -> bool:
    """Return whether the options are exactly those of another of torch's optimizers.

    Some of them keep the same state, as Adam and RAdam do.
    """
    arguments = _torch_arguments()
    if type(optimizer) not in arguments:
        return False
    known = options.intersection(frozenset().union(*arguments.values()))
    return known not in (defaults, arguments[type(optimizer)]) and known in arguments.values()


@cache
def _torch_arguments() -> dict[type, frozenset[str]]:
    return {
        cls: frozenset(inspect.signature(cls).parameters) - {"params"}
        for cls in vars(torch.optim).values()
        if isinstance(cls, type) and torch.optim.Optimizer in cls.__mro__[1:]
    }
