"""Chooses how to step an optimizer, from its adapter or from a dry run, and runs the step."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_optim_patch import _private
from torch_optim_patch._adapters import find_adapter
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._errors import OptimizerStateError, needs_gather_error
from torch_optim_patch._param_swap import ParamSwapper
from torch_optim_patch._probe import dry_run
from torch_optim_patch._probe.clone import OptimizerCloner
from torch_optim_patch._probe.schema import Schemas
from torch_optim_patch._sharding.groups import param_positions, params_of
from torch_optim_patch._sharding.shard import redistribute
from torch_optim_patch._sharding.tree import unflatten_tree

_STEP_METHODS = {"step", "_init_group"}


class Stepper:
    """Steps one optimizer: on its DTensors, on local shards, or on gathered tensors."""

    def __init__(self, cloner: OptimizerCloner, gather: bool) -> None:
        self.optimizer = optimizer = cloner.optimizer
        self.cloner, self.gather = cloner, gather
        adapter, overridden = find_adapter(optimizer)
        self._overridden = overridden
        self._is_known = adapter is not None and (
            adapter.local_state or not overridden & _STEP_METHODS
        )
        self.adapter = adapter if adapter is not None and self._is_known else Adapter(optimizer)
        self._may_separate = self._is_known and "step" not in overridden
        if gather:
            self.adapter.stepping = "whole"
        self.schemas = Schemas(self.cloner, self.adapter)
        self._swapper = ParamSwapper(self.adapter, replicate=gather)
        self._planned: object = None
        self._is_sharded = False

    def check_can_patch(self) -> None:
        """Raise if the adapter cannot handle this subclass, or the state that already exists."""
        if self.adapter.local_state:
            _check_local_state(self.adapter, self._overridden, self.gather)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self.plan()
        optimizer, adapter = self.optimizer, self.adapter
        own_step = partial(_private.step_without_hooks(optimizer), optimizer)
        if adapter.stepping == "distributed" or not self._is_sharded:
            if adapter.local_state:
                _align_gradients(optimizer)
            needs_guard = self._is_sharded and not self._is_known
            with dry_run.DTensorGuard(optimizer) if needs_guard else nullcontext():
                return own_step(*args, **kwargs)

        closure, call = _split_closure(own_step, args, kwargs)
        prepare = self._create_zero_state if adapter.starts_at_zero else None
        return self._swapper.step(call, closure, prepare)

    def plan(self) -> None:
        """Decide how to step, unless the parameters are the same as at the last call."""
        params = params_of(self.optimizer)
        if (key := [(id(param), param.requires_grad) for param in params]) == self._planned:
            return
        self.cloner.record_new_groups()
        self.schemas.forget_parameters()
        self._is_sharded = any(isinstance(param, DTensor) for param in params)
        if any(param.is_meta for param in params):
            return
        if self._is_sharded and any(param.requires_grad for param in params):
            adapter = self.adapter
            if not self._is_known and not self.gather:
                is_native = dry_run.runs_on_dtensors(self.cloner, self.schemas)
                adapter.stepping = "distributed" if is_native else "whole"
            if adapter.stepping == "whole" and not self._may_separate:
                adapter.separately = dry_run.steps_separately(self.cloner)
        self._planned = key

    def _create_zero_state(self, params: set[Tensor]) -> None:
        for param, (group_index, index) in param_positions(self.optimizer).items():
            if param in params and not self.optimizer.state.get(param):
                schema = self.schemas.of(group_index, index)
                placement = self.schemas.placement(param)
                zeros = {name: field.zeros(placement) for name, field in schema.fields.items()}
                state = unflatten_tree(zeros, schema.nesting)
                group = self.optimizer.param_groups[group_index]
                self.optimizer.state[param] = self.adapter.restore(state, param, group)


def _check_local_state(adapter: Adapter, overridden: set[str], gather: bool) -> None:
    optimizer = adapter.optimizer
    if "step" in overridden and not gather:
        raise needs_gather_error(optimizer, "has a step of its own")
    if methods := overridden & {"state_dict", "load_state_dict"}:
        raise OptimizerStateError(
            f"{type(optimizer).__name__} has a {min(methods)} of its own, which the patch "
            "would skip. Register an adapter for it."
        )
    is_sharded = any(isinstance(param, DTensor) for param in params_of(optimizer))
    if is_sharded and (gather or adapter.starts_at_zero) and any(optimizer.state.values()):
        raise OptimizerStateError(
            f"{type(optimizer).__name__} already has state, which is laid out for another "
            "kind of step. Call patch before its first step or load."
        )


def _split_closure(step: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, Any]:
    """Return the closure among a step's arguments, and the step with all the others bound."""
    if args and callable(args[0]):
        return args[0], lambda closure=None: step(closure, *args[1:], **kwargs)
    if kwargs.get("closure") is not None:
        return kwargs["closure"], lambda closure=None: step(*args, **kwargs | {"closure": closure})
    return None, partial(step, *args, **kwargs)


def _align_gradients(optimizer: Any) -> None:
    """Place each gradient like its parameter.

    An optimizer that takes the local shards itself would mistake a partial sum for a shard.
    """
    for param in params_of(optimizer):
        if isinstance(param.grad, DTensor) and param.grad.placements != param.placements:
            param.grad = redistribute(param.grad, param.placements)
