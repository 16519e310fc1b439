"""The wrapper that reports a framework's calls to the process's tracker.

cloudpickle copies a script's model class together with its probe. Such pickles refer by name to
`Process`, `_without_probes`, `Framework`, `Tracker.begin_forward`, `Roots` and `_begin_mode`, so
those must keep their names and modules.
"""

import sys
from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from types import TracebackType
from typing import Any

from step_timer._auto.framework import Framework
from step_timer._auto.import_hooks import when_imported
from step_timer._auto.tracker import Arguments, End, Keywords, Tracker

Function = Callable[..., Any]
Begin = Callable[[Tracker, Framework, Arguments, Keywords], End | None]


class Process:
    tracker: Tracker = None  # type: ignore[assignment]
    """A forked child replaces it. It is None in an untimed process that unpickled a probe."""


def wrap(original: Function, begin: Begin, framework: Framework) -> Function:
    """Return a probe. Whatever fails in the timer, it calls `original` once for its result."""
    is_tracing = framework.is_tracing

    @wraps(original)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if is_tracing() or (tracker := Process.tracker) is None:
            return original(*args, **kwargs)
        end = result = None
        try:
            end = begin(tracker, framework, args, kwargs)
        except Exception as error:
            tracker.fail(error)
        try:
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            # Assigning `__traceback__` would fail on an exception that is a frozen dataclass.
            BaseException.with_traceback(error, _without_probes(error.__traceback__))
            raise
        finally:
            if end is not None:
                try:
                    end(result)
                except Exception as error:
                    tracker.fail(error)

    return timed


def replace(module: Any, path: str, begin: Begin, framework: Framework) -> None:
    """Replace the function at a dotted path in a module with a probe."""
    owner, _, name = path.rpartition(".")
    if owner:
        replace_method(attrgetter(owner)(module), name, begin, framework)
        return
    original = getattr(module, name)
    timed = wrap(original, begin, framework)
    for other in list(sys.modules.values()):  # other modules may have imported it by name
        if type(other) is type(sys) and vars(other).get(name) is original:
            setattr(other, name, timed)
    setattr(module, name, timed)


def replace_method(cls: Any, name: str, begin: Begin, framework: Framework) -> None:
    timed = wrap(getattr(cls, name), begin, framework)
    is_static = isinstance(vars(cls).get(name), staticmethod)
    setattr(cls, name, staticmethod(timed) if is_static else timed)


def replace_when_imported(
    module: str, path: str, begin: Begin, framework: Framework, *, is_optional: bool = False
) -> None:
    def action(loaded: Any) -> None:
        if not is_optional or hasattr(loaded, path.partition(".")[0]):
            replace(loaded, path, begin, framework)

    when_imported(module, action)


def _without_probes(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__package__") == __package__:
        traceback = traceback.tb_next
    return traceback
