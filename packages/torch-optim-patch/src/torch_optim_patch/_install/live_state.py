"""`optimizer.state` of a patched optimizer, as the `state_dict` of a wrapper around it sees it.

torchtitan's container, like torch's own functions, takes a hidden step for state that is missing,
and passes on only the saved keys that the state already has. Neither is right for state that is
blank, quantized or on another rank. All other callers see an ordinary dictionary.
"""

from collections import UserDict, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torch_optim_patch._checkpoint import registry
from torch_optim_patch._checkpoint.checkpointer import Checkpointer
from torch_optim_patch._install import callers


class LiveState(defaultdict[Any, Any]):
    """Shows a wrapper's state methods an entry for every parameter, with the stored keys."""

    optimizer: Any

    def __bool__(self) -> bool:
        return len(self) > 0 or self._wrappers_method() is not None

    def __contains__(self, key: Any) -> bool:
        if super().__contains__(key):
            return True
        return isinstance(key, Tensor) and self._wrappers_method() == "load_state_dict"

    def __getitem__(self, key: Any) -> Any:
        entry = super().__getitem__(key)
        if not isinstance(key, Tensor) or self._wrappers_method() != "load_state_dict":
            return entry
        saver = registry.saver_of(self.optimizer)
        return _EntryView(entry, saver.stored_keys(key) if isinstance(saver, Checkpointer) else [])

    def get(self, key: Any, default: Any = None) -> Any:
        entry = super().get(key, default)
        if entry or not isinstance(key, Tensor) or self._wrappers_method() is None:
            return entry
        return _EntryView(super().__getitem__(key), [])

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    def _wrappers_method(self) -> str | None:
        if not hasattr(self, "optimizer"):  # it is a copy
            return None
        method = callers.wrappers_state_method(self.optimizer)
        is_predicted = method and isinstance(registry.saver_of(self.optimizer), Checkpointer)
        return method if is_predicted else None


class _EntryView(UserDict[Any, Any]):
    """A parameter's real entry, which is never false, and whose iteration adds the stored keys."""

    def __init__(self, entry: dict[Any, Any], stored_keys: list[str]) -> None:
        self.data, self._stored_keys = entry, stored_keys

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        # A wrapper would pass on a nested key twice if it was given its parent too.
        roots = {key.partition(".")[0] for key in self._stored_keys}
        return iter([*self._stored_keys, *(key for key in self.data if key not in roots)])

    def keys(self) -> Any:
        return self.data.keys()

    def items(self) -> Any:
        return self.data.items()

    def values(self) -> Any:
        return self.data.values()

    def clear(self) -> None:
        self.data.clear()
