"""Puts the patched `step`, `state_dict` and `load_state_dict` on one optimizer."""

import warnings
from collections import defaultdict
from functools import wraps
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from torch_optim_patch import _private
from torch_optim_patch._checkpoint import load, save
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._probe import global_state
from torch_optim_patch._probe.clone import OptimizerCloner
from torch_optim_patch._sharding.groups import nested_optimizers, param_positions
from torch_optim_patch._state.fields import BLANK
from torch_optim_patch._step import Stepper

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
    if any(map(patch_of, nested_optimizers(inner)[1:])) or (owner and owner.optimizer is not inner):
        raise OptimizerStateError("patch only the wrapper, and not also the optimizer inside it.")
    if (current := patch_of(inner)) is None:
        _Patch(inner, gather).install()
    elif gather and not current.gather:
        if current.has_stepped:
            raise OptimizerStateError("pass gather=True before the optimizer's first step or load.")
        _Patch(inner, gather, current.cloner).install()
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
    def __init__(self, optimizer: Any, gather: bool, cloner: OptimizerCloner | None = None) -> None:
        _private.require_known_dcp()
        self.optimizer, self.gather, self.has_stepped = optimizer, gather, False
        self.cloner = cloner or OptimizerCloner(optimizer)
        self._stepper = Stepper(self.cloner, gather)
        self.adapter, self.schemas = self._stepper.adapter, self._stepper.schemas
        self._template: save.LoadTemplate | None = None
        self._positions: dict[Tensor, tuple[int, int]] | None = None
        self._temporary_options: list[tuple[dict[str, Any], str]] = []

    def install(self) -> None:
        optimizer, earlier = self.optimizer, vars(self.optimizer).get("step")
        has_scheduler = _private.is_schedulers_wrapper(earlier)
        if earlier is not None and not has_scheduler and patch_of(optimizer) is None:
            raise OptimizerStateError(
                "something has already replaced this optimizer's step. Call patch right after "
                "constructing it."
            )
        self._stepper.plan()
        self._warn_if_unsavable()

        # Hooks run once, and see the real parameters.
        hooked = Optimizer.profile_hook_step(lambda _, *args, **kwargs: self._step(*args, **kwargs))

        @wraps(earlier if has_scheduler else type(optimizer).step)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            if has_scheduler:
                _private.tell_scheduler_of_step(optimizer)
            return hooked(optimizer, *args, **kwargs)

        optimizer.step = MethodType(step, optimizer)
        optimizer.state_dict, optimizer.load_state_dict = self.state_dict, self.load_state_dict
        self._wrap_state()

    def state_dict(self) -> dict[str, Any]:
        if _private.dcp_action() == "set":
            self._template = save.LoadTemplate(self.adapter, self.schemas)
            return self._template.state_dict
        self._clear_load_state()
        return save.export(self.adapter, self.schemas)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        template = self._template if _private.dcp_action() else None
        self._clear_load_state()
        self.cloner.record_new_groups()
        load.load(self.adapter, self.schemas, state_dict, template)
        self.has_stepped |= bool(len(self.optimizer.state)) and self.adapter.local_state
        self._wrap_state()

    def stored_keys(self, param: Tensor) -> dict[str, None]:
        """torch takes from a flattened state dict only the keys that the optimizer already has."""
        self._positions = self._positions or param_positions(self.optimizer)
        group_index, index = self._positions[param]
        schema, group = (
            self.schemas.of(group_index, index),
            self.optimizer.param_groups[group_index],
        )
        for key in schema.lazy_options.keys() - group.keys():
            group[key] = BLANK
            self._temporary_options.append((group, key))
        keys = [key for name, field in schema.fields.items() for key in field.keys(name)]
        if schema.global_schema is not None and param is save.global_state_param(self.optimizer):
            keys += [save.GLOBAL_PREFIX + name for name in schema.global_schema.fields]
        return dict.fromkeys(keys)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        self._clear_load_state()
        result = self._stepper.step(*args, **kwargs)
        self.has_stepped = True
        return result

    def _warn_if_unsavable(self) -> None:
        """So that this is not found out at the first checkpoint."""
        if type(self.optimizer).state_dict is not Optimizer.state_dict:
            try:
                global_state.unpatched_state_dict(self.adapter)
            except Exception as error:
                warnings.warn(f"saving may fail: {error}", RuntimeWarning, stacklevel=4)

    def _clear_load_state(self) -> None:
        """Undo what a load has left, also one that torch gave up half way."""
        self._template = self._positions = None
        while self._temporary_options:
            group, key = self._temporary_options.pop()
            group.pop(key, None)
        self._wrap_state()

    def _wrap_state(self) -> None:
        old = self.optimizer.state
        if getattr(old, "patch", None) is not self:
            state = _PatchedState(dict, old)
            state.patch = self
            for holder in nested_optimizers(self.optimizer):
                vars(holder).update({k: state for k, v in vars(holder).items() if v is old})


class _PatchedState(defaultdict[Any, Any]):
    """`optimizer.state`, which has other answers for torch's checkpoint functions alone."""

    patch: _Patch

    def __bool__(self) -> bool:
        # Finding it empty, they would take a hidden step, or give up if there are gradients.
        return len(self) > 0 or _private.dcp_action() is not None

    def __getitem__(self, key: Any) -> Any:
        return self.patch.stored_keys(key) if _private.dcp_action() else super().__getitem__(key)

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())
