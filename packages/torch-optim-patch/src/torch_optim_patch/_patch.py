"""Puts the patched `step`, `state_dict` and `load_state_dict` on one optimizer."""

import warnings
from collections import defaultdict
from contextlib import nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torch_optim_patch import _loading, _private, _rehearsal, _saving, _shared
from torch_optim_patch._adapters import find_adapter
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._errors import OptimizerStateError, needs_gather
from torch_optim_patch._fields import BLANK
from torch_optim_patch._lending import Lender, nested, params_of
from torch_optim_patch._schema import Schemas
from torch_optim_patch._tree import rebuild
from torch_optim_patch._twin import Twins

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def patch(optimizer: AnyOptimizer, *, gather: bool = False) -> AnyOptimizer:
    """Make this optimizer step, save, resume and reshard correctly, through torch's own calls.

    Call it on every rank, after constructing the optimizer. It returns the same object, and a
    second call does nothing, except that `gather=True` can still be turned on before any step.

    Args:
        gather: Step on whole tensors. That is right for any optimizer, but replicates its state.

    Raises:
        OptimizerStateError: The optimizer could step wrongly on shards, and needs `gather=True`.
    """
    inner = unwrap(optimizer)
    owner = getattr(inner.state, "patch", None)
    if any(map(patch_of, nested(inner)[1:])) or (owner and owner.optimizer is not inner):
        raise OptimizerStateError("patch only the wrapper, and not also the optimizer inside it.")
    if (current := patch_of(inner)) is None:
        _Patch(inner, gather).install()
    elif gather and not current.gather:
        if current.has_stepped:
            raise OptimizerStateError("pass gather=True before the optimizer's first step or load.")
        _Patch(inner, gather, current.twins).install()
    return optimizer


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's wrapper. Any other wrapper may have a step of its own."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    while type(optimizer).__module__ == "accelerate.optimizer":
        optimizer = vars(optimizer)["optimizer"]
    return optimizer


def patch_of(optimizer: Any) -> "_Patch | None":
    return getattr(vars(optimizer).get("state_dict"), "__self__", None)


