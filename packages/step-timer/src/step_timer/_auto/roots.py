"""Finds the model, and times its calls at a cost that does not grow with its submodules.

A hook on every module would cost hundreds of microseconds a step. So after the first forward pass,
only the classes of the outermost modules are wrapped.
"""

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any

from step_timer._auto import probes
from step_timer._auto.tracker import Tracker

_MOST_LOOKS = 6
_MANY = 16


class Roots:
    def __init__(self, framework: probes.Framework, modes: dict[str, bool | None]) -> None:
        self._framework, self._modes = framework, modes
        self._looks = 0
        self.wrapped: set[type] = set()

    def look(self) -> None:
        """Call when a backward pass came with no forward call in sight.

        If the outermost modules are wrapped already, then the program calls their children.
        """
        if self._looks == _MOST_LOOKS:
            return
        self._looks += 1
        base = self._framework.module
        modules = [found for found in gc.get_objects() if issubclass(type(found), base)]
        children = {id(module): list(_children(module)) for module in modules}
        inner = {id(child) for group in children.values() for child in group}
        level = [m for m in modules if id(m) not in inner and _has_parameters(m)]
        population = Counter(map(type, modules))
        for _ in range(self._looks):
            if fresh := set(map(type, level)) - self.wrapped:
                for cls in fresh:
                    self._wrap(cls, is_common=population[cls] > _MANY)
                self.wrapped |= fresh
                return
            level = [c for m in level for c in children.get(id(m), ()) if _has_parameters(c)]

    def _wrap(self, cls: Any, *, is_common: bool) -> None:
        is_tracing, begin = self._framework.is_tracing, probes.forward(self._framework)
        own = vars(cls).get("__call__")

        def begin_alone(tracker: Tracker, args: Any, kwargs: Any) -> probes.End | None:
            """Inner modules of the same class, such as `Sequential`, go by with no wrapper."""
            if (end := begin(tracker, args, kwargs)) is None:
                return None
            setattr(cls, "__call__", own) if own else delattr(cls, "__call__")

            def restore(result: Any) -> None:
                cls.__call__ = timed
                end(result)

            return restore

        call = _method(cls, "__call__")
        cls.__call__ = timed = probes.wrap(call, begin_alone if is_common else begin, is_tracing)
        for name, is_training in self._modes.items():
            setattr(
                cls, name, probes.wrap(_method(cls, name), probes.mode(is_training), is_tracing)
            )


def _method(cls: Any, name: str) -> probes.Function:
    """An inherited one is looked up at each call, since tracers patch the base class."""
    if name in vars(cls):
        own: probes.Function = vars(cls)[name]
        return own

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name == "__call__":
            return super(cls, self).__call__(*args, **kwargs)
        return getattr(super(cls, self), name)(*args, **kwargs)

    return inherited


def _children(module: Any) -> Iterator[Any]:
    try:
        yield from module.children()
    except Exception:  # half built, or half torn down
        return


def _has_parameters(module: Any) -> bool:
    try:
        return next(iter(module.parameters()), None) is not None
    except Exception:
        return False
