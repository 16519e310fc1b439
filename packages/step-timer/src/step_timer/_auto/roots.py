"""Finds the model, and times its calls at a cost that does not grow with its submodules.

A hook on every module would cost hundreds of microseconds a step. So after the first forward pass,
only the classes of the outermost modules are wrapped.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from step_timer._auto import probes
from step_timer._auto.framework import Framework
from step_timer._auto.tracker import End, Tracker

_MAX_SEARCHES = 6
_MANY_INSTANCES = 16
"""A class with more instances than this is unwrapped while its outermost instance runs."""


class Roots:
    """The outermost modules of one framework.

    `modes` maps each method that switches between training and evaluation to the mode that it
    sets, or to None if the mode is its argument.
    """

    def __init__(self, framework: Framework, modes: dict[str, bool | None]) -> None:
        self._framework, self._modes = framework, modes
        self._searches = 0
        self._frozen: list[weakref.ref[Any]] = []
        self.wrapped: set[type] = set()
        gc.freeze = probes.wrap(gc.freeze, self._before_freezing, framework)

    def search(self) -> None:
        """Wrap the outermost modules' classes. Call it after a forward pass that went unseen.

        If they are wrapped already, then the program calls their children, so go one level deeper.
        """
        if self._searches == _MAX_SEARCHES:
            return
        self._searches += 1
        modules = self._modules()
        children = {id(module): list(_children(module)) for module in modules}
        inner = {id(child) for group in children.values() for child in group}
        level = [m for m in modules if id(m) not in inner and _has_parameters(m)]
        population = Counter(map(type, modules))
        for _ in range(self._searches):
            if fresh := set(map(type, level)) - self.wrapped:
                for cls in fresh:
                    self._wrap(cls, is_common=population[cls] > _MANY_INSTANCES)
                self.wrapped |= fresh
                return
            level = [c for m in level for c in children.get(id(m), ()) if _has_parameters(c)]

    def _modules(self) -> list[Any]:
        base = self._framework.module
        # A list made before this call would be among the objects, and keep them all alive.
        found = gc.get_objects()
        found += (reference() for reference in self._frozen)
        return list({id(x): x for x in found if issubclass(type(x), base)}.values())

    def _before_freezing(self, *_: object) -> None:
        """Remember the modules, since `gc.get_objects` omits what `gc.freeze` has frozen."""
        if self._searches < _MAX_SEARCHES:
            self._frozen = list(map(weakref.ref, self._modules()))

    def _wrap(self, cls: Any, *, is_common: bool) -> None:
        own = vars(cls).get("__call__")

        def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Look the method up at each call, since tracers patch the base class."""
            return super(cls, self).__call__(*args, **kwargs)  # type: ignore[misc]

        def begin_outermost(tracker: Tracker, *call: Any) -> End | None:
            """Unwrap the class, so that inner instances, as of `Sequential`, cost nothing."""
            if (end := tracker.begin_forward(*call)) is None:
                return None
            if own:
                cls.__call__ = own
            else:
                del cls.__call__

            def restore(result: Any) -> None:
                cls.__call__ = timed
                end(result)

            return restore

        begin = begin_outermost if is_common else Tracker.begin_forward
        cls.__call__ = timed = probes.wrap(own or inherited, begin, self._framework)
        for name, mode in self._modes.items():
            begin_mode = partial(_begin_mode, mode)
            setattr(cls, name, probes.wrap(getattr(cls, name), begin_mode, self._framework))


def _begin_mode(mode: bool | None, tracker: Tracker, _: object, args: Any, kwargs: Any) -> None:
    """Report a call of `train` or `eval`. torch's `train` takes the mode as an argument."""
    given = args[1] if len(args) > 1 else kwargs.get("mode", True)
    tracker.switch_mode(args[0], bool(given) if mode is None else mode)


def _children(module: Any) -> Iterator[Any]:
    try:
        yield from module.children()
    except Exception:  # the module is half built or half destroyed
        return


def _has_parameters(module: Any) -> bool:
    try:
        return next(iter(module.parameters()), None) is not None
    except Exception:
        return False
