"""The events that a recorder has not written yet, and the code that encodes and writes them."""

import gc
import os
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from math import inf, isnan, nan
from time import perf_counter
from types import MappingProxyType
from typing import Any, NamedTuple

from step_timer._errors import print_warning
from step_timer._events import log_format
from step_timer._events.clocks import Clock, HostClock
from step_timer._events.device_times import DeviceTimes
from step_timer._events.log_writer import LogWriter
from step_timer._events.names import GC

STEP, PENDING = object(), object()
"""An event's label is one of these two markers, a phase's name, or an `InSection`."""

_MIN_GC_SECONDS = 1e-4
_MIN_LAG_SECONDS = 1e-3
"""A device is at work if an interval takes this much longer on it than on the host."""
_RECENT_BYTES = 1 << 20
_MAX_PAUSES = 10_000
_MAX_NAME_LENGTH = 200
_MAX_CACHED_LABELS = 4 * log_format.MAX_NAMES
OVERFLOW_NAME = "(further names)"


class InSection(NamedTuple):
    """The label of an interval inside a section."""

    name: str


class Staged(NamedTuple):
    """A count that is being copied from the device."""

    tensor: Any


class _Kinds(dict[object, int]):
    """Maps each label to its kind byte in the log, and assigns new kinds as names appear."""

    def __init__(self) -> None:
        super().__init__({STEP: log_format.STEP, PENDING: log_format.PENDING})
        self.names: list[str] = []

    def __missing__(self, label: object) -> int:
        name = str(label.name if isinstance(label, InSection) else label)[:_MAX_NAME_LENGTH]
        is_too_many = name not in self.names and len(self.names) >= log_format.MAX_NAMES - 1
        name = OVERFLOW_NAME if is_too_many else name
        if name not in self.names:
            self.names.append(name)
        kind = log_format.FIRST_NAME + self.names.index(name)
        if isinstance(label, InSection):
            kind += log_format.SECTION
        if len(self) < _MAX_CACHED_LABELS:
            self[label] = kind
        return kind


