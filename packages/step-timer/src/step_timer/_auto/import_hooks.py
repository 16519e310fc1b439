"""Acts on a module once the program has imported it, without importing it first."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from step_timer._errors import print_warning

Action = Callable[[Any], object]


class _ImportWatcher:
    """A finder that finds nothing itself."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Action]] = {}
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting or name in self._asking:
            return None
        self._asking.add(name)  # another watcher may ask all the finders in its turn
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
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