class _Patch:
    def __init__(self, optimizer: Any, gather: bool, twins: Twins | None = None) -> None:
        _private.require_known_dcp()
        self.optimizer, self.gather, self.has_stepped = optimizer, gather, False
        self.twins = twins or Twins(optimizer)
        adapter, overridden = find_adapter(optimizer)
        if adapter is not None and adapter.local_state:
            if "step" in overridden and not gather:
                raise needs_gather(optimizer, "has a step of its own")
            if own := overridden & {"state_dict", "load_state_dict"}:
                raise OptimizerStateError(
                    f"{type(optimizer).__name__} has a {min(own)} of its own, which the patch "
                    "would pass over. Register an adapter for it."
                )
            is_sharded = any(isinstance(param, DTensor) for param in params_of(optimizer))
            if is_sharded and (gather or adapter.starts_at_zero) and any(optimizer.state.values()):
                raise OptimizerStateError(
                    f"{type(optimizer).__name__} already has state, which is laid out for another "
                    "kind of step. Call patch before its first step or load."
                )
        self._is_known = adapter is not None and (adapter.local_state or not overridden & _STEPS)
        self.adapter = adapter if adapter is not None and self._is_known else Adapter(optimizer)
        self._may_separate = self._is_known and "step" not in overridden
        if gather:
            self.adapter.stepping = "whole"
        self.schemas = Schemas(self.twins, self.adapter)
        self._lender = Lender(self.adapter, replicate=gather)
        self._planned: object = None
        self._is_sharded = False
        self._form: _saving.Form | None = None
        self._positions: dict[Tensor, tuple[int, int]] | None = None
        self._borrowed_options: list[tuple[dict[str, Any], str]] = []

    def install(self) -> None:
        optimizer, earlier = self.optimizer, vars(self.optimizer).get("step")
        has_scheduler = _private.is_schedulers_wrapper(earlier)
        if earlier is not None and not has_scheduler and patch_of(optimizer) is None:
            raise OptimizerStateError(
                "something has already replaced this optimizer's step. Call patch right after "
                "constructing it."
            )
        self._plan()
        self._warn_unless_it_saves()

        # Hooks run once, and see the real parameters.
        hooked = Optimizer.profile_hook_step(lambda _, *args, **kwargs: self._step(*args, **kwargs))

        @wraps(earlier if has_scheduler else type(optimizer).step)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            if has_scheduler:
                _private.tell_scheduler_of_step(optimizer)
            return hooked(optimizer, *args, **kwargs)

        optimizer.step = MethodType(step, optimizer)
        optimizer.state_dict, optimizer.load_state_dict = self.state_dict, self.load_state_dict
        self._watch_state()

    def state_dict(self) -> dict[str, Any]:
        if _private.dcp_action() == "set":
            self._form = _saving.Form(self.adapter, self.schemas)
            return self._form.state_dict
        self._tidy()
        return _saving.export(self.adapter, self.schemas)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        form = self._form if _private.dcp_action() else None
        self._tidy()
        self.twins.notice_new_groups()
        _loading.load(self.adapter, self.schemas, state_dict, form)
        self.has_stepped |= bool(len(self.optimizer.state)) and self.adapter.local_state
        self._watch_state()

    def stored_keys(self, param: Tensor) -> dict[str, None]:
        """torch takes from a flattened state dict only the keys that the optimizer already has."""
        if self._positions is None:
            groups = enumerate(self.optimizer.param_groups)
            self._positions = {p: (i, j) for i, it in groups for j, p in enumerate(it["params"])}
        number, index = self._positions[param]
        schema, group = self.schemas.of(number, index), self.optimizer.param_groups[number]
        for key in schema.lazy_options.keys() - group.keys():
            group[key] = BLANK
            self._borrowed_options.append((group, key))
        keys = [key for name, field in schema.fields.items() for key in field.keys(name)]
        if schema.shared is not None and param is _saving.carrier(self.optimizer):
            keys += [_saving.SHARED + name for name in schema.shared.fields]
        return dict.fromkeys(keys)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        self._tidy()
        self._plan()
        self.has_stepped = True
        optimizer, adapter = self.optimizer, self.adapter
        own = partial(_private.step_without_hooks(optimizer), optimizer)
        if adapter.stepping == "distributed" or not self._is_sharded:
            if adapter.local_state:
                _align_gradients(optimizer)
            with (
                _rehearsal.DTensorGuard(optimizer)
                if self._is_sharded and not self._is_known
                else nullcontext()
            ):
                return own(*args, **kwargs)

        closure, call = _without_closure(own, args, kwargs)
        if adapter.starts_at_zero:
            if closure is not None:  # it makes the gradients, which say who needs state
                with torch.enable_grad():
                    loss = closure()
                closure = lambda: loss  # noqa: E731
            self._start_state()
        return self._lender.step(call, closure)

    def _plan(self) -> None:
        """Decide how to step, again whenever the parameters are others."""
        params = params_of(self.optimizer)
        if (key := [(id(it), it.requires_grad) for it in params]) == self._planned:
            return
        self.twins.notice_new_groups()
        self.schemas.forget_parameters()
        self._is_sharded = any(isinstance(param, DTensor) for param in params)
        if any(param.is_meta for param in params):
            return
        if self._is_sharded and any(param.requires_grad for param in params):
            adapter = self.adapter
            if not self._is_known and not self.gather:
                is_native = _rehearsal.runs_on_dtensors(self.twins, self.schemas)
                adapter.stepping = "distributed" if is_native else "whole"
            if adapter.stepping == "whole" and not self._may_separate:
                adapter.separately = _rehearsal.steps_separately(self.twins)
        self._planned = key

    def _warn_unless_it_saves(self) -> None:
        """So that this is not found out at the first checkpoint."""
        if type(self.optimizer).state_dict is not Optimizer.state_dict:
            try:
                _shared.own_state_dict(self.adapter)
            except Exception as error:
                warnings.warn(f"saving may fail: {error}", RuntimeWarning, stacklevel=4)

    def _start_state(self) -> None:
        for number, group in enumerate(self.optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                if param.grad is not None and not self.optimizer.state.get(param):
                    schema, place = self.schemas.of(number, index), self.schemas.place(param)
                    zeros = {name: field.zeros(place) for name, field in schema.fields.items()}
                    state = rebuild(zeros, schema.nesting)
                    self.optimizer.state[param] = self.adapter.restore(state, param, group)

    def _tidy(self) -> None:
        """Undo what a load has left, also one that torch gave up half way."""
        self._form = self._positions = None
        while self._borrowed_options:
            group, key = self._borrowed_options.pop()
            group.pop(key, None)
        self._watch_state()

    def _watch_state(self) -> None:
        old = self.optimizer.state
        if getattr(old, "patch", None) is not self:
            state = _State(dict, old)
            state.patch = self
            for holder in nested(self.optimizer):
                vars(holder).update({k: state for k, v in vars(holder).items() if v is old})


_STEPS = {"step", "_init_group"}


class _State(defaultdict[Any, Any]):
    """`optimizer.state`, which has other answers for torch's checkpoint functions alone."""

    patch: _Patch

    def __bool__(self) -> bool:
        # Finding it empty, they would take a hidden step, or give up if there are gradients.
        return len(self) > 0 or _private.dcp_action() is not None

    def __getitem__(self, key: Any) -> Any:
        return self.patch.stored_keys(key) if _private.dcp_action() else super().__getitem__(key)

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())


def _without_closure(step: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, Any]:
    """The closure among a step's arguments, and the step with another or none in its place."""
    if args and callable(args[0]):
        return args[0], lambda closure=None: step(closure, *args[1:], **kwargs)
    if kwargs.get("closure") is not None:
        return kwargs["closure"], lambda closure=None: step(*args, **kwargs | {"closure": closure})
    return None, partial(step, *args, **kwargs)


def _align_gradients(optimizer: Any) -> None:
    """An optimizer that takes the shards by itself would also take a partial sum for one."""
    for param in params_of(optimizer):
        if isinstance(param.grad, DTensor) and param.grad.placements != param.placements:
            param.grad = param.grad.redistribute(placements=param.placements)
