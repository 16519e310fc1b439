"""Finds the patch of an optimizer, and the optimizer that a state dict came from.

`dcp.load` sees only a state dict, which a trainer may have nested, flattened or moved to the CPU.
Its floats stay the same objects throughout. So one option of each group is replaced by an equal
float, its *tag*, which is later recognized by its identity. Nothing of that is stored.
"""

from collections.abc import Iterable
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer

from torch_optim_patch import _private
from torch_optim_patch._checkpoint.attributes import WrapperState
from torch_optim_patch._checkpoint.saver import Saver
from torch_optim_patch._swap.plan import Mode, StepPlan


class Installed(Protocol):
    """The patch of one optimizer."""

    optimizer: Any
    wrappers: dict[str, WrapperState]

    def plan(self) -> StepPlan: ...

    def saver(self) -> Saver | None: ...


class _Process:
    enabled_mode: Mode | None = None
    """What `enable` was given."""


process = _Process()
patches: WeakSet[Installed] = WeakSet()
_tags: WeakKeyDictionary[Installed, dict[tuple[int, str], float]] = WeakKeyDictionary()


def is_enabled() -> bool:
    return process.enabled_mode is not None


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")


def patch_of(optimizer: Any) -> Any:
    """Return the patch that the optimizer holds, if any."""
    attributes = vars(optimizer)
    # A pickle from version 0.1.0 has only the methods.
    earlier = getattr(attributes.get("state_dict"), "__self__", None)
    return attributes.get(_private.PATCH_ATTRIBUTE, earlier if earlier in patches else None)


def saver_of(optimizer: Any) -> Saver | None:
    """Return what saves the optimizer's state, unless that is left to torch. A collective."""
    installed: Installed | None = patch_of(optimizer)
    return installed.saver() if installed else None


def tag_groups(installed: Installed, groups: Iterable[dict[str, Any]]) -> None:
    """Tag the groups of a state dict as the optimizer's own, in order."""
    tags = _tags.setdefault(installed, {})
    for index, group in enumerate(groups):
        floats = [key for key, value in group.items() if type(value) is float]
        # The learning rate is the last choice, since each of its values needs a tag.
        if (key := min(floats, key=lambda key: key == "lr", default=None)) is not None:
            digits = group[key].hex()
            group[key] = tags.setdefault((index, digits), float.fromhex(digits))


def untag_groups(groups: Iterable[dict[str, Any]]) -> None:
    """Replace the tags that an optimizer has loaded, or its state would pass for another's."""
    tagged = owners_by_tag()
    for group in groups:
        group.update({k: float.fromhex(v.hex()) for k, v in group.items() if id(v) in tagged})


def owners_by_tag() -> dict[int, tuple[Installed, int]]:
    """Map the id of each tag to its patch, and to the index of its group."""
    return {
        id(tag): (installed, index)
        for installed, tags in list(_tags.items())
        for (index, _), tag in tags.items()
    }
