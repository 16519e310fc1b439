"""Installs the patched `step`, `state_dict` and `load_state_dict` on one optimizer."""

import warnings
from collections import defaultdict
from functools import cached_property, wraps
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from torch_optim_patch import _private
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._checkpoint import load, save
from torch_optim_patch._errors import OptimizerStateError, reraise_if_out_of_memory
from torch_optim_patch._probe import global_state
from torch_optim_patch._probe.clone import OptimizerCloner
from torch_optim_patch._probe.schema import Schemas
from torch_optim_patch._sharding.groups import nested_optimizers, param_positions
from torch_optim_patch._state.fields import BLANK
from torch_optim_patch._step import Stepper

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def patch(optimizer: AnyOptimizer, *, gather: bool = False) -> AnyOptimizer:
    """Make an optimizer step, save, resume and reshard correctly under FSDP2.

    Call it on every rank, after `fully_shard` and the optimizer's construction. Then use torch's
    own checkpoint calls as usual. Only this one object changes. A second call does nothing, except
    that it can still turn on `gather` before the first step.

    Args:
        optimizer: Any `torch.optim.Optimizer`, or the wrapper that Accelerate's `prepare` returns.
        gather: Step on full tensors. That is correct for any optimizer, but replicates its state.

    Returns:
        The same optimizer.

    Raises:
        TypeError: `optimizer` is not a `torch.optim.Optimizer`.
        OptimizerStateError: The optimizer could step wrongly on shards, and needs `gather=True` or
            an adapter. It is also raised if the call comes too late, because the optimizer has
            state in another layout or its `step` was replaced, and if both a wrapper and the
            optimizer inside it would be patched.

    Example:
        ```python
        import torch
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
        from torch.distributed.fsdp import fully_shard
        from torch_optim_patch import patch

        torch.distributed.init_process_group()
        model = fully_shard(torch.nn.Linear(8, 5))
        optimizer = patch(torch.optim.Adafactor(model.parameters()))
        model(torch.ones(8)).sum().backward()
        optimizer.step()

        state = get_optimizer_state_dict(model, optimizer)
        dcp.save({"optimizer": state}, checkpoint_id="step-1")
        print(sorted(state["state"]["weight"]))  # ['col_var', 'row_var', 'step']
        ```
    """
    inner = unwrap(optimizer)
    owner = getattr(inner.state, "patch", None)
    wraps_a_patched_optimizer = any(map(patch_of, nested_optimizers(inner)[1:]))
    is_inside_a_patched_wrapper = owner is not None and owner.optimizer is not inner
    if wraps_a_patched_optimizer or is_inside_a_patched_wrapper:
        raise OptimizerStateError("patch only the wrapper, and not also the optimizer inside it.")
    if (current := patch_of(inner)) is None:
        _Patch(inner, gather).install()
    elif gather and not current.gather:
        if current.has_stepped:
            raise OptimizerStateError("pass gather=True before the optimizer's first step or load.")
        _Patch(inner, gather, current.cloner).install()
    return optimizer


