"""Runs an action on a module after the program imports it, without importing it early."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from step_timer._errors import print_warning

Action = Callable[[Any], object]


class _ImportWatcher:
    """A meta path finder that asks the other finders, and hooks the loader that they return."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Action]] = {}
        self._resolving: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting or name in self._resolving:
            return None
        self._resolving.add(name)  # another watcher may ask all the finders in its turn
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._resolving.discard(name)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and hasattr(loader, "__dict__"):
            load = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                for action in self.waiting.pop(module.__name__, ()):
                    _attempt(action, module)

            loader.exec_module = exec_module
        return spec


_watcher = _ImportWatcher()


def when_imported(name: str, action: Action) -> None:
    """Call `action` with the module: now if it is loaded, or else right after it loads."""
    if (module := sys.modules.get(name)) is not None:
        _attempt(action, module)
        return
    _watcher.waiting.setdefault(name, []).append(action)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def _attempt(action: Action, module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:
        print_warning(
            f"cannot time part of {module.__name__} in this version ({error!r}). Training goes "
            "on. Upgrade step-timer."
        )
