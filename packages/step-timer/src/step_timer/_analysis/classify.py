"""Turns the facts of an automatically timed process into phases. Everything here is pure.

A call's purpose shows only in hindsight: a batch was for training if a backward pass follows. So
each interval first gets the phase of the call around it. Then each *stretch* of calls, up to the
next backward pass or update, is searched for evaluation and generation.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from step_timer._events import facts, log_format
from step_timer._events import names as phase


class Role(IntEnum):
    """An interval's phase. The flags below are added to it."""

    OTHER = 0
    STARTUP = auto()
    FETCH = auto()
    FORWARD = auto()
    BACKWARD = auto()
    BACKWARD_WAIT = auto()
    OPTIMIZER = auto()
    CHECKPOINT = auto()
    EVALUATION = auto()
    GENERATION = auto()
    INFERENCE = auto()
    """Calls in eval mode with no loader. Only the whole run shows which of the two they are."""


NAMES = {role: str(getattr(phase, role.name, phase.EVALUATION)) for role in Role}
PHASE_BITS = 15
GAP = 16
"""The interval is between timed calls, so it is the program's own code that runs."""
COUNTS = 32
"""The counts of the event that ends the interval are those of a batch for training."""

_REPEATED_CALLS = 4
"""This many calls of one module without gradients are inference. A teacher makes fewer."""
_MAX_CACHED_FACTS = 2000
_STEP = bytes([log_format.STEP])


class State(NamedTuple):
    """What one step's classification passes on to the next."""

    has_started: bool = False
    trained: frozenset[int] = frozenset()
    """The slots of the modules that have been called with gradients."""
    feeders: frozenset[int] = frozenset()
    """The slots of the iterators whose batches have been trained on."""
    open_calls: tuple[Role, ...] = ()


def classify(kinds: bytes, state: State = State()) -> bytes:  # noqa: B008
    """Return each event's role. A run has few different steps, and each is classified once."""
    *steps, rest = kinds.split(_STEP)
    roles = []
    for step, repeats in groupby(steps):
        remaining = len(list(repeats))
        while remaining:
            function = _cached if len(step) < _MAX_CACHED_FACTS else classify_step
            found, after = function(step + _STEP, state)
            count = remaining if after == state else 1
            roles.append(found * count)
            state, remaining = after, remaining - count
    return b"".join([*roles, classify_step(rest, state)[0]])


def classify_step(kinds: bytes, state: State) -> tuple[bytes, State]:
    step = _Step(state)
    for kind in kinds:
        step.add(kind)
    step.end_stretch(is_trained_on=False)
    return step.finish()


_cached = lru_cache(maxsize=4096)(classify_step)


class _Kind(Enum):
    ITERATOR = auto()
    BATCH = auto()
    EXHAUSTED = auto()
    FORWARD = auto()
    GENERATE = auto()
    EVAL_MODE = auto()
    TRAIN_MODE = auto()


_FETCH_ENDS = {
    facts.ITERATOR: _Kind.ITERATOR,
    facts.BATCH: _Kind.BATCH,
    facts.NO_GRAD_BATCH: _Kind.BATCH,
    facts.EXHAUSTED: _Kind.EXHAUSTED,
}
_SWITCHES = {facts.EVAL_MODE: _Kind.EVAL_MODE, facts.TRAIN_MODE: _Kind.TRAIN_MODE}
_OPENS = {
    facts.FETCH_BEGIN: Role.FETCH,
    facts.GENERATE_BEGIN: Role.FORWARD,
    facts.BACKWARD_BEGIN: Role.BACKWARD,
    facts.UPDATE_BEGIN: Role.OPTIMIZER,
    facts.CHECKPOINT_BEGIN: Role.CHECKPOINT,
    facts.EVALUATION_BEGIN: Role.EVALUATION,
}


