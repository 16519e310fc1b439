"""The wrapper that reports a framework's calls to the process's tracker."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from step_timer._auto.framework import Framework
from step_timer._auto.tracker import Arguments, End, Keywords, Tracker

Function = Callable[..., Any]
Begin = Callable[[Tracker, Framework, Arguments, Keywords], End | None]


class Process:
    tracker: Tracker
    """Replaced in a forked child."""


def wrap(original: Function, begin: Begin, framework: Framework) -> Function:
    """Whatever goes wrong in the timer, `original` runs once and its result is untouched."""
    is_tracing = framework.is_tracing

    @wraps(original)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        tracker, end, result = Process.tracker, None, None
        try:
            end = begin(tracker, framework, args, kwargs)
        except Exception as error:
            tracker.fail(error)
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            if end is not None:
                try:
                    end(result)
                except Exception as error:
                    tracker.fail(error)

    return timed
