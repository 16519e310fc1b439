"""Tells evaluation from training, after the fact.

Whether a batch is for training shows only by whether a backward pass follows. So its events are
labelled as training, held back from the log, and relabelled if it was evaluation.
"""

from collections import Counter

from step_timer._auto.batches import Counts
from step_timer._events.buffer import STEP, EventBuffer, InSection
from step_timer._events.names import EVALUATION

MAX_DEFERRED_EVENTS = 4000
_EVALUATION_CALLS = 4
"""So many calls of one module without gradients are evaluation. A teacher makes fewer."""


class EvalCandidate:
    """Lasts from a first sign of evaluation until the next of training."""

    def __init__(
        self, buffer: EventBuffer, start: int, batches: list[Counts], training_batches: int
    ) -> None:
        """`start` numbers an event in the whole run. The first `training_batches` batches came earlier."""
        self._buffer, self._batches, self._training_batches = buffer, batches, training_batches
        self.start = self.stop = start
        self.has_batch = False
        """Whether a batch went by with no sign of training, and is yet to be judged."""
        self.is_confirmed = False
        self.iterator = 0
        """The one whose batches were evaluation."""
        self._calls = Counter[int]()

    def extend(self) -> None:
        self.stop = self._buffer.written_events + len(self._buffer.labels)

    def has_one_unused_batch(self) -> bool:
        """As when a loop calls `train()` after it has fetched."""
        return not self.has_batch and len(self._batches) == self._training_batches + 1

    def count_no_grad_call(self, module: int, *, is_model_in_eval_mode: bool) -> bool:
        """Count a call without gradients. `is_model_in_eval_mode` is for the trained model in eval mode."""
        self._calls[module] += 1
        return is_model_in_eval_mode or self._calls[module] >= _EVALUATION_CALLS

    def confirm(self, iterator: int) -> None:
        labels, written = self._buffer.labels, self._buffer.written_events
        for index in range(max(self.start - written, 0), self.stop - written):
            if not (isinstance(labels[index], InSection) or labels[index] is STEP):
                labels[index] = EVALUATION
        del self._batches[self._training_batches :]
        self.start, self.has_batch, self.is_confirmed = self.stop, False, True
        self.iterator = iterator