@dataclass(slots=True)
class _Call:
    kind: _Kind
    first: int
    last: int
    """The events at its two ends."""
    slot: int = -1
    has_grad: bool = False
    is_training: bool = False

    @property
    def is_fetch(self) -> bool:
        return self.kind in (_Kind.ITERATOR, _Kind.BATCH, _Kind.EXHAUSTED)

    @property
    def is_model(self) -> bool:
        return self.kind in (_Kind.FORWARD, _Kind.GENERATE)


@dataclass
class _Pass:
    """One iterator's calls in a stretch, and the model's calls that follow each of its batches."""

    fetches: list[_Call] = field(default_factory=list)
    batches: list[list[_Call]] = field(default_factory=list)


class _Step:
    def __init__(self, state: State) -> None:
        self._has_started, self._open = state.has_started, list(state.open_calls)
        self._trained, self._feeders = set(state.trained), set(state.feeders)
        self._roles = bytearray()
        self._calls: list[_Call] = []
        self._call = _Call(_Kind.FORWARD, 0, 0)
        self._in_forward = self._has_gradients = False
        self._counted_calls: list[list[int]] = [[]]
        """For each update of the step, the counted calls of the model that it learns from."""

    def add(self, kind: int) -> None:
        """Label the interval that this event ends, by the calls that are open."""
        index, slot = len(self._roles), kind % facts.SLOTS
        base = kind - slot
        if kind >= facts.FORWARD_BEGIN:
            self._roles.append(self._gap(is_forward=self._in_forward))
            has_grad, is_training = bool(kind & facts.HAS_GRAD), bool(kind & facts.IS_TRAINING)
            self._call = _Call(_Kind.FORWARD, index, index, slot, has_grad, is_training)
            self._open.append(Role.FORWARD)
        elif base in _SWITCHES:
            self._roles.append(self._gap(is_forward=self._in_forward))
            self._calls.append(_Call(_SWITCHES[base], index, index, slot))
        elif base in _FETCH_ENDS:
            self._close(Role.FETCH, COUNTS if base == facts.BATCH or base > facts.EXHAUSTED else 0)
            has_grad, self._in_forward = base != facts.NO_GRAD_BATCH, False
            self._calls.append(_Call(_FETCH_ENDS[base], max(index - 1, 0), index, slot, has_grad))
        elif kind in _OPENS:
            self._begin(kind, index)
        else:
            self._end(kind, index)

    def _begin(self, kind: int, index: int) -> None:
        # The time before a backward pass is forward even if no call was seen, as when compiled.
        is_forward = kind == facts.BACKWARD_BEGIN and (self._has_started or bool(self._calls))
        self._roles.append(Role.FORWARD | GAP if is_forward else self._gap(is_forward=False))
        self._open.append(_OPENS[kind])
        if kind == facts.GENERATE_BEGIN:
            self._call = _Call(_Kind.GENERATE, index, index)
        elif kind == facts.BACKWARD_BEGIN:
            self.end_stretch(is_trained_on=True)
            self._has_gradients = True
        elif kind == facts.UPDATE_BEGIN:
            self._has_gradients = False

    def _end(self, kind: int, index: int) -> None:
        if kind in (facts.FORWARD_END, facts.COUNTED_FORWARD_END):
            self._call.last = index
            is_counted = kind == facts.COUNTED_FORWARD_END and self._call.has_grad
            self._close(Role.FORWARD, COUNTS if is_counted else 0)
            self._calls.append(self._call)
            self._in_forward |= self._call.has_grad
            if is_counted:
                self._counted_calls[-1].append(index)
        elif kind == facts.GRADIENTS:
            self._close(Role.BACKWARD)
            self._open.append(Role.BACKWARD_WAIT)
        elif kind == facts.BACKWARD_END:
            self._close(Role.BACKWARD_WAIT if Role.BACKWARD_WAIT in self._open else Role.BACKWARD)
        elif kind == facts.SECTION_END:
            self._close(Role.CHECKPOINT if Role.CHECKPOINT in self._open else Role.EVALUATION)
        elif kind in (facts.UPDATE_END, log_format.STEP):
            is_update = kind == facts.UPDATE_END or Role.OPTIMIZER in self._open
            self._close(Role.OPTIMIZER if is_update else Role.OTHER)
            self.end_stretch(is_trained_on=True)
            self._counted_calls.append([])
        else:
            self._roles.append(self._gap(is_forward=False))

    def _close(self, role: Role, flags: int = 0) -> None:
        self._roles.append(role | flags)
        if role in self._open:  # it is not if the line with the call's beginning was lost
            del self._open[self._open.index(role) :]

    def _gap(self, *, is_forward: bool) -> int:
        if self._open and self._open[-1] is not Role.OPTIMIZER:
            return self._open[-1]
        if is_forward and self._has_started:
            return Role.FORWARD | GAP
        if self._open and self._has_gradients:  # between the calls of a closure
            return Role.OPTIMIZER
        return (Role.OTHER if self._has_started else Role.STARTUP) | GAP

    def finish(self) -> tuple[bytes, State]:
        """Several optimizers may learn from one batch, so only one update's calls are counted."""
        kept = [[i for i in part if self._roles[i] & COUNTS] for part in self._counted_calls]
        longest = max(reversed(kept), key=len)
        for index in (index for part in kept if part is not longest for index in part):
            self._roles[index] &= ~COUNTS
        trained, feeders = frozenset(self._trained), frozenset(self._feeders)
        return bytes(self._roles), State(self._has_started, trained, feeders, tuple(self._open))

    def end_stretch(self, *, is_trained_on: bool) -> None:
        calls, self._calls, self._in_forward = self._calls, [], False
        self._trained.update(c.slot for c in calls if c.kind is _Kind.FORWARD and c.has_grad)
        evaluations = self._evaluation_passes(calls, is_trained_on=is_trained_on)
        ambiguous = Role.EVALUATION if evaluations else Role.INFERENCE
        self._paint_no_grad_runs(calls, ambiguous)
        self._paint_eval_mode(calls, ambiguous)
        for first, last in evaluations:
            self._paint(first, last, Role.EVALUATION)
        if is_trained_on and not self._has_started:
            self._has_started = True
            # After the first rollout, what looked like start-up was the first step's own work.
            rollout = self._roles.find(Role.GENERATION)
            if rollout >= 0:
                after = self._roles[rollout:]
                self._roles[rollout:] = after.replace(bytes([Role.STARTUP | GAP]), bytes([GAP]))

    def _paint(self, first: _Call, last: _Call, role: Role) -> None:
        for index in range(first.first + 1, last.last + 1):
            if self._roles[index] & PHASE_BITS not in (Role.CHECKPOINT, Role.EVALUATION):
                self._roles[index] = role | self._roles[index] & GAP

    def _paint_no_grad_runs(self, calls: list[_Call], ambiguous: Role) -> None:
        """Find the runs of calls without gradients that are more than a teacher's."""
        for is_run, group in groupby(calls, lambda c: not (c.is_fetch or c.has_grad)):
            if not (is_run and (run := [call for call in group if call.is_model])):
                continue
            is_in_eval_mode = any(
                not call.is_training and (call.slot in self._trained or not self._trained)
                for call in run
            )
            if any(call.kind is _Kind.GENERATE for call in run):
                self._paint(run[0], run[-1], Role.GENERATION)
            elif max(Counter(call.slot for call in run).values()) >= _REPEATED_CALLS:
                self._paint(run[0], run[-1], ambiguous if is_in_eval_mode else Role.GENERATION)
            elif is_in_eval_mode and self._trained:
                self._paint(run[0], run[-1], ambiguous)

    def _paint_eval_mode(self, calls: list[_Call], ambiguous: Role) -> None:
        """Find the time from `eval()` to `train()`, in which the model's calls may be unseen."""
        opened: dict[int, int] = {}
        for index, call in enumerate(calls):
            if call.kind is _Kind.EVAL_MODE and (call.slot in self._trained or not self._trained):
                opened.setdefault(call.slot, index)
            elif call.kind is _Kind.TRAIN_MODE and call.slot in opened:
                span = calls[opened.pop(call.slot) : index + 1]
                if span[-2].kind is _Kind.BATCH and span[-2].has_grad:  # `train()` follows a fetch
                    del span[-2:]
                    span = span[:-1] if span[-1].kind is _Kind.ITERATOR else span
                if not self._has_started:  # a model is often loaded in eval mode
                    span = [inner for inner in span if inner.is_model]
                if span and self._roles[span[0].first] & PHASE_BITS != Role.FORWARD:
                    has_generation = any(inner.kind is _Kind.GENERATE for inner in span)
                    self._paint(span[0], span[-1], Role.GENERATION if has_generation else ambiguous)

    def _evaluation_passes(
        self, calls: list[_Call], *, is_trained_on: bool
    ) -> list[tuple[_Call, _Call]]:
        """Return the first and last call of each loader's pass that nothing is learnt from."""
        passes, live = [], dict[int, _Pass]()
        latest: _Pass | None = None
        for call in calls:
            if call.is_fetch:
                if call.kind is _Kind.ITERATOR or call.slot not in live:
                    live[call.slot] = _Pass()
                    passes.append(live[call.slot])
                latest = live[call.slot]
                latest.fetches.append(call)
                if call.kind is _Kind.BATCH:
                    latest.batches.append([])
            elif call.is_model and latest and latest.batches:
                latest.batches[-1].append(call)
        learners = [c for c in calls if c.kind is _Kind.FORWARD and c.has_grad and is_trained_on]
        found = []
        for each in passes:
            first = each.fetches[0]
            if first.kind is _Kind.ITERATOR:
                self._feeders.discard(first.slot)
            if first.slot in self._feeders or not each.batches:
                continue
            has_rival = bool(self._feeders) or sum(bool(other.batches) for other in passes) > 1
            if self._is_evaluation(each, learners, is_trained_on, has_rival or each is not latest):
                trailing = [call for call in each.batches[-1] if not (call.has_grad and learners)]
                found.append((first, max([each.fetches[-1], *trailing], key=lambda c: c.last)))
            elif is_trained_on:
                self._feeders.add(first.slot)
        return found

    def _is_evaluation(
        self, each: _Pass, learners: list[_Call], is_trained_on: bool, has_rival: bool
    ) -> bool:
        """Judge a pass. With no rival, nothing else can have fed the training that follows."""
        first, last = each.fetches[0], each.fetches[-1]
        used = [calls for calls in each.batches if calls]
        idle = [calls for calls in used if not any(c.has_grad and c.is_training for c in calls)]
        unlearnt = [calls for calls in used if not any(call.has_grad for call in calls)]
        if first.kind is _Kind.ITERATOR and last.kind is _Kind.EXHAUSTED:  # a whole pass
            is_followed = not is_trained_on or (bool(learners) and learners[-1].first > last.last)
            # A trainer may fetch a short epoch ahead, and a loader reads one batch ahead.
            is_read_ahead = len(used) <= 1 and not has_rival and is_trained_on
            if (is_followed and not is_read_ahead) or (has_rival and len(unlearnt) == len(used)):
                return True
        if is_trained_on and not has_rival:
            return False
        if not any(call.has_grad for call in each.fetches):
            return len(unlearnt) >= len(used) - 1 and (bool(unlearnt) or not is_trained_on)
        is_of_the_model = any(c.slot in self._trained for calls in unlearnt for c in calls)
        is_switched = len(idle) > 1 and (not learners or learners[-1].is_training)
        return is_of_the_model or len(unlearnt) > 1 or is_switched
