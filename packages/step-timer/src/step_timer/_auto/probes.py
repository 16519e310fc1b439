"""The wrappers that report a framework's calls to the process's tracker."""

from collections.abc import Callable
from functools import wraps
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

from step_timer import _names as phase
from step_timer import _private
from step_timer._auto import batches
from step_timer._auto.tracker import Tracker

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
End = Callable[[Any], None]
Begin = Callable[[Tracker, Arguments, dict[str, Any]], End | None]
"""Called before a function. What it gives is called afterwards, with the result or None."""


class Framework(NamedTuple):
    tensor: type
    module: type
    optimizer: type
    is_tracing: Callable[[], bool]
    """Whether calls are being turned into a graph, and not run."""
    has_grad: Callable[[], bool]


class Process:
    tracker: Tracker
    """Replaced in a forked child."""


def wrap(original: Function, begin: Begin, is_tracing: Callable[[], bool]) -> Function:
    """Whatever goes wrong in the timer, `original` runs once and its result is untouched."""

    @wraps(original)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        end = before(begin, args, kwargs)
        if end is None:
            return original(*args, **kwargs)
        result = None
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            after(end, result)

    return timed


def before(begin: Begin, args: Arguments, kwargs: dict[str, Any]) -> End | None:
    tracker = Process.tracker
    try:
        return begin(tracker, args, kwargs)
    except Exception as error:
        tracker.fail(error)
        return None


def after(end: End, result: Any) -> None:
    try:
        end(result)
    except Exception as error:
        Process.tracker.fail(error)


def is_free(tracker: Tracker) -> bool:
    """Inner calls, and those of other threads such as a prefetcher's, are not timed."""
    return not tracker.is_busy and tracker.thread == get_ident()


def fetch(framework: Framework, *, makes_iterator: bool) -> Begin:
    def begin(tracker: Tracker, args: Arguments, _: object) -> End | None:
        if not is_free(tracker):
            return None

        def end(result: Any) -> None:
            counts = None if makes_iterator else batches.count(result, framework.tensor)
            iterator = id(result if makes_iterator else args[0])
            tracker.end_fetch(iterator, counts, has_grad=framework.has_grad())

        tracker.begin_fetch(id(args[0]))
        return end

    return begin


def forward(framework: Framework) -> Begin:
    def begin(tracker: Tracker, args: Arguments, kwargs: dict[str, Any]) -> End | None:
        if not is_free(tracker):
            return None
        module, has_grad, counts = id(args[0]), framework.has_grad(), None
        if has_grad and not (tracker.has_loader or tracker.saw_forward):
            counts = batches.count(kwargs if "input_ids" in kwargs else args[1:], framework.tensor)
        tracker.begin_forward(module, is_training=args[0].training, has_grad=has_grad)
        return lambda _: tracker.end_forward(module, counts, has_grad=has_grad)

    return begin


def mode(is_training: bool | None) -> Begin:
    """For `eval`, or `train`, which in torch takes the mode as an argument."""

    def begin(tracker: Tracker, args: Arguments, kwargs: dict[str, Any]) -> End | None:
        if not is_free(tracker):
            return None
        wanted = (
            (args[1] if args[1:] else kwargs.get("mode", True))
            if is_training is None
            else is_training
        )
        if bool(wanted) != args[0].training:
            tracker.switch_mode(is_training=bool(wanted))
        return None

    return begin


def backward(prepare: Callable[[Tracker, Arguments], Any]) -> Begin:
    """`prepare` may give a hook's handle, to remove afterwards."""

    def begin(tracker: Tracker, args: Arguments, _: object) -> End | None:
        _adopt_thread(tracker)
        if not is_free(tracker):
            return None
        tracker.begin_backward()
        handle = prepare(tracker, args)

        def end(_: object) -> None:
            if handle is not None:
                handle.remove()
            tracker.end_backward()

        return end

    return begin


def optimizer(position: int) -> Begin:
    """`position` is that of the optimizer among the arguments. A scaler's `step` has it second."""

    def begin(tracker: Tracker, args: Arguments, kwargs: dict[str, Any]) -> End | None:
        _adopt_thread(tracker)
        if tracker.in_backward:
            tracker.stepped_in_backward = True
        if tracker.in_optimizer or not is_free(tracker):
            return None
        identity = id(args[position] if len(args) > position else kwargs.get("optimizer"))
        tracker.begin_optimizer()
        return lambda _: tracker.end_optimizer(identity)

    return begin


def section(name: str) -> Begin:
    def begin(tracker: Tracker, *_: object) -> End | None:
        may_nest = tracker.section_name == phase.EVALUATION != name
        if not (is_free(tracker) or (may_nest and tracker.thread == get_ident())):
            return None
        if _private.is_pickling_a_tensor(depth=3):
            return None
        tracker.begin_section(name)
        return lambda _: tracker.end_section()

    return begin


def compilation(tracker: Tracker, *_: object) -> End:
    """It may happen on any thread, and within any phase."""
    start = perf_counter()
    return lambda _: tracker.paused(phase.COMPILE, start, perf_counter())


def _adopt_thread(tracker: Tracker) -> None:
    """The training thread is the one that makes the first backward pass or update."""
    if not (tracker.has_started or tracker.is_busy):
        tracker.thread = get_ident()
