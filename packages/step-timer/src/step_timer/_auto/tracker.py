"""Turns the calls that a framework makes into phases and steps.

Each `begin_*` method returns the function to call when the framework's call ends, or None to leave
the call untimed. These methods run on every step with cold caches, where a Python call costs a
third of a microsecond, so they make few calls.
"""

import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from time import perf_counter
from typing import Any

from step_timer import _private
from step_timer._auto.batches import Counts, count, count_call, total
from step_timer._auto.deferred import DeferredRecorder
from step_timer._auto.framework import Framework
from step_timer._events.device_times import kept_alive
from step_timer._events.flops import Flops
from step_timer._events.names import (
    BACKWARD,
    BACKWARD_WAIT,
    CHECKPOINT,
    COMPILE,
    EVALUATION,
    FETCH,
    FORWARD,
    OPTIMIZER,
    OTHER,
    STARTUP,
)

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
End = Callable[[Any], None]
"""A function that takes the call's result, or None if the call raised."""


class Tracker(DeferredRecorder):
    """The recorder of an automatically timed process."""

    __slots__ = (
        "_backward",
        "_framework",
        "_gap_phase",
        "_gradient_hook",
        "_has_gradients",
        "_has_worked",
        "_idle_thread",
        "_known_optimizers",
        "_makes_iterator",
        "_optimizer",
        "_recent_optimizers",
        "_stepped_in_backward",
        "_stepped_optimizers",
        "_switched_modules",
        "_thread",
        "_trained_modules",
        "_training_iterator",
    )

    def __init__(self, out: str | None, started: float) -> None:
        self._thread = get_ident()
        self._idle_thread = self._thread
        """The training thread, or 0 during a timed call. Only calls on this thread are timed."""
        self._gap_phase = STARTUP
        """The phase of the time between timed calls."""
        self._optimizer = 0
        """The id of the optimizer whose update is running, or 0."""
        self._recent_optimizers: dict[int, weakref.ref[Any]] = {}
        """By id, the optimizers that have stepped since the last search for the device."""
        self._known_optimizers = self._recent_optimizers
        self._training_iterator = 0
        """The id of the last iterator that was used before the latest backward pass."""
        self._trained_modules: set[int] = set()
        """The ids of the modules that have been called with gradients enabled."""
        self._switched_modules: set[int] = set()
        """The ids of the modules that were seen to switch between `train()` and `eval()`."""
        self._makes_iterator = self._has_gradients = self._stepped_in_backward = False
        self._backward: str | None = None
        """The phase of the backward pass that is running, if any."""
        self._gradient_hook: Any = None
        self._stepped_optimizers: set[int] = set()
        self._has_worked: bool | None = None
        """Whether a fetch or a pass has run since the last step, or None if none ever has."""
        super().__init__(out, started)

    def begin_iterator(self, framework: Framework, args: Arguments, _: Keywords) -> End | None:
        if end := self.begin_fetch(framework, (None,), {}):
            self._makes_iterator = True
        return end

    def begin_fetch(self, framework: Framework, args: Arguments, _: Keywords) -> End | None:
        if self._idle_thread != get_ident():
            return None
        iterator = id(args[0])
        if self._candidate:
            self._classify_candidate(is_pass_over=iterator != self._iterator)
        self.mark(self._gap_phase)
        if self._fetch_start is None or iterator != self._iterator:
            self._fetch_start = self._buffer.written_events + len(self._labels), len(self._batches)
        self._idle_thread, self._iterator, self._framework = 0, iterator, framework
        return self._end_fetch

    def _end_fetch(self, batch: Any) -> None:
        self.mark(FETCH)
        self._idle_thread, self._has_worked = self._thread, True
        self._stepped_optimizers.clear()
        if self._makes_iterator:
            self._makes_iterator, self._iterator = False, id(batch)
            self._newest_iterator, self._pass_start = self._iterator, self._fetch_start
            if self._training_iterator == self._iterator:  # a freed iterator's id was reused
                self._training_iterator = 0
        elif batch is None:  # the iterator raised `StopIteration`
            self._end_pass()
        elif counts := count(batch, self._framework.tensor):
            self._has_loader = True
            self._batches.append(counts)
        if not self._framework.has_grad():
            self._open_candidate().has_batch = True
        if self._candidate:
            self._candidate.extend()

    def begin_forward(self, framework: Framework, args: Arguments, kwargs: Keywords) -> End | None:
        if self._idle_thread != get_ident():
            return None
        module, has_grad = args[0], framework.has_grad()
        if self._saw_forward:
            self.mark(FORWARD)
        elif self._optimizer and not self._has_gradients:
            self.mark(OTHER)  # Lightning runs the entire step inside the optimizer's
        else:
            self.mark(self._gap_phase)
        self._idle_thread, self._has_worked = 0, True
        if has_grad and module.training:
            self._candidate = self._fetch_start = None
        elif not has_grad or id(module) in self._switched_modules:
            # Eval mode alone is no sign of evaluation, since some programs train in it throughout.
            is_trained = id(module) in self._trained_modules
            is_new_loader = self._pass_start and self._newest_iterator == self._iterator
            may_be_teacher = not is_trained and self._fetch_start and not is_new_loader
            if self._iterator == self._training_iterator:
                self._fetch_start = None  # the batch is for training, as a prompt to generate from
            candidate = self._open_candidate()
            if not may_be_teacher:
                candidate.has_batch = True
            if not has_grad and candidate.count_no_grad_call(
                id(module), is_model_in_eval_mode=is_trained and not module.training
            ):
                return self._end_evaluation_forward
        if has_grad:
            batches = self._batches
            if not (self._has_loader or self._saw_forward):
                if counts := count_call(args, kwargs, framework.tensor):
                    batches.append(counts)
            elif "attention_mask" in kwargs and batches and batches[-1][0] is None:
                self._count_with_mask(count_call(args, kwargs, framework.tensor))
            self._trained_modules.add(id(module))
            self._saw_forward = True
        return self._end_forward

    def _count_with_mask(self, counts: Counts | None) -> None:
        """Count the latest batch again, if only the model's call names its attention mask."""
        if counts and counts[1:] == self._batches[-1][1:]:
            self._batches[-1] = counts

    def _end_forward(self, _: object) -> None:
        self.mark(FORWARD)
        self._idle_thread = self._thread
        if self._candidate:
            self._candidate.extend()

    def _end_evaluation_forward(self, result: object) -> None:
        self._end_forward(result)
        self._classify_candidate(is_pass_over=False)

    def switch_mode(self, module: Any, is_training: bool) -> None:
        """Handle `eval()` and `train()`, which show where evaluation begins and ends."""
        if self._idle_thread != get_ident() or is_training == module.training:
            return
        self._switched_modules.add(id(module))
        if not is_training and not (self._candidate or self._saw_forward):
            self.mark(self._gap_phase)
            self._fetch_start = None
            self._open_candidate()
        elif is_training and (candidate := self._candidate) and not self._saw_forward:
            is_model = id(module) in self._trained_modules or not self._trained_modules
            if (candidate.is_confirmed or is_model) and not candidate.has_one_unused_batch():
                self.mark(self._gap_phase)
                candidate.extend()
                self._confirm(candidate)
            self._candidate = self._fetch_start = None

    def begin_backward(self, framework: Framework, args: Arguments, _: Keywords) -> End | None:
        if self._idle_thread != get_ident() and not self._adopts_this_thread():
            return None
        # The time before is forward even if no call was seen, as in a compiled function.
        self.mark(FORWARD if self._has_started or self._has_worked else STARTUP)
        if not self._has_started:
            self._has_started, self._gap_phase = True, OTHER
        self._idle_thread, self._backward = 0, BACKWARD
        self._has_worked = self._has_gradients = True
        self._candidate = self._fetch_start = self._pass_start = None
        self._training_iterator = self._iterator
        if not self._saw_forward:
            framework.find_model()
        if framework.after_gradients and args:
            self._gradient_hook = framework.after_gradients(args[0], self._end_gradients)
        return self._end_backward

    def _end_gradients(self) -> None:
        if self._backward is BACKWARD:
            self._guarded(lambda: self.mark(BACKWARD))
            self._backward = BACKWARD_WAIT

    def _end_backward(self, _: object) -> None:
        self.mark(self._backward or BACKWARD)
        self._idle_thread, self._backward, self._saw_forward = self._thread, None, False
        if self._gradient_hook is not None:
            self._gradient_hook.remove()
            self._gradient_hook = None
        if self._stepped_in_backward:
            self._end_step()

    def begin_scaler(self, framework: Framework, args: Arguments, kwargs: Keywords) -> End | None:
        """Time `GradScaler.step` as an update, so that a skipped update still counts as a step."""
        optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
        return self.begin_optimizer(framework, (optimizer,), {})

    def begin_optimizer(self, framework: Framework, args: Arguments, _: Keywords) -> End | None:
        if self._backward:
            self._stepped_in_backward = True
        if self._optimizer or (self._idle_thread != get_ident() and not self._adopts_this_thread()):
            return None
        self.mark(self._gap_phase)
        self._has_started, self._optimizer, self._gap_phase = True, id(args[0]), OPTIMIZER
        self._candidate = self._fetch_start = self._pass_start = None
        self._framework = framework
        if self._optimizer not in self._recent_optimizers and isinstance(
            args[0], framework.optimizer
        ):
            self._recent_optimizers[self._optimizer] = weakref.ref(args[0])
        return self._end_optimizer

    def _parameters(self) -> Iterator[Any]:
        if self._recent_optimizers:
            self._known_optimizers, self._recent_optimizers = self._recent_optimizers, {}
        for reference in self._known_optimizers.values():
            yield from _private.parameters_of(reference())

    def _end_optimizer(self, _: object) -> None:
        """Several optimizers make one step, which ends with the first of them."""
        if not (self._has_gradients or self._trained_modules or self.steps):
            self._framework.find_model()  # there was no backward call, as with `autograd.grad`
        self.mark(OPTIMIZER)
        optimizer, stepped = self._optimizer, self._stepped_optimizers
        self._optimizer, self._saw_forward, self._gap_phase = 0, False, OTHER
        if self._has_worked is not False and (not stepped or optimizer in stepped):
            stepped.clear()
            self._end_step()
        stepped.add(optimizer)

    def _end_step(self) -> None:
        batches = self._batches
        tokens, padded, samples = batches[0] if len(batches) == 1 else total(batches)
        batches.clear()
        if self._has_worked:
            self._has_worked = False
        self._has_gradients = self._stepped_in_backward = False
        self._candidate = self._fetch_start = None
        self.step(padded if tokens is None else tokens, samples, padded)

    def _adopts_this_thread(self) -> bool:
        """Make this the training thread, if it runs the first backward pass or update."""
        if self._has_started or not self._idle_thread:
            return False
        self._thread = self._idle_thread = get_ident()
        return True

    def begin_checkpoint(self, *_: object) -> End | None:
        return None if _private.is_pickling_a_tensor(depth=2) else self._begin_section(CHECKPOINT)

    def begin_evaluation(self, *_: object) -> End | None:
        return self._begin_section(EVALUATION)

    def _begin_section(self, name: str) -> End | None:
        # A trainer may save a checkpoint inside its evaluation loop.
        may_nest = self._sections == [(EVALUATION,)] and name != EVALUATION
        if get_ident() != (self._thread if may_nest else self._idle_thread):
            return None
        if not self._saw_forward:
            self._classify_candidate(is_pass_over=True)
        self._enter(name, self._gap_phase)
        self._idle_thread = 0
        return self._end_section

    def _end_section(self, _: object) -> None:
        self._leave()
        self._idle_thread = 0 if self._sections else self._thread

    def begin_compilation(self, *_: object) -> End:
        """Record a pause, since compilation may happen on any thread and inside any phase."""
        start, buffer = perf_counter(), self._buffer
        device = buffer.device
        event = device and device.pause_event()
        return lambda _: buffer.end_pause(
            COMPILE, start, perf_counter(), event if buffer.device is device else None
        )

    def fail(self, error: Exception) -> None:
        """Stop timing for good, after an exception in the timer."""
        self._thread, self._idle_thread, self._has_started = 0, 0, True
        if not self._is_closed:
            self._fail(error)

    def for_forked_child(self, started: float) -> "Tracker":
        """Stop this copy, whose log is the parent's, and return a new tracker for the child."""
        child = Tracker(self._buffer.out, started)
        flops = Flops(**self._buffer.settings["flops"])
        child.configure(self._buffer.out, flops, self._callback, self._every)
        if self._batches:  # their counts may be the parent's device tensors
            kept_alive().append(self._batches)
        self._stop()
        return child
