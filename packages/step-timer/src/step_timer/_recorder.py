"""`Recorder`, the timer that never waits for the device."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from math import inf
from time import perf_counter
from typing import Any, Self

from step_timer import _devices
from step_timer._errors import print_warning
from step_timer._events.buffer import PENDING, STEP, EventBuffer, InSection
from step_timer._events.clocks import Clock, is_on_device
from step_timer._events.flops import Flops
from step_timer._events.names import GC, OTHER

Callback = Callable[[dict[str, float], int], object]

_FIRST_WRITE_SECONDS, _WRITE_SECONDS = 0.01, 1.0
"""The interval between writes starts at the first value, and doubles up to the second."""
_WRITE_EVENTS = 4096
_COUNTS_PER_STEP = 3
_SEARCH_SECONDS = 1.0
"""The interval between searches for the model's device, since a model can move."""


class Recorder:
    """Times the phases of every step. It is cheap enough to leave on, and never synchronizes.

    Call `mark` at the end of each phase and `step` at the end of each step, from one thread. After
    construction, a failure of the recorder raises nothing: it prints one line on standard error,
    and training goes on.

    Args:
        out: A folder for this rank's log, which `report` reads. With None, no log is written.
        callback: A function that is called with a flat dict of metrics and the step count, such
            as `wandb.log`.
        every: The number of steps between calls of `callback`.
        flops_per_step: The model's FLOPs in one step of one rank, for MFU.
        flops_per_token: The model's FLOPs for each token, padding included. It is an alternative
            to `flops_per_step`.
        peak_flops: The peak FLOP/s of one device, for MFU.
        clock: The source of device time. By default it is the accelerator that holds the
            process's tensors. If several do and the program has chosen none with `set_device`,
            only the host is timed, and the report says so.

    Raises:
        ValueError: A FLOP count is not positive, both `flops_per_step` and `flops_per_token` are
            given, or `every` is not a positive integer.
        TypeError: `callback` is not callable.

    Example:
        ```python
        import step_timer

        with step_timer.Recorder("logs") as recorder:
            for _ in range(10):
                batch = list(range(64))
                recorder.mark("fetch")
                loss = sum(batch)
                recorder.mark("forward")
                recorder.step(samples=len(batch))
        print(step_timer.report("logs")["steps"])  # 10
        ```
    """

    _search_at = -inf
    _has_warned = False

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
        self._interval, self._write_at = _FIRST_WRITE_SECONDS, -inf
        self._due = -inf
        """Events from this time on take `_slow_path`. This is the fast path's only check."""
        self._guarded(self._start)
        self._close_at_exit()

    def mark(self, name: str) -> None:
        """End a phase, which began at the previous mark or step.

        Args:
            name: The phase's name. A log holds up to 61 names. A report gives specific advice for
                standard names such as `fetch`, `forward`, `backward` and `optimizer`.

        Example:
            ```python
            import step_timer

            with step_timer.Recorder() as recorder:
                for _ in range(3):
                    tokens = "some text".split()
                    recorder.mark("tokenize")
                    recorder.step()
                print("tokenize_ms" in recorder.metrics())  # True
            ```
        """
        now = perf_counter()
        self._labels.append(name)
        self._times.append(now)
        if now >= self._due:
            self._slow_path(now)

    def step(self, tokens: Any = None, samples: Any = None, padded_tokens: Any = None) -> None:
        """End a step. The time since the last mark belongs to the phase `other`.

        Each count is a number or a one-element tensor. A tensor on the device is copied to the
        host without synchronizing.

        Args:
            tokens: The real tokens of this rank's step, over all its micro-batches.
            samples: The samples of this rank's step.
            padded_tokens: The tokens of this rank's step, padding included.

        Example:
            ```python
            import step_timer

            with step_timer.Recorder("logs") as recorder:
                for _ in range(3):
                    recorder.step(tokens=80, samples=4, padded_tokens=128)
            print(step_timer.report("logs")["rates"]["samples"]["total"])  # 12.0
            ```
        """
        if not (
            (tokens is None or type(tokens) is int)
            and (samples is None or type(samples) is int)
            and (padded_tokens is None or type(padded_tokens) is int)
        ):
            tokens, samples, padded_tokens = map(
                self._convert_count, (tokens, samples, padded_tokens)
            )
        now = perf_counter()
        self._counts += tokens, padded_tokens, samples
        self._labels.append(STEP)
        self._times.append(now)
        if now >= self._due:
            self._slow_path(now)

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time a `with` block as a phase of its own, and leave it out of the surrounding phase.

        Args:
            name: The phase's name, such as `checkpoint` or `evaluation`. Marks inside the block
                are ignored.

        Yields:
            Nothing.

        Example:
            ```python
            import pathlib
            import step_timer

            with step_timer.Recorder() as recorder:
                for step in range(3):
                    with recorder.section("checkpoint"):
                        pathlib.Path("step.txt").write_text(str(step))
                    recorder.step()
                print("checkpoint_ms" in recorder.metrics())  # True
            ```
        """
        self._enter(name)
        try:
            yield
        finally:
            self._leave()

    @property
    def steps(self) -> int:
        """The number of steps that have been recorded."""
        return self._buffer.written_steps + len(self._counts) // _COUNTS_PER_STEP

    def metrics(self, last: int = 100) -> dict[str, float]:
        """Summarize the latest steps, for a dashboard. The first call imports NumPy.

        Args:
            last: The largest number of steps to include. Warm-up steps are left out, as are steps
                that the device has not finished.

        Returns:
            A flat dict with `step_ms`, `step_p50_ms`, `step_p90_ms`, `step_p99_ms`, `PHASE_ms` and
            `PHASE_device_ms` for each phase, `steps_per_s`, `tokens_per_s`, `padded_tokens_per_s`,
            `samples_per_s` and `mfu`. A figure that was not measured has no key.

        Example:
            ```python
            import step_timer

            with step_timer.Recorder() as recorder:
                for _ in range(5):
                    recorder.step(tokens=100)
                metrics = recorder.metrics()
            print("tokens_per_s" in metrics, "mfu" in metrics)  # True False
            ```
        """
        self._guarded(self._write)
        return self._written_metrics(last)

    def close(self) -> None:
        """Write the rest of the log and stop timing. An open recorder closes itself at exit."""
        if not self._is_closed:
            self._guarded(self._finish)
            self._stop()

    def __enter__(self) -> Self:
        """Begin a `with` block, at whose end the recorder closes.

        Returns:
            This recorder.
        """
        return self

    def __exit__(self, *_: object) -> None:
        """Close the recorder.

        Args:
            *_: The block's exception, which propagates.
        """
        self.close()

    @cached_property
    def _buffer(self) -> EventBuffer:
        """Only an instance pickled by version 0.1.0 gets here. It has the buffer as `_tape`."""
        buffer: EventBuffer = vars(self).pop("_tape")
        return buffer

    def _start(self) -> None:
        self._find_device()

    def _parameters(self) -> Iterable[Any]:
        """Return the parameters that are being trained, as far as they are known."""
        return ()

    def _find_device(self) -> None:
        """Time the model's device. The program may start to use one, or another, at any time."""
        buffer = self._buffer
        if not buffer.seeks_device:
            if not buffer.device:
                buffer.use_clock(buffer.clock)
            return
        now = self._times[-1] if self._times else buffer.written_time
        if buffer.device and now < self._search_at:
            return
        clocks, is_guess = _devices.choose(self._parameters())
        if not clocks:
            return
        if buffer.clock not in clocks:
            buffer.use_clock(clocks[0])
            buffer.is_model_timed = None
        if not is_guess:  # with several devices, the events still tell when a count has arrived
            buffer.is_model_timed = len(clocks) == 1
        if self.steps:
            self._search_at = now + _SEARCH_SECONDS
            if len(clocks) > 1 and not self._has_warned:
                self._has_warned = True
                names = " and ".join(map(str, clocks))
                print_warning(f"only the host is timed while this process uses {names}.")

    def _enter(self, name: str, interrupted: Any = PENDING) -> None:
        """Open a section. `interrupted` is the label of the time before it."""
        self.mark(interrupted)
        self._sections.append(InSection(name))
        self._due = -inf

    def _leave(self) -> None:
        self.mark(OTHER)
        self._sections.pop()

    def _convert_count(self, count: Any) -> Any:
        """Return a float, a staged copy of a device tensor, or None if it cannot be read."""
        if count is None or self._is_closed:
            return None
        try:
            if not is_on_device(count):
                return float(count)
            self._find_device()
            self._due = -inf
            return self._buffer.stage(count)
        except Exception as error:
            self._fail(ValueError(f"a count is one number, and this one is not: {error}"))
            return None

    def _slow_path(self, now: float) -> None:
        """Handle the latest event's device time and section, and write or call back if due."""
        buffer = self._buffer
        if self._is_closed:
            del self._labels[:], self._times[:], self._counts[:]
            return
        try:
            is_step = self._labels[-1] is STEP
            if buffer.device:
                buffer.device.record()
            if self._sections:
                self._labels[-1] = self._sections[-1]
                if is_step:  # the section keeps its time, and the step ends after it
                    self._labels.append(STEP)
                    self._times.append(now)
                    if buffer.device:
                        buffer.device.record()
            if now >= self._write_at or len(self._times) > _WRITE_EVENTS:
                self._write_when_due(now, is_step)
            if is_step and self._callback and self.steps % self._every == 0:
                self._call_back()
            is_busy = buffer.device or self._sections or self._callback
            self._due = -inf if is_busy else self._write_at
        except Exception as error:
            self._fail(error)

    def _write_when_due(self, now: float, is_step: bool) -> None:
        """Write once a second, or often enough that a line holds a few thousand events."""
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
        self._find_device()
        self._buffer.write()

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
        """Run `work` unless the recorder is closed. An exception stops only the recorder."""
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
        else:
            self._register_for_exit()

    def _register_for_exit(self) -> None:
        import atexit

        _open_recorders.add(self)
        atexit.unregister(close_all)
        atexit.register(close_all)
        if util := sys.modules.get("multiprocessing.util"):  # its children skip `atexit`
            util.Finalize(None, close_all, exitpriority=0)


_open_recorders: set[Recorder] = set()


def close_all() -> None:
    """Close the open recorders of this process, but not those inherited through a fork."""
    for recorder in list(_open_recorders):
        if recorder._buffer.process == os.getpid():
            recorder.close()


def flush_all() -> None:
    """Make this process's latest automatically timed steps readable, as in a notebook."""
    for recorder in list(_open_recorders):
        if recorder._buffer.process == os.getpid() and hasattr(recorder, "flush"):
            recorder.flush(is_urgent=True)


def absolute(out: str | os.PathLike[str] | None) -> str | None:
    """Resolve the folder now, since the program may call `os.chdir` before the log opens."""
    return None if out is None else os.path.abspath(os.path.expanduser(out))  # noqa: PTH100, PTH111


def check_callback(callback: Callback | None, every: int) -> None:
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback is a function of the metrics and the step, not {callback!r}.")
    if not (isinstance(every, int) and every > 0):
        raise ValueError(f"every is a positive number of steps, not {every!r}.")
