"""Turns the calls that a framework makes into phases and steps.

Each `begin_*` gives the function to call when that call ends, or None to let it pass untimed. They
run on every step with cold caches, where a call costs a third of a microsecond, so they make few.
"""

from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

from step_timer import _private
from step_timer._auto.batches import Counts, count, count_call, total
from step_timer._auto.deferred import HoldingRecorder
from step_timer._auto.framework import Framework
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
"""Takes the call's result, or None if it raised."""


class Tracker(HoldingRecorder):
    __slots__ = (
        *("_thread", "_open_to", "_gap", "_framework", "_makes_iterator", "_trained", "_switched"),
        *("_backward", "_handle", "_has_gradients", "_optimizer", "_stepped", "_has_worked"),
        *("_stepped_in_backward", "_trains_on"),
    )

    def __init__(self, out: str | None, started: float) -> None:
        self._thread = self._open_to = get_ident()
        """`_open_to` is 0 during a timed call. Its inner calls pass, as do other threads'."""
        self._gap = STARTUP
        """The phase of the time between calls."""
        self._optimizer = self._trains_on = 0
        """The ids of objects. `_trains_on` is the iterator before the latest backward pass."""
        self._trained: set[int] = set()
        self._switched: set[int] = set()
        self._makes_iterator = self._has_gradients = self._stepped_in_backward = False
        self._backward: str | None = None
        self._handle: Any = None
        self._stepped: set[int] = set()
        self._has_worked: bool | None = None
        """Since the last step. None in a program whose work has never been seen."""
        super().__init__(out, started)

    def begin_iterator(self, framework: Framework, args: Arguments, _: Keywords) -> End | None:
        if end := self.begin_fetch(framework, (None,), {}):
            self._makes_iterator = True
        return end

    def begin_fetch(self, framework: Framework, args: Arguments, _: Keywords) -> End | None:
        if self._open_to != get_ident():
            return None
        iterator = id(args[0])
        if self._doubt:
            self._judge(is_over=iterator != self._iterator)
        self.mark(self._gap)
        if self._fetched_at is None or iterator != self._iterator:
            self._fetched_at = self._tape.written_events + len(self._labels), len(self._batches)
        self._open_to, self._iterator, self._framework = 0, iterator, framework
        return self._end_fetch

    def _end_fetch(self, batch: Any) -> None:
        self.mark(FETCH)
        self._open_to, self._has_worked = self._thread, True
        self._stepped.clear()
        if self._makes_iterator:
            self._makes_iterator, self._iterator = False, id(batch)
            self._pass, self._pass_at = self._iterator, self._fetched_at
            if self._trains_on == self._iterator:  # the id of one that is gone
                self._trains_on = 0
        elif batch is None:
            self._end_pass()
        elif counts := count(batch, self._framework.tensor):
            self._has_loader = True
            self._batches.append(counts)
        if not self._framework.has_grad():
            self._suspect().has_batch = True
        if self._doubt:
            self._doubt.extend()

    def begin_forward(self, framework: Framework, args: Arguments, kwargs: Keywords) -> End | None:
        if self._open_to != get_ident():
            return None
        module, has_grad = args[0], framework.has_grad()
        if self._saw_forward:
            self.mark(FORWARD)
        else:  # Lightning runs the whole step inside the optimizer's
            self.mark(OTHER if self._optimizer and not self._has_gradients else self._gap)
        self._open_to, self._has_worked = 0, True
        if has_grad and module.training:
            self._doubt = self._fetched_at = None
        elif not has_grad or id(module) in self._switched:  # some train in eval mode throughout
            is_trained = id(module) in self._trained
            is_new_loader = self._pass_at and self._pass == self._iterator
            may_be_teacher = not is_trained and self._fetched_at and not is_new_loader
            if self._iterator == self._trains_on:  # as with a prompt: its batch is for training
                self._fetched_at = None
            doubt = self._suspect()
            doubt.has_batch |= not may_be_teacher
            is_plain = is_trained and not module.training
            if not has_grad and doubt.is_proved_by(id(module), is_plain=is_plain):
                return self._end_evaluation_forward
        if has_grad:
            batches = self._batches
            if not (self._has_loader or self._saw_forward):
                batches += filter(None, [count_call(args, kwargs, framework.tensor)])
            elif "attention_mask" in kwargs and batches and batches[-1][0] is None:
                self._count_with_mask(count_call(args, kwargs, framework.tensor))
            self._trained.add(id(module))
            self._saw_forward = True
        return self._end_forward

    def _count_with_mask(self, counts: Counts | None) -> None:
        """The loader's batch had no mask by name, and the model's call has one."""
        if counts and counts[1:] == self._batches[-1][1:]:
            self._batches[-1] = counts

    def _end_forward(self, _: object) -> None:
        self.mark(FORWARD)
        self._open_to = self._thread
        if self._doubt:
            self._doubt.extend()

    def _end_evaluation_forward(self, result: object) -> None:
        self._end_forward(result)
        self._judge(is_over=False)

    def switch_mode(self, module: Any, is_training: bool) -> None:
        """`eval()` and `train()` show where evaluation begins and ends."""
        if self._open_to != get_ident() or is_training == module.training:
            return
        self._switched.add(id(module))
        if not is_training and not (self._doubt or self._saw_forward):
            self.mark(self._gap)
            self._fetched_at = None
            self._suspect()
        elif is_training and (doubt := self._doubt) and not self._saw_forward:
            is_model = id(module) in self._trained or not self._trained
            if (doubt.is_confirmed or is_model) and not doubt.has_one_unused_batch():
                self.mark(self._gap)
                doubt.extend()
                self._confirm(doubt)
            self._doubt = self._fetched_at = None

    def begin_backward(self, framework: Framework, args: Arguments, _: Keywords) -> End | None:
        if self._open_to != get_ident() and not self._adopts_this_thread():
            return None
        # With no forward call in sight, as in a compiled function, the time before is its time.
        self.mark(FORWARD if self._has_started or self._has_worked else STARTUP)
        if not self._has_started:
            self._has_started, self._gap = True, OTHER
        self._open_to, self._backward = 0, BACKWARD
        self._has_worked = self._has_gradients = True
        self._doubt = self._fetched_at = self._pass_at = None
        self._trains_on = self._iterator
        if not self._saw_forward:
            framework.find_model()
        if framework.after_gradients and args:
            self._handle = framework.after_gradients(args[0], self._end_gradients)
        return self._end_backward

    def _end_gradients(self) -> None:
        if self._backward is BACKWARD:
            self._guarded(lambda: self.mark(BACKWARD))
            self._backward = BACKWARD_WAIT

    def _end_backward(self, _: object) -> None:
        self.mark(self._backward or BACKWARD)
        self._open_to, self._backward, self._saw_forward = self._thread, None, False
        if self._handle is not None:
            self._handle.remove()
            self._handle = None
        if self._stepped_in_backward:
            self._end_step()

    def begin_scaler(self, framework: Framework, args: Arguments, kwargs: Keywords) -> End | None:
        """An update that a scaler skips is a step all the same."""
        return self.begin_optimizer(framework, args[1:] or (kwargs.get("optimizer"),), {})

    def begin_optimizer(self, framework: Framework, args: Arguments, _: Keywords) -> End | None:
        if self._backward:
            self._stepped_in_backward = True
        if self._optimizer or (self._open_to != get_ident() and not self._adopts_this_thread()):
            return None
        self.mark(self._gap)
        self._has_started, self._optimizer, self._gap = True, id(args[0]), OPTIMIZER
        self._doubt = self._fetched_at = self._pass_at = None
        self._framework = framework
        return self._end_optimizer

    def _end_optimizer(self, _: object) -> None:
        """Several optimizers make one step, which ends with the first of them."""
        if not (self._has_gradients or self._trained or self.steps):  # as with `autograd.grad`
            self._framework.find_model()
        self.mark(OPTIMIZER)
        optimizer, stepped = self._optimizer, self._stepped
        self._optimizer, self._saw_forward, self._gap = 0, False, OTHER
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
        self._doubt = self._fetched_at = None
        self.step(padded if tokens is None else tokens, samples, padded)

    def _adopts_this_thread(self) -> bool:
        """The training thread is the one that makes the first backward pass or update."""
        if self._has_started or not self._open_to:
            return False
        self._thread = self._open_to = get_ident()
        return True

    def begin_checkpoint(self, *_: object) -> End | None:
        return None if _private.is_pickling_a_tensor(depth=2) else self._begin_section(CHECKPOINT)

    def begin_evaluation(self, *_: object) -> End | None:
        return self._begin_section(EVALUATION)

    def _begin_section(self, name: str) -> End | None:
        may_nest = self._sections == [(EVALUATION,)] and name != EVALUATION
        if get_ident() != (self._thread if may_nest else self._open_to):
            return None
        if not self._saw_forward:
            self._judge(is_over=True)
        self._enter(name, self._gap)
        self._open_to = 0
        return self._end_section

    def _end_section(self, _: object) -> None:
        self._leave()
        self._open_to = 0 if self._sections else self._thread

    def begin_compilation(self, *_: object) -> End:
        """It may happen on any thread, and within any phase."""
        start = perf_counter()
        return lambda _: self._tape.pauses[COMPILE].append((start, perf_counter()))

    def fail(self, error: Exception) -> None:
        self._thread, self._open_to, self._has_started = 0, 0, True  # no call is timed any more
        if not self._is_closed:
            self._fail(error)

    def successor(self, started: float) -> "Tracker":
        """The tracker for a forked child, which leaves this one's log to the parent."""
        child, flops = Tracker(self._tape.out, started), Flops(**self._tape.settings["flops"])
        child.configure(self._tape.out, flops, self._callback, self._every)
        self._stop()
        return child
