"""Tells evaluation from training, after the fact.

A batch is known to be for training only when a backward pass follows. Its events are therefore
labelled as training, held back from the log, and relabelled if it turns out to be evaluation.
"""

from collections import Counter

from step_timer._auto.batches import Counts
from step_timer._events.buffer import STEP, EventBuffer, InSection
from step_timer._events.names import EVALUATION

MAX_DEFERRED_EVENTS = 4000
_EVALUATION_CALLS = 4
"""This many calls of one module without gradients are evaluation. A teacher makes fewer."""


class EvalCandidate:
    """The events from a first sign of evaluation until the next sign of training."""

    def __init__(
        self, buffer: EventBuffer, start: int, batches: list[Counts], training_batches: int
    ) -> None:
        """Open a candidate at the event `start`, which is an index into the entire run.

        The first `training_batches` of the tracker's `batches` came before it, and always count.
        """
        self._buffer, self._batches, self._training_batches = buffer, batches, training_batches
        self.start = self.stop = start
        self.has_batch = False
        """Whether a batch went by with no sign of training, and is not classified yet."""
        self.is_confirmed = False
        self.iterator = 0
        """The id of the iterator whose batches were evaluation."""
        self._calls = Counter[int]()

    def extend(self) -> None:
        """Include every event so far."""
        self.stop = self._buffer.written_events + len(self._buffer.labels)

    def has_one_unused_batch(self) -> bool:
        """Whether one batch awaits its forward pass, as when `train()` follows the fetch."""
        return not self.has_batch and len(self._batches) == self._training_batches + 1

    def count_no_grad_call(self, module: int, *, is_model_in_eval_mode: bool) -> bool:
        """Count a call without gradients, and return whether it proves evaluation."""
        self._calls[module] += 1
        return is_model_in_eval_mode or self._calls[module] >= _EVALUATION_CALLS

    def confirm(self, iterator: int) -> None:
        """Relabel the events as evaluation, and drop their batches from the step's counts."""
        labels, written = self._buffer.labels, self._buffer.written_events
        for index in range(max(self.start - written, 0), self.stop - written):
            if not (isinstance(labels[index], InSection) or labels[index] is STEP):
                labels[index] = EVALUATION
        del self._batches[self._training_batches :]
        self.start, self.has_batch, self.is_confirmed = self.stop, False, True
        self.iterator = iterator
