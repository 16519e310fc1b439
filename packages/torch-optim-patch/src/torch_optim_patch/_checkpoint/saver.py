"""What is common to the two kinds of object that save and load an optimizer's state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_optim_patch._checkpoint import attributes
from torch_optim_patch._checkpoint.attributes import Source, WrapperState
from torch_optim_patch._checkpoint.keys import ATTRIBUTE_PREFIX, global_state_param
from torch_optim_patch._checkpoint.load import OnMissing, SavedOutline
from torch_optim_patch._probe.schema import Schemas
from torch_optim_patch._sharding.groups import innermost_optimizers, param_positions
from torch_optim_patch._state.fields import Entry


class Saver(ABC):
    """Saves and loads one optimizer's state, and with it that of the wrappers around it.

    `whole_wrappers` includes all of the wrappers' state. Without it, a wrapper's own method is the
    caller and handles that, so only the wrappers' counters are included.
    """

    def __init__(self, schemas: Schemas, wrappers: dict[str, WrapperState]) -> None:
        self.schemas, self.optimizer, self.wrappers = schemas, schemas.adapter.optimizer, wrappers
        self.outline: SavedOutline | None = None

    @abstractmethod
    def state_dict(self, *, whole_wrappers: bool) -> dict[str, Any]:
        """Build the state dict, whose entries are flat. A collective."""

    @abstractmethod
    def prepare_load(
        self, read: Callable[[], Any], *, whole_wrappers: bool, on_missing: OnMissing
    ) -> Callable[[], None]:
        """Validate the state dict that `read` returns. Return the function that installs it."""

    @abstractmethod
    def is_elsewhere(self, param: Tensor) -> bool:
        """Return whether only other ranks hold the parameter's state."""

    def forget_load(self) -> None:
        """Undo the preparations for a load, also for one that was abandoned."""
        self.outline = None

    def _own_attributes(self) -> list[str]:
        """Return the optimizer's attributes that hold state, besides its counters."""
        return []

    def _attributes(self, whole_wrappers: bool) -> dict[Tensor, Entry]:
        """Return the stored form of the state that is outside `optimizer.state`, by parameter."""
        first = global_state_param(self.optimizer)
        own = Source(type(self.optimizer).__name__, vars(self.optimizer), self._own_attributes())
        entries = attributes.export([own], first)
        for each in self.wrappers.values():
            is_first = innermost_optimizers(each.wrapper)[0] is self.optimizer
            sources = each.sources(only_counters=not whole_wrappers)
            for param, entry in attributes.export(sources, first).items():
                for key, value in entry.items():
                    if is_first or not key.startswith(ATTRIBUTE_PREFIX):
                        entries[param][key] = value
        positions = param_positions(self.optimizer)
        return {param: entry for param, entry in entries.items() if param in positions}

    def _sources(self) -> list[Source]:
        sources = [Source(type(self.optimizer).__name__, vars(self.optimizer), [])]
        for each in self.wrappers.values():
            sources += each.sources(only_counters=False)
        return sources
