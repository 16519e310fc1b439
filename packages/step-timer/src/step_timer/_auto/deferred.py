"""A recorder whose latest events stay out of the log while they may yet prove to be evaluation."""

from math import inf

from step_timer._auto.batches import Counts, total
from step_timer._auto.eval_candidate import MAX_DEFERRED_EVENTS, EvalCandidate
from step_timer._events.flops import Flops
from step_timer._events.names import CHECKPOINT, COMPILE, EVALUATION, STARTUP
from step_timer._recorder import Callback, Recorder


class DeferredRecorder(Recorder):
    """A subclass says what the program does. This decides what is relabelled, and when to write."""

    # Over 30 attributes in its dict would make every look-up on an instance slower.
    __slots__ = (
        *("_candidate", "_batches", "_iterator", "_newest_iterator", "_pass_start", "_fetch_start"),
        *("_has_started", "_has_loader", "_saw_forward"),
    )

    def __init__(self, out: str | None, started: float) -> None:
        self._has_started = self._has_loader = self._saw_forward = False
        self._candidate: EvalCandidate | None = None
        self._batches: list[Counts] = []
        self._iterator = self._newest_iterator = 0
        """The ids of the latest iterator to be used, and of the newest."""
        self._pass_start: tuple[int, int] | None = None
        """Where the newest iterator began, until a backward pass or an update."""
        self._fetch_start: tuple[int, int] | None = None
        """Where the fetches that no pass has used yet begin, among the events and the batches."""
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
        """A batch that no backward pass followed was evaluation, as was the end of its loader."""
        candidate = self._candidate
        if candidate and (
            candidate.has_batch or (is_pass_over and candidate.iterator == self._iterator != 0)
        ):
            self._confirm(candidate)

    def _confirm(self, candidate: EvalCandidate) -> None:
        candidate.confirm(self._iterator)
        self._saw_forward, self._fetch_start = False, None
        self._has_loader &= bool(self._batches)  # it may be that only evaluation has one

    def _end_pass(self) -> None:
        """A loader ran out with no backward pass. That needs neither `eval()` nor `no_grad`."""
        began, self._pass_start = self._pass_start, None
        if not began or self._newest_iterator != self._iterator:
            return
        if not (
            self._candidate and self._has_started
        ):  # start-up between two passes stays start-up
            self._candidate = EvalCandidate(self._buffer, began[0], self._batches, began[1])
        self._candidate.has_batch = True

    def _start(self) -> None:
        """The device is looked for at the first step: a forked loader must not touch it."""

    def _may_write(self, is_step: bool) -> bool:
        """Only a process that trains has a log. Until then, it keeps its latest events."""
        if len(self._batches) > MAX_DEFERRED_EVENTS:
            self._batches[:] = [total(self._batches)]
        if not self.steps and len(self._labels) > MAX_DEFERRED_EVENTS:
            self._buffer.written_events += len(self._labels) - 1
            self._labels[:], self._times[:-1] = [STARTUP], []
        return self.steps > 0

    def _write(self) -> None:
        settled = len(self._labels)
        if self._pass_start and self._saw_forward and not self._candidate:
            self._confirm_long_pass(*self._pass_start)
        undecided = self._pass_start or self._fetch_start
        held = self._candidate.start if self._candidate else undecided and undecided[0]
        if held is not None:
            settled = max(held - self._buffer.written_events, settled - MAX_DEFERRED_EVENTS, 0)
        self._buffer.write(settled)
        self._buffer.find_device()

    def _confirm_long_pass(self, start: int, training_batches: int) -> None:
        """Hundreds of forward passes with no backward one are evaluation, and cannot all wait."""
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
