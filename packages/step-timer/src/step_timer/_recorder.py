"""The timer that never waits for the device."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from math import inf
from time import perf_counter
from typing import Any, Self

from step_timer._errors import print_warning
from step_timer._events.buffer import PENDING, STEP, EventBuffer, InSection, Staged
from step_timer._events.clocks import Clock, is_on_device
from step_timer._events.flops import Flops
from step_timer._events.names import GC, OTHER

Callback = Callable[[dict[str, float], int], object]

_WRITE_SECONDS, _WRITE_EVENTS = 1.0, 4096


class Recorder:
    """Times the phases of every step. It is cheap enough to leave on, and never synchronizes.

    Args:
        out: A folder for this rank's log, which `step-timer report` reads.
        callback: Gets flat metrics and the step count, as `wandb.log` does.
        every: The steps between calls of `callback`.
        flops_per_step: The model's FLOPs in one step of one rank, for MFU.
        flops_per_token: Or those for each token, padding included.
        peak_flops: The FLOPs that one device can do in a second.
        clock: By default, that of the accelerator which the program has started, if any.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        callback: Callback | None = None,
        every: int = 50,
        flops_per_step: float | None = None,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
        clock: Clock | None = None,
    ) -> None:
        flops = Flops.validated(flops_per_step, flops_per_token, peak_flops)
        check_callback(callback, every)
        settings = {"flops": flops._asdict(), "measured": [GC]}
        self._buffer = buffer = EventBuffer(absolute(out), clock, perf_counter(), settings)
        self._labels, self._times, self._counts = buffer.labels, buffer.times, buffer.counts
        self._sections: list[InSection] = []
        self._callback, self._every, self._reported = callback, every, 0
        self._is_closed = False
        self._interval, self._write_at = 0.01, -inf
        self._due = -inf
        """From this time on, an event needs `_slow_path`. It is the fast path's only check."""
        self._guarded(self._start)
        self._close_at_exit()

    def mark(self, name: str) -> None:
        """End the phase `name`, which began at the previous mark or step."""
        now = perf_counter()
        self._labels.append(name)
        self._times.append(now)
        if now >= self._due:
            self._slow_path(now)

    def step(self, tokens: Any = None, samples: Any = None, padded_tokens: Any = None) -> None:
        """End a step. The time since the last mark is `other`.

        Args:
            tokens: The real tokens of this rank's step, over all its micro-batches.
            samples: Its samples.
            padded_tokens: Its tokens with their padding. Each may be a tensor on the device.
        """
        if not (
            (tokens is None or type(tokens) is int)
            and (samples is None or type(samples) is int)
            and (padded_tokens is None or type(padded_tokens) is int)
        ):
            tokens, samples, padded_tokens = map(self._count, (tokens, samples, padded_tokens))
        now = perf_counter()
        self._counts += tokens, padded_tokens, samples
        self._labels.append(STEP)
        self._times.append(now)
        if now >= self._due:
            self._slow_path(now)

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Book all the time of a `with` block to `name`, and take it out of the phase around it."""
        self._enter(name)
        try:
            yield
        finally:
            self._leave()

    @property
    def steps(self) -> int:
        return self._buffer.written_steps + len(self._counts) // 3

    def metrics(self, last: int = 100) -> dict[str, float]:
        """Flat figures of up to `last` recent steps, with no key for what was not measured."""
        self._guarded(self._write)
        return self._written_metrics(last)

    def close(self) -> None:
        """Write the rest of the log. A recorder that is still open at exit closes itself."""
        if not self._is_closed:
            self._guarded(self._finish)
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _buffer(self) -> EventBuffer:
        """Only an instance pickled by version 0.1.0 gets here. It has the buffer as `_tape`."""
        buffer: EventBuffer = vars(self).pop("_tape")
        return buffer

    def _start(self) -> None:
        self._buffer.find_device()
        if self._buffer.device:
            self.mark(OTHER)  # the first phase needs an event to start from

    def _enter(self, name: str, interrupted: Any = PENDING) -> None:
        """`interrupted` labels the time before the section."""
        self.mark(interrupted)
        self._sections.append(InSection(name))
        self._due = -inf

    def _leave(self) -> None:
        self.mark(OTHER)
        self._sections.pop()

    def _count(self, count: Any) -> Any:
        if count is None or self._is_closed:
            return None
        try:
            if not is_on_device(count):
                return float(count)
            self._buffer.find_device()
            self._due, clock = -inf, self._buffer.clock
            return Staged(clock.stage(count)) if self._buffer.device and clock.is_usable() else None
        except Exception as error:
            self._fail(ValueError(f"a count is one number, and this one is not: {error}"))
            return None

    def _slow_path(self, now: float) -> None:
        buffer = self._buffer
        if self._is_closed:
            del self._labels[:], self._times[:], self._counts[:]
            return
        try:
            is_step = self._labels[-1] is STEP
            if buffer.device:
                buffer.device.record()
            if self._sections:
                if is_step:  # the section keeps its time, and the step ends after it
                    self._labels.append(STEP)
                    self._times.append(now)
                    if buffer.device:
                        buffer.device.record()
                self._labels[-1 - is_step] = self._sections[-1]
            if now >= self._write_at or len(self._times) > _WRITE_EVENTS:
                self._write_when_due(now, is_step)
            if is_step and self._callback and self.steps % self._every == 0:
                self._call_back()
            is_busy = buffer.device or self._sections or self._callback
            self._due = -inf if is_busy else self._write_at
        except Exception as error:
            self._fail(error)

    def _write_when_due(self, now: float, is_step: bool) -> None:
        """Write each second, or so often that a line holds a few thousand events."""
        if self._may_write(is_step):
            scale = 0.5 if len(self._times) > _WRITE_EVENTS else 2
            self._interval = min(self._interval * scale, _WRITE_SECONDS)
            is_forked = self._buffer.process != os.getpid()
            self._write()
            if is_forked:
                self._close_at_exit()
            self._write_at = now + self._interval

    def _may_write(self, is_step: bool) -> bool:
        # The log opens at the first step, by when the process knows its rank.
        return is_step or self.steps > 0 or len(self._times) > _WRITE_EVENTS

    def _write(self) -> None:
        self._buffer.write()
        self._buffer.find_device()

    def _written_metrics(self, last: int) -> dict[str, float]:
        from step_timer._analysis.metrics import recent_metrics  # loads NumPy

        return recent_metrics(self._buffer, last)

    def _call_back(self) -> None:
        assert self._callback is not None
        self._guarded(self._write)
        done = self._buffer.written_steps
        metrics = self._written_metrics(done - self._reported) if done > self._reported else {}
        self._reported = done
        try:
            if metrics:
                self._callback(metrics, self.steps)
        except Exception as error:
            print_warning(f"the callback raised {error!r}, and will not be called again.")
            self._callback = None

    def _finish(self) -> None:
        if self.steps or self._times or self._buffer.recent:
            self.mark(OTHER)
            self._buffer.write(is_last=True)
            if self._callback:
                self._call_back()

    def _guarded(self, work: Callable[[], object]) -> None:
        if not self._is_closed:
            try:
                work()
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        print_warning(f"stopped timing after a fault ({error!r}). Training goes on.")
        self._stop(is_complete=False)

    def _stop(self, *, is_complete: bool = True) -> None:
        self._is_closed, self._due = True, -inf
        self._buffer.close(is_complete=is_complete)
        _open_recorders.discard(self)

    def _close_at_exit(self) -> None:
        if self._buffer.out is None and self._callback is None:
            weakref.finalize(self, self._buffer.close).atexit = False
            return
        import atexit

        _open_recorders.add(self)
        atexit.unregister(close_all)
        atexit.register(close_all)
        if util := sys.modules.get("multiprocessing.util"):  # its children skip `atexit`
            util.Finalize(None, close_all, exitpriority=0)


_open_recorders: set[Recorder] = set()


def close_all() -> None:
    for recorder in list(_open_recorders):
        if recorder._buffer.process == os.getpid():
            recorder.close()


def absolute(out: str | os.PathLike[str] | None) -> str | None:
    """The program may change its folder before the log opens."""
    return None if out is None else os.path.abspath(os.path.expanduser(out))  # noqa: PTH100, PTH111


def check_callback(callback: Callback | None, every: int) -> None:
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback is a function of the metrics and the step, not {callback!r}.")
    if not (isinstance(every, int) and every > 0):
        raise ValueError(f"every is a positive number of steps, not {every!r}.")
