"""Steps an optimizer on plain tensors, which are swapped in for its DTensor parameters.

Each plain stand-in holds the local shard for a "local" step, or the full value for a "whole" step.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torch_optim_patch import _private
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.groups import nested_optimizers, params_of
from torch_optim_patch._sharding.ranks import Ranks
from torch_optim_patch._sharding.shard import Shard, full_tensor, local_tensor, replicated
from torch_optim_patch._sharding.tree import map_state, map_tensors
from torch_optim_patch._state.fields import StatePlacement
from torch_optim_patch._swap import transfer
from torch_optim_patch._swap.generators import Generators
from torch_optim_patch._swap.owners import Owners
from torch_optim_patch._swap.parts import in_parts
from torch_optim_patch._swap.plan import BUCKET_BYTES, StepPlan

RunPart = Callable[[Collection[Tensor]], None]

_thread = threading.local()


def is_swapping() -> bool:
    """Return whether this thread is inside a step on stand-ins, which inner optimizers see too."""
    return getattr(_thread, "is_swapping", False)


def state_placement(param: Tensor, adapter: Adapter, plan: StepPlan) -> StatePlacement:
    """Return how this rank's optimizer holds the state of `param`, if it holds it."""
    if plan.state == "owned" or (adapter.local_state and plan.stepping == "whole"):
        shard = Shard.of(torch.empty(param.shape, device="meta"))
    else:
        shard = Shard.of(param)
    if not adapter.local_state:
        return StatePlacement(shard, param.device, length=None)
    return StatePlacement(shard, param.device, adapter.padded_length(param, prod(shard.shape)))


