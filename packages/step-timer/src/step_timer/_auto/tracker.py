"""Turns the calls that a framework makes into phases and steps.

Whether a batch is for training shows only afterwards, by whether a backward pass follows. So its
events are labelled as training, held back from the log, and relabelled if it was evaluation.
"""

from collections import Counter
from math import inf
from threading import get_ident

from step_timer import _names as phase
from step_timer._auto.batches import Counts, total
from step_timer._flops import Flops
from step_timer._recorder import Callback, Recorder
from step_timer._tape import STEP, InSection

_MOST_HELD = 4000
_EVALUATION_CALLS = 4
"""So many calls of one module without gradients are evaluation. A teacher makes fewer."""


class Tracker(Recorder):
    def __init__(self, out: str | None, started: float) -> None:
        self.thread = get_ident()
        self.is_busy = False
        """In a call whose inner calls are not timed apart."""
        self.has_started = False
        self.saw_forward = False
        """Since the last backward pass."""
        self.has_loader = False
        self._gap = phase.STARTUP
        """The phase of the time between calls."""

        self._held: int | None = None
        self._held_until = 0
        """The events that may yet turn out to be evaluation, by their numbers in the whole run."""
        self._is_doubtful = self._is_evaluating = self._has_evaluated = False
        self._iterator = self._evaluated_iterator = 0
        self._trained: set[int] = set()
        self._calls_without_grad = Counter[int]()

        self._batches: list[Counts] = []
        self._certain_batches = 0
        self._stepped: set[int] = set()
        self._has_worked = self._has_seen_work = self._has_gradients = False
        self._backward_label = phase.BACKWARD
        self.in_optimizer = self.in_backward = self.stepped_in_backward = False
        super().__init__(out)
        self._tape.written_time = started
        self._tape.settings["measured"] += phase.COMPILE, phase.CHECKPOINT, phase.EVALUATION

    def begin_fetch(self, iterator: int) -> None:
        is_another = iterator != self._iterator
        if self._is_doubtful or (is_another and self._iterator == self._evaluated_iterator != 0):
            self._was_evaluation()
        self.mark(self._gap)
        if self._held is None or (is_another and not self._is_evaluating):
            self._hold()
        self.is_busy = True

    def end_fetch(self, iterator: int, counts: Counts | None, *, has_grad: bool) -> None:
        self.mark(phase.FETCH)
        self.is_busy, self._iterator, self._held_until = False, iterator, self._position()
        self._is_doubtful, self._has_worked = not has_grad, True
        self._stepped.clear()
        if counts:
            self.has_loader = True
            self._batches.append(counts)

    def begin_forward(self, module: int, *, is_training: bool, has_grad: bool) -> None:
        if self.saw_forward:
            self.mark(phase.FORWARD)
        else:  # Lightning runs the whole step inside the optimizer's
            self.mark(phase.OTHER if self.in_optimizer and not self._has_gradients else self._gap)
        self.is_busy = self._has_worked = True
        if has_grad:
            self._trained.add(module)
            if is_training:
                self._is_training()
                return
        if self._held is None:
            self._hold()
        self._is_doubtful = True
        if not has_grad:
            is_plain = module in self._trained and not is_training
            self._calls_without_grad[module] += _EVALUATION_CALLS if is_plain else 1

    def end_forward(self, module: int, counts: Counts | None, *, has_grad: bool) -> None:
        self.mark(phase.FORWARD)
        self.is_busy, self._held_until = False, self._position()
        if counts:
            self._batches.append(counts)
        if has_grad:
            self.saw_forward = True
        elif self._calls_without_grad[module] >= _EVALUATION_CALLS:
            self._was_evaluation()

    def switch_mode(self, *, is_training: bool) -> None:
        """`eval()` and `train()` show where evaluation begins and ends."""
        if self.saw_forward and not self._is_doubtful:
            return
        if not is_training:
            if not (self._is_doubtful or self._is_evaluating):
                self.mark(self._gap)
                self._hold()
                self._is_evaluating = True
        elif self._is_evaluating:
            if self._is_doubtful or self._has_evaluated:
                self.mark(self._gap)
                self._held_until = self._position()
                self._was_evaluation()
            self._is_training()

    def begin_backward(self) -> None:
        # With no forward call in sight, as in a compiled function, the time before is its time.
        self.mark(phase.FORWARD if self.has_started or self._has_worked else phase.STARTUP)
        self._is_training()
        self._leave_startup()
        self.is_busy = self.in_backward = self._has_worked = self._has_gradients = True
        self._backward_label = phase.BACKWARD

    def gradients_done(self) -> None:
        if self.in_backward and self._backward_label is phase.BACKWARD:
            self.mark(phase.BACKWARD)
            self._backward_label = phase.BACKWARD_WAIT

    def end_backward(self) -> None:
        self.mark(self._backward_label)
        self.is_busy = self.in_backward = self.saw_forward = False
        if self.stepped_in_backward:
            self._end_step()

    def begin_optimizer(self) -> None:
        self.mark(self._gap)
        self._is_training()
        self._leave_startup()
        self.in_optimizer, self._gap = True, phase.OPTIMIZER

    def end_optimizer(self, optimizer: int) -> None:
        """Several optimizers make one step, which ends with the first of them."""
        self.mark(phase.OPTIMIZER)
        self.in_optimizer, self.saw_forward, self._gap = False, False, phase.OTHER
        is_first = not self._stepped or optimizer in self._stepped
        if is_first and (self._has_worked or not self._has_seen_work):
            self._stepped.clear()
            self._end_step()
        self._stepped.add(optimizer)

    def begin_section(self, name: str) -> None:
        if self._is_doubtful and not (self.saw_forward or self._sections):
            self._was_evaluation()
        self.mark(self._gap)
        self._sections.append(InSection(name))
        self._due = -inf
        self.is_busy = True

    def end_section(self) -> None:
        self._leave()
        self.is_busy = bool(self._sections)

    @property
    def section_name(self) -> str | None:
        return self._sections[-1].name if self._sections else None

    def fail(self, error: Exception) -> None:
        self.thread, self.has_started = 0, True  # no thread's calls are timed any more
        if not self._is_closed:
            self._fail(error)

    def configure(
        self, out: str | None, flops: Flops, callback: Callback | None, every: int
    ) -> None:
        if not (self.steps or self._is_closed):
            self._tape.out, self._tape.settings["flops"] = out, flops._asdict()
        if callback:
            self._callback, self._every, self._due = callback, every, -inf

    def successor(self, started: float) -> "Tracker":
        """The tracker for a forked child, which leaves this one's log to the parent."""
        child = Tracker(self._tape.out, started)
        child.configure(
            self._tape.out, Flops(**self._tape.settings["flops"]), self._callback, self._every
        )
        self.thread = 0
        self._stop()
        return child

    def paused(self, name: str, start: float, end: float) -> None:
        self._tape.pauses[name].append((start, end))

    def _end_step(self) -> None:
        self._has_seen_work |= self._has_worked
        self._is_training()
        tokens, padded, samples = total(self._batches)
        self._batches.clear()
        self._has_worked = self._has_gradients = self.stepped_in_backward = False
        self.step(tokens, samples, padded)

    def _leave_startup(self) -> None:
        if not self.has_started:
            self.has_started, self._gap = True, phase.OTHER

    def _position(self) -> int:
        return self._tape.written_events + len(self._labels)

    def _hold(self) -> None:
        self._held = self._held_until = self._position()
        self._certain_batches = len(self._batches)

    def _is_training(self) -> None:
        self._held, self._evaluated_iterator = None, 0
        self._is_doubtful = self._is_evaluating = self._has_evaluated = False
        if self._calls_without_grad:
            self._calls_without_grad.clear()

    def _was_evaluation(self) -> None:
        if self._held is not None:
            labels, written = self._labels, self._tape.written_events
            for index in range(max(self._held - written, 0), self._held_until - written):
                if not (isinstance(labels[index], InSection) or labels[index] is STEP):
                    labels[index] = phase.EVALUATION
            del self._batches[self._certain_batches :]
            self._held = self._held_until
        self._is_doubtful = self.saw_forward = False
        self._is_evaluating = self._has_evaluated = True
        self._evaluated_iterator = self._iterator

    # What differs from a plain recorder

    def _start(self) -> None:
        """The device is looked for at the first step: a forked loader must not touch it."""

    def _may_write(self, is_step: bool) -> bool:
        """Only a process that trains has a log. Until then, it keeps its latest events."""
        if len(self._batches) > _MOST_HELD:
            self._batches[:] = [total(self._batches)]
        if not self.steps and len(self._labels) > _MOST_HELD:
            self._tape.written_events += len(self._labels) - 1
            self._labels[:], self._times[:-1] = [phase.STARTUP], []
        return self.steps > 0

    def _write(self) -> None:
        settled = len(self._labels)
        if self._held is not None:
            settled = max(self._held - self._tape.written_events, settled - _MOST_HELD, 0)
        self._tape.write(settled)
        self._tape.find_device()

    def _finish(self) -> None:
        if self.steps:
            if self._is_doubtful or self._iterator == self._evaluated_iterator != 0:
                self._was_evaluation()
            self._held = None
            super()._finish()
