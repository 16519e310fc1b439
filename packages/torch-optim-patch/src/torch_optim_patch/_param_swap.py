"""Steps an optimizer on plain tensors, which are swapped in for its DTensor parameters.

Each plain stand-in holds the local shard for a "local" step, or the full value for a "whole" step.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.optim import Optimizer

from torch_optim_patch import _private
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._sharding.groups import params_of
from torch_optim_patch._sharding.shard import Shard, from_local, full_tensor, local_tensor
from torch_optim_patch._sharding.tree import map_tensors
from torch_optim_patch._state.fields import StatePlacement


def state_placement(param: Tensor, adapter: Adapter) -> StatePlacement:
    """Return how this rank's optimizer holds the state of `param`."""
    if not adapter.local_state:
        return StatePlacement(Shard.of(param), param.device, length=None)
    if adapter.stepping == "whole":  # every rank holds the state of the full parameter
        shard = Shard.of(torch.empty(param.shape, device="meta"))
    else:
        shard = Shard.of(param)
    return StatePlacement(shard, param.device, adapter.padded_length(param, prod(shard.shape)))


class ParamSwapper:
    """Swaps the stand-ins in for each step. Between steps, the optimizer holds its real parameters.

    Args:
        adapter: The optimizer's adapter, which chooses the kind of step.
        replicate: After a "whole" step, keep the full state instead of this rank's shard.
    """

    def __init__(self, adapter: Adapter, *, replicate: bool = False) -> None:
        self._adapter, self._optimizer = adapter, adapter.optimizer
        self._replicate = replicate
        self._swaps: dict[Tensor, _SwappedParam] = {}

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
        # Stand-ins are reused between steps, since an optimizer may recognize them by identity.
        old = self._swaps
        self._swaps = {
            p: old.get(p) or _SwappedParam(p, self._adapter) for p in params_of(self._optimizer)
        }
        swaps = list(self._swaps.values())
        loss = None
        if closure is not None and (self._adapter.separately or self._adapter.stepping == "local"):
            with torch.enable_grad():
                loss, closure = closure(), None
        if prepare:
            prepare({p for p in self._swaps if p.grad is not None or (closure and p.requires_grad)})

        pairs: dict[Tensor, Tensor] = {swap.stand_in: swap.param for swap in swaps}
        with self._adapter.around_step(pairs), _substituted(self._optimizer, pairs):
            if self._adapter.stepping == "whole":
                _gather_attributes(self._optimizer)
            if self._adapter.separately:
                with closing(_one_at_a_time(self._optimizer, swaps)) as turns:
                    for swap in turns:
                        with self._swapped_in([swap]):
                            step()
                return loss
            with self._swapped_in(swaps):
                if closure is not None:
                    return step(lambda: _evaluate(closure, self._optimizer, swaps))
                result = step()
        return result if loss is None else loss

    @contextmanager
    def _swapped_in(self, swaps: list["_SwappedParam"]) -> Iterator[None]:
        state, is_gathered = self._optimizer.state, self._adapter.stepping == "whole"
        with torch.no_grad():
            for swap in swaps:
                swap.swap_in()
                map_tensors(full_tensor if is_gathered else local_tensor, state.get(swap.stand_in))
        try:
            yield
            for swap in swaps:
                swap.write_back()
        finally:
            with torch.no_grad():
                for swap in swaps:
                    swap.release()
                    if not self._adapter.local_state:
                        convert = swap.replicate if self._replicate else swap.shard
                        map_tensors(convert, state.get(swap.stand_in))


class _SwappedParam:
    """A parameter and its plain stand-in, which holds memory only during a step."""

    def __init__(self, param: Any, adapter: Adapter) -> None:
        self.param, self._shard = param, Shard.of(param)
        self._is_gathered = adapter.stepping == "whole"
        self._placement = state_placement(param, adapter)
        self.stand_in = nn.Parameter(local_tensor(param).detach().new_empty(0), param.requires_grad)
        if hasattr(param, "grad_dtype"):
            self.stand_in.grad_dtype = None

    def swap_in(self) -> None:
        vars(self.stand_in).update(vars(self.param))
        self.stand_in.requires_grad = self.param.requires_grad
        self.stand_in.data = self._for_step(self.param.detach())
        self.swap_in_gradient()

    def swap_in_gradient(self) -> None:
        self.stand_in.grad = None if self.param.grad is None else self._for_step(self.param.grad)

    @torch.no_grad()
    def write_back(self) -> None:
        """Copy the stand-in's values into the parameter, unless the two share memory."""
        if self._is_gathered:
            values = self._shard.local_view(self.stand_in.data)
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
        return self._shard.distribute(self._shard.local_part(value))

    def replicate(self, value: Tensor) -> Tensor:
        """Wrap full state as a DTensor, so that other methods can combine it with the parameter."""
        mesh = self._shard.mesh
        if not self._is_full_sized(value) or value.device != self.param.device:
            return value
        replicated: Tensor = from_local(value, mesh, [Replicate()] * mesh.ndim, value.shape)
        return replicated

    def _is_full_sized(self, value: Tensor) -> bool:
        is_plain = type(value) is Tensor and value.ndim > 0
        return self._shard.mesh is not None and is_plain and value.shape == self.param.shape

    def _for_step(self, tensor: Tensor) -> Any:
        if self._is_gathered:
            return full_tensor(tensor)
        return self._placement.pad(self._shard.local_part(tensor))


def _evaluate(closure: Callable[[], Any], optimizer: Any, swaps: list[_SwappedParam]) -> Any:
    """Evaluate the closure at the stand-ins' current weights, which L-BFGS moves during a step."""
    for swap in swaps:
        swap.write_back()
    with _substituted(optimizer, {swap.param: swap.stand_in for swap in swaps}):  # for `zero_grad`
        loss = closure()
    with torch.no_grad():
        for swap in swaps:
            swap.swap_in_gradient()
    return loss


@torch.no_grad()
def _gather_attributes(optimizer: Any) -> None:
    """Permanently replace each DTensor that the optimizer keeps outside its state by its value."""
    for name, value in list(vars(optimizer).items()):
        if isinstance(value, Optimizer) and value.state is not optimizer.state:
            map_tensors(full_tensor, value.state)
        elif value is not optimizer.state:
            vars(optimizer)[name] = map_tensors(full_tensor, value)


def _one_at_a_time(optimizer: Any, swaps: list[_SwappedParam]) -> Generator[_SwappedParam]:
    """Yield each parameter that has a gradient, while it is the only one in the groups."""
    groups = [group["params"] for group in optimizer.param_groups]
    members = [list(group) for group in groups]
    by_stand_in = {swap.stand_in: swap for swap in swaps}
    try:
        for group in groups:
            group.clear()
        for group, stand_ins in zip(groups, members, strict=True):
            for stand_in in stand_ins:
                if by_stand_in[stand_in].param.grad is not None:
                    group[:] = [stand_in]
                    yield by_stand_in[stand_in]
            group.clear()
    finally:
        for group, stand_ins in zip(groups, members, strict=True):
            group[:] = stand_ins


@contextmanager
def _substituted(optimizer: Any, pairs: dict[Any, Any]) -> Iterator[None]:
    """Replace each value of `pairs` by its key throughout the optimizer, and undo that at exit."""
    _substitute(optimizer, {id(real): stand_in for stand_in, real in pairs.items()}, set())
    try:
        yield
    finally:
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