class ParamSwapper:
    """Swaps the stand-ins in for each step. Between steps, the optimizer holds its real parameters.

    Args:
        adapter: The optimizer's adapter.
        plan: The kind of step.
        owners: The parameters' owners, if the plan has them compute.
        bucket_bytes: How many bytes of weights an owner works on at a time.
    """

    def __init__(
        self,
        adapter: Adapter,
        plan: StepPlan,
        owners: Owners | None = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        self._adapter, self._optimizer, self._plan = adapter, adapter.optimizer, plan
        self._owners, self._bucket_bytes = owners or Owners(), bucket_bytes
        self._swaps: dict[Tensor, _SwappedParam] = {}
        self._is_random = plan.is_random

    def inherit_stand_ins(self, earlier: "ParamSwapper") -> None:
        """Reuse another swapper's stand-ins, since an optimizer may recognize them by identity."""
        if (earlier._plan.stepping, earlier._plan.state) == (self._plan.stepping, self._plan.state):
            self._swaps = earlier._swaps

    def step(
        self,
        step: Callable[..., Any],
        closure: Callable[[], Any] | None = None,
        prepare: Callable[[set[Tensor]], None] | None = None,
    ) -> Any:
        """Run `step()`, or `step(closure)`, on the stand-ins. A collective.

        Args:
            step: The optimizer's own step.
            closure: The user's closure, which is always evaluated on the real parameters.
            prepare: Called before the step, with the parameters that have a gradient or may get one
                from the closure.
        """
        plan, swaps, loss = self._plan, self._all_swaps(), None
        if closure is not None and (plan.in_parts or plan.stepping == "local"):
            with torch.enable_grad():
                loss, closure = closure(), None
        if prepare:
            prepare({p for p in self._swaps if p.grad is not None or (closure and p.requires_grad)})

        with self._same_draws(closure) as closure, self._substituted(swaps):
            if plan.in_parts:
                self._step_in_parts(step, [swap for swap in swaps if swap.param.grad is not None])
                return loss
            with self._swapped_in(swaps):
                if closure is not None:
                    return step(partial(_evaluate, closure, self._optimizer, swaps))
                result = step()
        return result if loss is None else loss

    def call_on_owners(self, method: Callable[[], Any]) -> None:
        """Run another method that changes the weights from their state. A collective."""
        swaps = self._all_swaps()
        with self._same_draws(None), self._substituted(swaps):
            self._step_in_parts(method, [swap for swap in swaps if swap.param.requires_grad])

    def _all_swaps(self) -> list["_SwappedParam"]:
        old = self._swaps
        self._swaps = {
            param: old.get(param) or _SwappedParam(param, self._adapter, self._plan)
            for param in params_of(self._optimizer)
        }
        return list(self._swaps.values())

    def _step_in_parts(self, step: Callable[[], Any], swaps: list["_SwappedParam"]) -> None:
        plan = self._plan
        with ExitStack() as stack:
            run = stack.enter_context(in_parts(self._optimizer, step, rewinds=plan.rewinds))
            if plan.on_owners and self._is_random:
                run = stack.enter_context(self._with_a_seed_each(run))
            for swap in swaps:
                if not (plan.on_owners and isinstance(swap.param, DTensor)):
                    with self._swapped_in([swap]):
                        run([swap.stand_in])
            if plan.on_owners:
                for bucket in self._owners.buckets((s.param for s in swaps), self._bucket_bytes):
                    self._step_bucket(run, [self._swaps[param] for param in bucket])
            if plan.rewinds and (plan.on_owners or not swaps):
                run([])  # the same call on every rank leaves the same optimizer-wide state

    def _step_bucket(self, run: RunPart, swaps: list["_SwappedParam"]) -> None:
        """Send each parameter to its owner, step it there, and send the result back."""
        state, ranks = self._optimizer.state, Ranks.of(swaps[0].param)
        keys = getattr(self._adapter, "zero_state", ()) if self._plan.state == "sharded" else ()
        there, back = [], []
        with torch.no_grad():
            for swap in swaps:
                changed = [local_tensor(swap.param).detach()]
                changed += [swap.local_state(state[swap.stand_in], key) for key in keys]
                gradient = swap.param.grad
                read = [] if gradient is None else [swap.location.local_part(gradient)]
                owner = self._owners.of(swap.param)
                there.append(transfer.Parcel(swap.location, owner, changed + read))
                back.append(transfer.Parcel(swap.location, owner, changed))
            full = transfer.to_owners(there, ranks)

        mine = {i: swaps[i] for i in full}
        shards = {i: {key: state[mine[i].stand_in][key] for key in keys} for i in mine}
        try:
            for i, swap in mine.items():
                values = iter(full.pop(i))
                weight, moments = next(values), {key: next(values) for key in keys}
                swap.hold(weight, next(values, None))
                if moments:
                    state[swap.stand_in].update(moments)
            if mine:
                run([swap.stand_in for swap in mine.values()])
            for i, swap in mine.items():
                full[i] = [swap.stand_in.data, *(state[swap.stand_in][key] for key in keys)]
        finally:
            for i, swap in mine.items():
                swap.release()
                if shards[i]:
                    state[swap.stand_in].update(shards[i])
        with torch.no_grad():
            transfer.from_owners(back, full, ranks)
        for swap in swaps:
            torch.autograd.graph.increment_version(swap.param)

    @contextmanager
    def _with_a_seed_each(self, run: RunPart) -> Iterator[RunPart]:
        """Step each parameter alone, on random numbers that do not depend on its owner."""
        indices: dict[Tensor, int] = {
            swap.stand_in: i for i, swap in enumerate(self._swaps.values(), 1)
        }

        def run_each(stand_ins: Collection[Tensor]) -> None:
            for part in [[stand_in] for stand_in in stand_ins] or [[]]:
                restart(indices[part[0]] if part else 0)
                run(part)

        with self._generators().seeded_by_index() as restart:
            yield run_each

    @contextmanager
    def _same_draws(self, closure: Callable[[], Any] | None) -> Iterator[Any]:
        """Make the step draw the first rank's random numbers. Yield a closure with its own."""
        plan = self._plan
        is_repeated = plan.stepping == "whole" and not (plan.on_owners or plan.state == "native")
        # An adapter with local state is element-wise, so the ranks need not agree.
        is_watched = is_repeated and not self._adapter.local_state
        if not (self._is_random or is_watched) or not (meshes := Ranks.of_each_mesh(self._swaps)):
            yield closure
            return
        generators = self._generators()
        if not self._is_random:
            before = generators.get_on_device()
            yield closure
            if closure is None and generators.get_on_device() != before:
                self._start_sharing_draws(meshes[0], before)
            return

        def with_own_draws(evaluate: Callable[[], Any]) -> Any:
            with generators.switched_to(own):
                return evaluate()

        with generators.of_first_rank(meshes[0]) as own:
            yield closure and partial(with_own_draws, closure)

    def _start_sharing_draws(self, ranks: Ranks, state_before: bytes) -> None:
        if len(set(ranks.all_gather_objects(state_before))) > 1:
            raise OptimizerStateError(
                f"{type(self._optimizer).__name__} drew random numbers in this step, which no dry "
                "run had shown, and the ranks drew different ones. Seed all ranks alike, or use "
                'patch(optimizer, gather="owner").'
            )
        self._is_random = True

    def _generators(self) -> Generators:
        return Generators(self._optimizer, next(iter(self._swaps)).device)

    @contextmanager
    def _substituted(self, swaps: list["_SwappedParam"]) -> Iterator[None]:
        pairs: dict[Tensor, Tensor] = {swap.stand_in: swap.param for swap in swaps}
        with self._adapter.around_step(pairs), _substituted(self._optimizer, pairs, swapping=True):
            if self._plan.stepping == "whole" and not self._plan.on_owners:
                _gather_attributes(self._optimizer)
            yield

    @contextmanager
    def _swapped_in(self, swaps: list["_SwappedParam"]) -> Iterator[None]:
        state, plan = getattr(self._optimizer, "state", {}), self._plan
        with torch.no_grad():
            for swap in swaps:
                swap.swap_in()
                convert = full_tensor if plan.stepping == "whole" else local_tensor
                map_state(convert, state.get(swap.stand_in))
        try:
            yield
            for swap in swaps:
                swap.write_back()
        finally:
            with torch.no_grad():
                for swap in swaps:
                    swap.release()
                    if not self._adapter.local_state and plan.state != "native":
                        wrap = swap.shard if plan.state == "sharded" else swap.replicate
                        map_tensors(wrap, state.get(swap.stand_in))


class _SwappedParam:
    """A parameter and its plain stand-in, which holds memory only during a step."""

    def __init__(self, param: Any, adapter: Adapter, plan: StepPlan) -> None:
        self.param, self.location = param, Shard.of(param)
        self._is_gathered = plan.stepping == "whole"
        self._placement = state_placement(param, adapter, plan)
        self.stand_in = nn.Parameter(local_tensor(param).detach().new_empty(0), param.requires_grad)
        if hasattr(param, "grad_dtype"):
            self.stand_in.grad_dtype = None

    def hold(self, values: Tensor, gradient: Tensor | None) -> None:
        vars(self.stand_in).update(vars(self.param))
        self.stand_in.requires_grad = self.param.requires_grad
        self.stand_in.data = values
        self.stand_in.grad = gradient

    def swap_in(self) -> None:
        self.hold(self._for_step(self.param.detach()), None)
        self.swap_in_gradient()

    def local_state(self, state: dict[str, Any], key: str) -> Tensor:
        """Return the local shard of a tensor of the state, which starts as zeros."""
        if key not in state:
            zeros = local_tensor(self.param).new_zeros(
                self.location.shape, dtype=self.param.grad.dtype
            )
            state[key] = self.location.distribute(zeros)
        elif not self.location.has_same_placement(state[key]):
            state[key] = self.location.distribute(self.location.local_part(state[key]))
        local: Tensor = local_tensor(state[key])
        return local

    def swap_in_gradient(self) -> None:
        self.stand_in.grad = None if self.param.grad is None else self._for_step(self.param.grad)

    @torch.no_grad()
    def write_back(self) -> None:
        """Copy the stand-in's values into the parameter, unless the two share memory."""
        if self._is_gathered:
            values = self.location.local_view(self.stand_in.data)
        else:
            values = self._placement.trim(self.stand_in.data)
        target = local_tensor(self.param)
        if values.data_ptr() != target.data_ptr():
            target.copy_(values.reshape(target.shape))
        torch.autograd.graph.increment_version(self.param)

    def release(self) -> None:
        self.stand_in.grad = None
        self.stand_in.data = self.stand_in.new_empty(0)

    def shard(self, value: Tensor) -> Tensor:
        """Keep only this rank's shard of a state tensor that has the parameter's shape."""
        if not self._is_full_sized(value):
            return value
        return self.location.distribute(self.location.local_part(value))

    def replicate(self, value: Tensor) -> Tensor:
        """Wrap full state as a DTensor, so that other methods can combine it with the parameter."""
        if not self._is_full_sized(value) or value.device != self.param.device:
            return value
        return replicated(value, self.location.mesh)

    def _is_full_sized(self, value: Tensor) -> bool:
        is_plain = type(value) is Tensor and value.ndim > 0
        return self.location.mesh is not None and is_plain and value.shape == self.param.shape

    def _for_step(self, tensor: Tensor) -> Any:
        if self._is_gathered:
            return full_tensor(tensor)
        return self._placement.pad(self.location.local_part(tensor))


def _evaluate(closure: Callable[[], Any], optimizer: Any, swaps: list[_SwappedParam]) -> Any:
    """Evaluate the closure at the stand-ins' current weights, which L-BFGS moves during a step."""
    for swap in swaps:
        swap.write_back()
    real = {swap.param: swap.stand_in for swap in swaps}
    with _substituted(optimizer, real, swapping=False):  # for `zero_grad`
        loss = closure()
    with torch.no_grad():
        for swap in swaps:
            swap.swap_in_gradient()
    return loss


@torch.no_grad()
def _gather_attributes(optimizer: Any) -> None:
    """Permanently replace each DTensor that the optimizer keeps outside its state by its value."""
    state = getattr(optimizer, "state", None)
    for inner in nested_optimizers(optimizer)[1:]:
        if (inner_state := getattr(inner, "state", state)) is not state:
            map_state(full_tensor, inner_state)
    for name, value in list(vars(optimizer).items()):
        if value is not state:
            vars(optimizer)[name] = map_tensors(full_tensor, value)


@contextmanager
def _substituted(optimizer: Any, pairs: dict[Any, Any], *, swapping: bool) -> Iterator[None]:
    """Replace each value of `pairs` by its key throughout the optimizer, and undo that at exit."""
    _substitute(optimizer, {id(real): stand_in for stand_in, real in pairs.items()}, set())
    was_swapping, _thread.is_swapping = is_swapping(), swapping
    try:
        yield
    finally:
        _thread.is_swapping = was_swapping
        _substitute(optimizer, {id(stand_in): real for stand_in, real in pairs.items()}, set())


def _substitute(holder: Any, replacements: dict[int, Any], seen: set[int]) -> Any:
    """Replace parameters wherever an optimizer, or one inside it, refers to them."""
    if id(holder) in replacements:
        return replacements[id(holder)]
    if type(holder) is tuple:
        return tuple(_substitute(item, replacements, seen) for item in holder)
    if not isinstance(holder, dict | list | set | Optimizer) or id(holder) in seen:
        return holder
    seen.add(id(holder))
    if isinstance(holder, Optimizer):
        for name, value in list(vars(holder).items()):
            if not name.startswith(_private.HOOK_TABLES):
                vars(holder)[name] = _substitute(value, replacements, seen)
    elif isinstance(holder, dict):
        items = [_substitute(item, replacements, seen) for item in holder.items()]
        holder.clear()
        holder.update(items)
    else:
        members = [_substitute(item, replacements, seen) for item in holder]
        holder.clear()
        if isinstance(holder, list):
            holder.extend(members)
        else:
            holder.update(members)
    return holder
