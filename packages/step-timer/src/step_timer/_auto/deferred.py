"""A recorder that defers writing its latest events while they may still prove to be evaluation."""

from math import inf

from step_timer._auto.batches import Counts, total
from step_timer._auto.eval_candidate import MAX_DEFERRED_EVENTS, EvalCandidate
from step_timer._events.flops import Flops
from step_timer._events.names import CHECKPOINT, COMPILE, EVALUATION, STARTUP
from step_timer._recorder import Callback, Recorder


class DeferredRecorder(Recorder):
    """Decides which events to relabel, and when to write. `Tracker` reports the calls."""

    # More than 30 attributes in an instance's dict would make every look-up slower.
    __slots__ = (
        "_batches",
        "_candidate",
        "_fetch_start",
        "_has_loader",
        "_has_started",
        "_iterator",
        "_newest_iterator",
        "_pass_start",
        "_saw_forward",
    )

    def __init__(self, out: str | None, started: float) -> None:
        self._has_started = self._has_loader = self._saw_forward = False
        self._candidate: EvalCandidate | None = None
        self._batches: list[Counts] = []
        self._iterator = self._newest_iterator = 0
        """The ids of the iterator that was used last, and of the one that was created last."""
        self._pass_start: tuple[int, int] | None = None
        """The event and batch at which the newest iterator began. Training resets it to None."""
        self._fetch_start: tuple[int, int] | None = None
        """The event and batch of the first fetch that no training has consumed yet."""
        super().__init__(out)
        self._buffer.written_time = started
        self._buffer.settings["measured"] += COMPILE, CHECKPOINT, EVALUATION

    def configure(
        self, out: str | None, flops: Flops, callback: Callback | None, every: int
    ) -> None:
        if not (self.steps or self._is_closed):
            self._buffer.out, self._buffer.settings["flops"] = out, flops._asdict()
        if callback:
            self._callback, self._every, self._due = callback, every, -inf

    def _open_candidate(self) -> EvalCandidate:
        if self._candidate is None:
            now = self._buffer.written_events + len(self._labels), len(self._batches)
            start, training_batches = self._fetch_start or now
            self._candidate = EvalCandidate(self._buffer, start, self._batches, training_batches)
        return self._candidate

    def _classify_candidate(self, *, is_pass_over: bool) -> None:
        """Confirm a batch that no backward pass followed, or the end of an evaluation loader."""
        candidate = self._candidate
        if not candidate:
            return
        is_eval_loader = self._iterator != 0 and candidate.iterator == self._iterator
        if candidate.has_batch or (is_pass_over and is_eval_loader):
            self._confirm(candidate)

    def _confirm(self, candidate: EvalCandidate) -> None:
        candidate.confirm(self._iterator)
        self._saw_forward, self._fetch_start = False, None
        if not self._batches:  # perhaps only evaluation uses a loader
            self._has_loader = False

    def _end_pass(self) -> None:
        """Count a loader pass with no backward as evaluation, even without `eval()`."""
        began, self._pass_start = self._pass_start, None
        if not began or self._newest_iterator != self._iterator:
            return
        # Before training starts, a new candidate leaves the time between two passes as start-up.
        if not (self._candidate and self._has_started):
            start, training_batches = began
            self._candidate = EvalCandidate(self._buffer, start, self._batches, training_batches)
        self._candidate.has_batch = True

    def _start(self) -> None:
        """Leave the device until the first step, since only a process that trains is timed."""

    def _may_write(self, is_step: bool) -> bool:
        """Only a process that trains has a log. Before its first step, just bound the memory."""
        if len(self._batches) > MAX_DEFERRED_EVENTS:
            self._batches[:] = [total(self._batches)]
        if not self.steps and len(self._labels) > MAX_DEFERRED_EVENTS:
            self._buffer.written_events += len(self._labels) - 1
            self._labels[:] = [STARTUP]
            del self._times[:-1]
        return self.steps > 0

    def _write(self) -> None:
        """Write the events whose labels are final, and those that are too many to defer."""
        if self._pass_start and self._saw_forward and not self._candidate:
            self._confirm_long_pass(*self._pass_start)
        limit = len(self._labels)
        if (first := self._first_deferred_event()) is not None:
            limit = max(first - self._buffer.written_events, limit - MAX_DEFERRED_EVENTS, 0)
        self._find_device()
        self._buffer.write(limit)

    def _first_deferred_event(self) -> int | None:
        if self._candidate:
            return self._candidate.start
        undecided = self._pass_start or self._fetch_start
        return undecided[0] if undecided else None

    def _confirm_long_pass(self, start: int, training_batches: int) -> None:
        """Confirm hundreds of forward passes with no backward, which cannot all be deferred."""
        candidate = EvalCandidate(self._buffer, start, self._batches, training_batches)
        candidate.extend()
        if candidate.stop - start > MAX_DEFERRED_EVENTS // 2:
            candidate.confirm(self._iterator)
            self._pass_start = candidate.stop, training_batches

    def _finish(self) -> None:
        if self.steps:
            self._classify_candidate(is_pass_over=True)
            self._candidate = self._fetch_start = self._pass_start = None
            super()._finish()