def unwrap(optimizer: Any) -> Any:
    """Remove Accelerate's wrapper. Any other wrapper stays, since it may have its own step."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    while type(optimizer).__module__ == "accelerate.optimizer":
        optimizer = vars(optimizer)["optimizer"]
    return optimizer


def patch_of(optimizer: Any) -> "_Patch | None":
    """Return the patch that is installed on the optimizer, if any."""
    return getattr(vars(optimizer).get("state_dict"), "__self__", None)


class _Patch:
    """Holds the patched methods of one optimizer, and what they have learned about it.

    torch must call `state_dict` and `load_state_dict` directly, because `_private.dcp_action` looks
    a fixed number of frames up the stack. The same holds for the methods of `_PatchedState`.
    """

    def __init__(self, optimizer: Any, gather: bool, cloner: OptimizerCloner | None = None) -> None:
        _private.require_known_dcp()
        self._reset(optimizer, gather=gather, has_stepped=False)
        self.cloner = cloner or OptimizerCloner(optimizer)
        self._stepper.check_can_patch()

    def _reset(self, optimizer: Any, *, gather: bool, has_stepped: bool) -> None:
        self.optimizer, self.gather, self.has_stepped = optimizer, gather, has_stepped
        self._template: save.LoadTemplate | None = None
        self._positions: dict[Tensor, tuple[int, int]] | None = None
        self._temporary_options: list[tuple[dict[str, Any], str]] = []

    # An optimizer whose `__getstate__` returns all of its attributes pickles this object too. The
    # cloner and the stepper are left out, and are built again once the optimizer is complete.

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "gather": self.gather, "has_stepped": self.has_stepped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._reset(state["optimizer"], gather=state["gather"], has_stepped=state["has_stepped"])

    @cached_property
    def cloner(self) -> OptimizerCloner:
        return OptimizerCloner(self.optimizer)

    @cached_property
    def _stepper(self) -> Stepper:
        return Stepper(self.cloner, self.gather)

    @property
    def adapter(self) -> Adapter:
        return self._stepper.adapter

    @property
    def schemas(self) -> Schemas:
        return self._stepper.schemas

    def install(self) -> None:
        optimizer, earlier_step = self.optimizer, vars(self.optimizer).get("step")
        has_scheduler = _private.is_schedulers_wrapper(earlier_step)
        if earlier_step is not None and not has_scheduler and patch_of(optimizer) is None:
            raise OptimizerStateError(
                "something has already replaced this optimizer's step. Call patch right after "
                "constructing it."
            )
        self._stepper.plan()
        self._warn_if_unsavable()

        # The hooks wrap the entire step, so that they run once and see the real parameters.
        hooked = Optimizer.profile_hook_step(lambda _, *args, **kwargs: self._step(*args, **kwargs))

        @wraps(earlier_step if has_scheduler else type(optimizer).step)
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
        """Return the keys that a parameter's entry has in a checkpoint.

        torch reads from a flattened state dict only the keys that `optimizer.state` already has.
        """
        self._positions = self._positions or param_positions(self.optimizer)
        group_index, index = self._positions[param]
        schema = self.schemas.of(group_index, index)
        group = self.optimizer.param_groups[group_index]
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
        """Warn now if `state_dict` fails, so that the first checkpoint is no surprise."""
        if type(self.optimizer).state_dict is not Optimizer.state_dict:
            try:
                global_state.unpatched_state_dict(self.adapter)
            except Exception as error:
                reraise_if_out_of_memory(error)
                warnings.warn(f"saving may fail: {error}", RuntimeWarning, stacklevel=4)

    def _clear_load_state(self) -> None:
        """Undo a load's temporary changes, also those of a load that torch abandoned."""
        self._template = self._positions = None
        while self._temporary_options:
            group, key = self._temporary_options.pop()
            group.pop(key, None)
        self._wrap_state()

    def _wrap_state(self) -> None:
        """Make `optimizer.state` a `_PatchedState`, which a load or the user may have replaced."""
        old = self.optimizer.state
        if getattr(old, "patch", None) is not self:
            state = _PatchedState(dict, old)
            state.patch = self
            for holder in nested_optimizers(self.optimizer):
                vars(holder).update({k: state for k, v in vars(holder).items() if v is old})


class _PatchedState(defaultdict[Any, Any]):
    """`optimizer.state`, which behaves differently only for torch's checkpoint functions."""

    patch: _Patch

    def __bool__(self) -> bool:
        # On an empty state, torch would take a hidden step, or give up if there are gradients.
        return len(self) > 0 or _private.dcp_action() is not None

    def __getitem__(self, key: Any) -> Any:
        return self.patch.stored_keys(key) if _private.dcp_action() else super().__getitem__(key)

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())
