"""Finds the model, and times its calls at a cost that does not grow with its submodules.

A hook on every module would cost hundreds of microseconds a step. So the modules are noted as they
are constructed, and only the classes of the outermost ones are wrapped.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

from step_timer._auto import probes
from step_timer._auto.framework import Framework
from step_timer._auto.tracker import Arguments, End, Tracker
from step_timer._sampling.stacks import variables

_MAX_SEARCHES, _MAX_DEPTH = 12, 5
_MANY_INSTANCES = 16
"""A class with more instances than this is unwrapped while its outermost instance runs."""
_WRAPPED = {"module", "_orig_mod", "_layers", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
"""The names under which wrappers, such as DDP, keep the user's module."""
_MAX_ITEMS = 1000
"""At most this many items of a container are looked at, since it may be a data set."""


class Roots:
    """The outermost modules of one framework.

    `modes` maps each method that switches between training and evaluation to the mode that it
    sets, or to None if the mode is its argument.
    """

    def __init__(self, framework: Framework, modes: dict[str, bool | None], is_late: bool) -> None:
        """With `is_late`, the program may have constructed modules already."""
        self._framework, self._modes, self._is_late = framework, modes, is_late
        self._known: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._searches = self._depth = 0
        self._has_news = is_late
        self.wrapped: set[type] = set()
        for name in "__init__", "__setstate__":
            probes.replace_method(framework.module, name, self._begin_construction, framework)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle reaches this object through a probe, whose copy has no use for it."""
        return object, ()

    def _begin_construction(self, _: Tracker, __: Framework, args: Arguments, ___: object) -> None:
        if self._searches < _MAX_SEARCHES or self._depth < _MAX_DEPTH:
            self._known[id(args[0])], self._has_news = args[0], True

    def search(self, is_call_unseen: bool) -> list[Any]:
        """Wrap the outermost modules' classes, and return those modules if there was a search.

        If a forward pass went unseen although they were wrapped, then the program calls their
        children, so go one level deeper.
        """
        if is_call_unseen and self._depth < _MAX_DEPTH:
            self._depth += 1
        elif self._has_news and self._searches < _MAX_SEARCHES:
            self._searches += 1
            is_call_unseen = False
        else:
            return []
        if self._is_late:
            self._adopt_reachable(sys._getframe())
        self._has_news, modules = self._is_late and self._searches < 3, list(self._known.values())
        children = {id(module): list(_children(module)) for module in modules}
        inner = {id(child) for group in children.values() for child in group}
        level = roots = [m for m in modules if id(m) not in inner and _has_parameters(m)]
        population = Counter(map(type, modules))
        for _ in range(self._depth + 1 if is_call_unseen else 1):
            if fresh := set(map(type, level)) - self.wrapped:
                for cls in fresh:
                    self._wrap(cls, is_common=population[cls] > _MANY_INSTANCES)
                self.wrapped |= fresh
                break
            level = [c for m in level for c in children.get(id(m), ()) if _has_parameters(c)]
        return roots

    def _adopt_reachable(self, frame: FrameType | None) -> None:
        """Find older modules in the running functions' variables, or two references from those."""
        values: list[Any] = []
        while frame := frame and frame.f_back:
            if not str(frame.f_globals.get("__name__")).startswith("step_timer."):
                values += [*variables(frame).values(), *frame.f_globals.values()]
        base, seen = self._framework.module, set()
        for _ in range(3):
            values = [v for v in values if id(v) not in seen and not seen.add(id(v))]  # type: ignore[func-returns-value]
            pending = [value for value in values if issubclass(type(value), base)]
            while pending:
                if id(module := pending.pop()) not in self._known:
                    self._known[id(module)] = module
                    pending += _children(module)
            values = list(islice((i for v in values for i in _contents(v)), 100 * _MAX_ITEMS))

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


def names_in(models: list[Any]) -> dict[int, str]:
    """Return the name of each submodule, by its id."""
    names = {}
    for model in models:
        with suppress(Exception):
            named = getattr(model, "named_sublayers", None) or model.named_modules
            for name, module in named():
                names[id(module)] = ".".join(p for p in name.split(".") if p not in _WRAPPED)
    return names


def _contents(value: Any) -> list[Any]:
    """Return a container's first items or an instance's attributes, and run none of its code."""
    if type(value) in (list, tuple):
        return list(value[:_MAX_ITEMS])
    if type(value) is not dict:
        if issubclass(type(value), (type, type(sys))):
            return []
        try:
            value = object.__getattribute__(value, "__dict__")
        except Exception:
            return []
    return list(islice(value.values(), _MAX_ITEMS)) if type(value) is dict else []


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