class EventBuffer:
    """The recorder appends to `labels`, `times` and `counts` directly, and `write` drains them.

    Pickles of a `Recorder` hold this class's attribute names.
    """

    is_model_timed: bool | None = True
    """Whether `device` is the model's only one. With None, it is once it is seen at work."""
    counted = bytes([log_format.STEP])
    """The kinds of event that have counts."""
    discarded_steps = 0
    collected_seconds = 0.0
    """All the time in garbage collections so far."""
    dropped_pauses = 0
    waits: "deque[list[float]] | None" = None
    """The values of `log_format.WAITS`, for each interval that has any."""
    ending: Mapping[str, Any] = MappingProxyType({})
    """What the log's last note says of how the process ended."""
    lines_in_process = 0
    """The lines that all buffers have written, which show that the process is making progress."""

    def __init__(
        self, out: str | None, clock: Clock | None, started: float, settings: Mapping[str, Any]
    ) -> None:
        self.labels: list[object] = []
        self.times: list[float] = []
        self.counts: list[Any] = []
        """A flat list with the values of `log_format.COUNTS` for each counted event."""
        self.pauses: dict[str, deque[tuple[float, float]]] = {
            name: deque(maxlen=_MAX_PAUSES) for name in log_format.PAUSES
        }
        self.written_events, self.written_steps, self.written_time = 0, 0, started
        self.recent: deque[bytearray] = deque()
        """The latest encoded lines, from which `Recorder.metrics` is computed."""
        self.kinds, self.settings = _Kinds(), dict(settings)
        self.device: DeviceTimes | None = None
        self.clock, self._seeks_device = clock or HostClock(), clock is None
        self.out, self.process = out, os.getpid()
        self._log: LogWriter | None = None
        self._recent_bytes, self._collection_started = 0, started
        self._collection_event: Any = None
        gc.callbacks.append(self.on_collection)

    def __getstate__(self) -> dict[str, Any]:
        """Return a snapshot, since a collection during the copy would change this object."""
        return vars(self) | {"pauses": {name: kept.copy() for name, kept in self.pauses.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy. `STEP` and `PENDING` are compared by identity, which copying loses."""
        vars(self).update(state)
        markers = {log_format.STEP: STEP, log_format.PENDING: PENDING}
        originals = {label: markers[kind] for label, kind in self.kinds.items() if kind in markers}
        self.labels[:] = [originals.get(label, label) for label in self.labels]
        self.kinds.update({marker: kind for kind, marker in markers.items()})

    def on_collection(self, stage: str, _: object) -> None:
        """Record a garbage collection as a pause. This is one of `gc.callbacks`."""
        if stage == "start":
            self._collection_started = perf_counter()
            self._collection_event = self.device and self.device.pause_event()
        else:
            event, self._collection_event = self._collection_event, None
            self.end_pause(GC, self._collection_started, perf_counter(), event)

    def end_pause(self, name: str, start: float, end: float, event: Any) -> None:
        """Keep a pause. `event` is the device's `pause_event` from its start, if there was one."""
        if is_kept := name != GC or end - start > _MIN_GC_SECONDS:
            if name == GC:
                self.collected_seconds += end - start
            self.dropped_pauses += len(self.pauses[name]) == _MAX_PAUSES
            self.pauses[name].append((start, end))
        if self.device and event is not None:
            self.device.end_pause(start, event, is_kept=is_kept)

    @property
    def seeks_device(self) -> bool:
        """Whether the clock is to be found, since the user gave none."""
        return self._seeks_device

    def use_clock(self, clock: Clock) -> None:
        """Time a clock's device from now on, if it has one. Forget the times of an earlier one."""
        earlier, self.clock = self.device, clock
        if earlier is None and clock.event() is None:
            return
        self.device = device = DeviceTimes(clock, len(self.times))
        if earlier:
            earlier.poll()
            earlier.abandon_pending()
            self._settle_counts(earlier.was_reached)
            earlier.close()
        device.start()

    def stage(self, count: Any) -> Staged | None:
        copy = self.device.stage(count) if self.device else None
        return None if copy is None else Staged(copy)

    def _settle_counts(self, was_reached: list[bool]) -> None:
        """Replace each staged count by its value, or by None if the device has not got to it."""
        markers = [label for label, kind in self.kinds.items() if kind in self.counted]
        ends = [index for index, label in enumerate(self.labels) if label in markers]
        for index, count in enumerate(self.counts):
            if isinstance(count, Staged):
                end = ends[index // len(log_format.COUNTS)] if was_reached else 0
                is_known = end < len(was_reached) and was_reached[end]
                self.counts[index] = float(count.tensor) if is_known else None

    def _drop_device(self) -> None:
        """Go on with the host's time alone, for good."""
        if device := self.device:
            self.device, self.clock, self._seeks_device = None, HostClock(), False
            self._settle_counts([])
            device.close()

    def write(self, *, is_last: bool = False) -> None:
        """Write the events whose device time is known, or with `is_last` all events."""
        size = len(self.times)
        if self.device and self.device.is_inherited:
            self._drop_device()
        if device := self.device:
            device.poll()
            if is_last:
                device.abandon_pending()
            size = min(size, len(device.seconds))
        if not size:
            return
        records, steps, counts, pauses = self._encode(size, device)
        self._append_line(records)
        self.written_steps, self.written_time = self.written_steps + steps, self.times[size - 1]
        self.written_events += size
        del self.labels[:size], self.times[:size], self.counts[:counts]
        for queue, count in pauses:
            for _ in range(min(count, len(queue))):
                queue.popleft()

    def preview(self) -> bytearray | None:
        """Encode the unwritten events on the host's clock. It changes nothing, and asks no device.

        Another thread may call it, provided that `write` is not running.
        """
        size = len(self.times)
        return self._encode(size, None)[0] if size else None

    def _encode(
        self, size: int, device: DeviceTimes | None
    ) -> tuple[bytearray, int, int, list[tuple[deque[Any], int]]]:
        """Return the first events' records, and how many steps, counts and pauses those hold."""
        kinds, times = bytearray(map(self.kinds.__getitem__, self.labels[:size])), self.times[:size]
        steps = kinds.count(log_format.STEP)
        counted = size - len(kinds.translate(None, self.counted))
        columns = self._count_columns(kinds, counted, device)
        pauses, taken = {}, []
        for name, queue in self.pauses.items():
            spans = [span for span in queue.copy() if span[1] <= times[-1]]
            pauses[log_format.PAUSES[name]] = array("d", chain.from_iterable(spans))
            taken.append((queue, len(spans)))
        columns |= pauses
        if self.waits:
            waits = [wait for wait in self.waits.copy() if wait[0] <= times[-1]]
            columns[log_format.WAITS] = array("d", chain.from_iterable(waits))
            taken.append((self.waits, len(waits)))  # type: ignore[arg-type]
        if self.discarded_steps:
            columns[log_format.DISCARDED_STEPS] = array("d", [self.discarded_steps])
        if device:
            seconds = self._trusted(device.seconds[:size], times)
            del device.seconds[:size], device.was_reached[:size]
            if device.pauses:
                self._isolate_pauses(pauses, device.pauses, kinds, times, seconds)
            columns[log_format.DEVICE] = array("d", seconds)
        values = array("d", (self.written_steps, self.written_time))
        values.fromlist(times)
        kinds[:0] = log_format.STEPS_BEFORE, log_format.TIME_BEFORE
        for kind, column in columns.items():
            kinds += bytes([kind]) * len(column)
            values += column
        return log_format.pack(kinds, values), steps, len(log_format.COUNTS) * counted, taken

    def _trusted(self, seconds: list[float], times: list[float]) -> list[float]:
        """Return the device's seconds, or NaN for each unless they are known to be the model's."""
        if self.is_model_timed is None:
            intervals = zip(seconds, [self.written_time, *times], times, strict=False)
            if any(device - (end - start) > _MIN_LAG_SECONDS for device, start, end in intervals):
                self.is_model_timed = True
        return seconds if self.is_model_timed else [nan] * len(seconds)

    def _isolate_pauses(
        self,
        pauses: "dict[int, array[float]]",
        measured: dict[float, tuple[float, float]],
        kinds: bytearray,
        times: list[float],
        seconds: list[float],
    ) -> None:
        """Insert an event at each end of a pause, so that its interval has the device's idle time.

        A reader charges a pause at most the time of its interval, on the device as on the host.
        """
        spans = (span for c in pauses.values() for span in zip(c[::2], c[1::2], strict=True))
        reach, spent = -inf, 0.0
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            before, idle = measured.pop(start, (nan, nan))
            index = bisect_left(times, end)
            begins = times[index - 1] if index else self.written_time
            if start >= max(begins, reach) and not isnan(idle + seconds[index]):
                if begins != reach:  # it is the first pause in its interval
                    spent = 0.0
                total = seconds[index]
                idle = max(min(idle, total), 0.0)
                before = max(min(before - spent, total - idle), 0.0)
                spent += before + idle
                is_named = kinds[index] != log_format.STEP and not self.settings.get("facts")
                kind = kinds[index] if is_named else log_format.PENDING
                kinds[index:index] = kind, kind
                times[index:index] = start, end
                seconds[index : index + 1] = before, idle, total - idle - before
            reach = max(reach, end)

    def _count_columns(
        self, kinds: bytearray, counted: int, device: DeviceTimes | None
    ) -> "dict[int, array[float]]":
        columns, width = {}, len(log_format.COUNTS)
        for index, kind in enumerate(log_format.COUNTS.values()):
            column = self.counts[index : width * counted : width]
            if not column or (column[0] is None and column.count(None) == counted):
                continue
            try:
                columns[kind] = array("d", column)
            except TypeError:  # some counts are missing, or are staged tensors
                ends = [i for i, event in enumerate(kinds) if event in self.counted]
                columns[kind] = array("d", map(partial(_read_count, device), column, ends))
        return columns

    def _append_line(self, records: bytearray) -> None:
        self.recent.append(records)
        self._recent_bytes += len(records)
        while self._recent_bytes - len(self.recent[0]) > _RECENT_BYTES:
            self._recent_bytes -= len(self.recent.popleft())
        EventBuffer.lines_in_process += 1
        self.to_log(lambda log: log.append(records, self.kinds.names))
        if dropped := self.dropped_pauses:
            self.dropped_pauses = 0
            self.to_log(lambda log: log.note({"dropped": {"pauses": dropped}}))

    def to_log(self, write: Callable[[LogWriter], object]) -> None:
        """Call `write` with the log, which opens at first use. A failure ends only the log."""
        if self.process != os.getpid():  # a forked child leaves its parent's log alone
            self._log, self.process = None, os.getpid()
        if (out := self.out) is not None:
            try:
                self._log = log = self._log or LogWriter(out, self.written_time, self.settings)
                write(log)
            except (OSError, ValueError) as error:
                if self.out is not None:
                    print_warning(
                        f"cannot write to {out} ({error}). Training goes on, with no log."
                    )
                self._close_log(is_complete=False)

    def move_log(self, out: str | None) -> None:
        """Remove the log, and start another in a different folder, with the recent events."""
        if log := self._log:
            self._close_log(is_complete=False)
            with suppress(OSError):
                os.remove(log.path)  # noqa: PTH107
        self.out = out
        for records in self.recent:
            self.to_log(partial(LogWriter.append, records=records))

    def close(self, *, is_complete: bool = True) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self.on_collection)
        self._drop_device()
        self._close_log(is_complete=is_complete and self.process == os.getpid())

    def _close_log(self, *, is_complete: bool) -> None:
        log, self._log, self.out = self._log, None, None
        if log:
            with suppress(OSError):
                log.close(is_complete=is_complete, ending=self.ending)


def _read_count(device: DeviceTimes | None, count: Any, event: int) -> float:
    if not isinstance(count, Staged):
        return nan if count is None else float(count)
    if device is None:
        return nan
    device.release(count.tensor)
    return float(count.tensor) if device.was_reached[event] else nan
