"""A recorder whose latest events stay out of the log while they may yet prove to be evaluation."""

from math import inf

from step_timer._auto.batches import Counts, total
from step_timer._auto.eval_candidate import MOST_HELD, Doubt
from step_timer._events.flops import Flops
from step_timer._events.names import CHECKPOINT, COMPILE, EVALUATION, STARTUP
from step_timer._recorder import Callback, Recorder


class HoldingRecorder(Recorder):
    """A subclass says what the program does. This decides what is relabelled, and when to write."""

    # Over 30 attributes in its dict would make every look-up on an instance slower.
    __slots__ = (
        *("_doubt", "_batches", "_iterator", "_pass", "_pass_at", "_fetched_at"),
        *("_has_started", "_has_loader", "_saw_forward"),
    )

    def __init__(self, out: str | None, started: float) -> None:
        self._has_started = self._has_loader = self._saw_forward = False
        self._doubt: Doubt | None = None
        self._batches: list[Counts] = []
        self._iterator = self._pass = 0
        """The ids of the latest iterator to be used, and of the newest."""
        self._pass_at: tuple[int, int] | None = None
        """Where the newest iterator began, until a backward pass or an update."""
        self._fetched_at: tuple[int, int] | None = None
        """Where the fetches that no pass has used yet begin, among the events and the batches."""
        super().__init__(out)
        self._tape.written_time = started
        self._tape.settings["measured"] += COMPILE, CHECKPOINT, EVALUATION

    def configure(
        self, out: str | None, flops: Flops, callback: Callback | None, every: int
    ) -> None:
        if not (self.steps or self._is_closed):
            self._tape.out, self._tape.settings["flops"] = out, flops._asdict()
        if callback:
            self._callback, self._every, self._due = callback, every, -inf

    def _suspect(self) -> Doubt:
        if self._doubt is None:
            now = self._tape.written_events + len(self._labels), len(self._batches)
            start, certain = self._fetched_at or now
            self._doubt = Doubt(self._tape, start, self._batches, certain)
        return self._doubt

    def _judge(self, *, is_over: bool) -> None:
        """A batch that no backward pass followed was evaluation, as was the end of its loader."""
        doubt = self._doubt
        if doubt and (doubt.has_batch or (is_over and doubt.iterator == self._iterator != 0)):
            self._confirm(doubt)

    def _confirm(self, doubt: Doubt) -> None:
        doubt.confirm(self._iterator)
        self._saw_forward, self._fetched_at = False, None
        self._has_loader &= bool(self._batches)  # it may be that only evaluation has one

    def _end_pass(self) -> None:
        """A loader ran out with no backward pass. That needs neither `eval()` nor `no_grad`."""
        began, self._pass_at = self._pass_at, None
        if not began or self._pass != self._iterator:
            return
        if not (self._doubt and self._has_started):  # start-up between two passes stays start-up
            self._doubt = Doubt(self._tape, began[0], self._batches, began[1])
        self._doubt.has_batch = True

    def _start(self) -> None:
        """The device is looked for at the first step: a forked loader must not touch it."""

    def _may_write(self, is_step: bool) -> bool:
        """Only a process that trains has a log. Until then, it keeps its latest events."""
        if len(self._batches) > MOST_HELD:
            self._batches[:] = [total(self._batches)]
        if not self.steps and len(self._labels) > MOST_HELD:
            self._tape.written_events += len(self._labels) - 1
            self._labels[:], self._times[:-1] = [STARTUP], []
        return self.steps > 0

    def _write(self) -> None:
        settled = len(self._labels)
        if self._pass_at and self._saw_forward and not self._doubt:
            self._settle_long_pass(*self._pass_at)
        undecided = self._pass_at or self._fetched_at
        held = self._doubt.start if self._doubt else undecided and undecided[0]
        if held is not None:
            settled = max(held - self._tape.written_events, settled - MOST_HELD, 0)
        self._tape.write(settled)
        self._tape.find_device()

    def _settle_long_pass(self, start: int, certain: int) -> None:
        """Hundreds of forward passes with no backward one are evaluation, and cannot all wait."""
        doubt = Doubt(self._tape, start, self._batches, certain)
        doubt.extend()
        if doubt.stop - start > MOST_HELD // 2:
            doubt.confirm(self._iterator)
            self._pass_at = doubt.stop, certain

    def _finish(self) -> None:
        if self.steps:
            self._judge(is_over=True)
            self._doubt = self._fetched_at = self._pass_at = None
            super()._finish()
