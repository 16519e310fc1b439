"""The wrapper that reports a framework's calls to the process's tracker."""

from collections.abc import Callable
from functools import wraps
from types import TracebackType
from typing import Any

from step_timer._auto.framework import Framework
from step_timer._auto.tracker import Arguments, End, Keywords, Tracker

Function = Callable[..., Any]
Begin = Callable[[Tracker, Framework, Arguments, Keywords], End | None]


class Process:
    tracker: Tracker = None  # type: ignore[assignment]
    """Replaced in a forked child. None in an untimed process, where a probe came by pickle."""


def wrap(original: Function, begin: Begin, framework: Framework) -> Function:
    """Whatever goes wrong in the timer, `original` runs once and its result is untouched."""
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
            # Not by assignment, which an exception that is a frozen dataclass refuses.
            BaseException.with_traceback(error, _without_probes(error.__traceback__))
            raise
        finally:
            if end is not None:
                try:
                    end(result)
                except Exception as error:
                    tracker.fail(error)

    return timed


def _without_probes(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__package__") == __package__:
        traceback = traceback.tb_next
    return traceback
