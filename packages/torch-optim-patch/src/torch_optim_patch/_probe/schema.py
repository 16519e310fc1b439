"""The state that an optimizer will have for a parameter, found without touching either."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_optim_patch._adapters import TorchElementwise
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._param_swap import state_placement
from torch_optim_patch._probe import global_state
from torch_optim_patch._probe.clone import (
    PROBE_STEPS,
    OptimizerCloner,
    ProbeParam,
    isolated,
    step_clone,
)
from torch_optim_patch._probe.op_tracer import OpTracer
from torch_optim_patch._sharding.tree import flatten_tree
from torch_optim_patch._state.fields import Elementwise, Field, Replicated, StatePlacement
from torch_optim_patch._state.quantization import Quantized
from torch_optim_patch._state.quantized_field import QuantizedField

# No checkpoint has this key, so loading one fails with it as the message.
UNKNOWN_KEY = "unknown until the first step, so load with torch_optim_patch's LoadPlanner"


@dataclass
class Schema:
    fields: dict[str, Field] = field(default_factory=dict)
    stages: list[frozenset[str]] = field(default_factory=list)
    """The keys before the first step, and after each of the next."""
    nesting: dict[Any, Any] = field(default_factory=dict)
    """An example of the state's containers."""
    lazy_options: dict[str, Field] = field(default_factory=dict)
    """What steps add to the parameter's group."""
    global_schema: "Schema | None" = None
    """What the optimizer keeps for no one parameter."""
    attributes: set[str] = field(default_factory=set)
    """The attributes that steps change."""
    unsaved_attributes: list[str] = field(default_factory=list)
    """Those of them that no state dict can hold."""
    first_reduction: str | None = None
    """An op of the step that looks across a tensor."""

    def observe(self, state: Mapping[Any, Any], param: Tensor | None) -> None:
        flat = flatten_tree(state)
        self.fields |= {key: field_of(key, value, param) for key, value in flat.items()}
        self.stages.append(frozenset(flat))
        self.nesting |= _containers(state)

    def stage_for(self, keys: set[str]) -> frozenset[str]:
        """The earliest set of keys that has all of these."""
        return next((it for it in self.stages if keys <= it), frozenset(self.fields))


class Schemas:
    def __init__(self, cloner: OptimizerCloner, adapter: Adapter) -> None:
        self.cloner, self._adapter = cloner, adapter
        self._known: dict[Any, Schema] = {}
        self._placements: dict[Tensor, StatePlacement] = {}

    def placement(self, param: Tensor) -> StatePlacement:
        placement = self._placements.get(param)
        if not placement or (placement.device, placement.shard.layout.shape) != (
            param.device,
            param.shape,
        ):
            placement = self._placements[param] = state_placement(param, self._adapter)
        return placement

    def forget_parameters(self) -> None:
        self._placements.clear()

    def of(self, group_index: int, index: int, options: Mapping[str, Any] | None = None) -> Schema:
        """For the parameter with that group and index, if the group had these options."""
        group = self.cloner.optimizer.param_groups[group_index]
        param, options = group["params"][index], options or group
        if (outline := self._adapter.outline(param, dict(options))) is not None:
            schema = Schema(lazy_options=dict.fromkeys(self._adapter.lazy_options, Replicated()))
            schema.observe({}, param)
            schema.observe(outline, param)
            return schema

        self.cloner.record_new_groups()
        is_small = type(self._adapter) is TorchElementwise
        shape = (2, 3) if is_small else param.shape
        key = shape, self.cloner.kind(group_index, index, options)
        if key not in self._known:
            # The meta device needs no memory, but not every step can run there.
            is_known = type(self._adapter) is not Adapter
            attempts = [("meta", 2 if is_known else PROBE_STEPS), (param.device, 2)][is_small:]
            for device, steps in attempts:
                with suppress(Exception), isolated():
                    values = torch.ones(shape, dtype=param.dtype, device=device)
                    self._known[key] = self._learn(
                        ProbeParam(group_index, index, values), options, steps
                    )
                    break
            else:  # nothing shows which attributes a step changes, so any tensor may be state
                optimizer = self.cloner.optimizer
                lost = global_state.unsaved_attributes(
                    optimizer, global_state.tensor_attributes(optimizer)
                )
                self._known[key] = Schema(
                    {UNKNOWN_KEY: Replicated()}, [frozenset()], unsaved_attributes=lost
                )
        return self._known[key]

    def _learn(self, probe_param: ProbeParam, options: Mapping[str, Any], steps: int) -> Schema:
        clone = self.cloner.make([probe_param], options)
        adapter, (group,) = type(self._adapter)(clone), clone.param_groups
        (param,), first_options = group["params"], set(group)
        shared, tracer, found = Schema(), OpTracer(), []
        schema, before = Schema(global_schema=shared), global_state.fingerprints(clone)

        def set_gradient() -> None:
            param.grad = torch.randn_like(param)

        for done in range(steps + 1):
            if done:
                with tracer:
                    step_clone(clone, set_gradient)
            after = global_state.fingerprints(clone)
            schema.attributes |= {name for name in after if after[name] != before.get(name)}
            state_dict = global_state.unpatched_state_dict(adapter)
            state = dict(state_dict["state"].get(0, {}))
            schema.observe(adapter.describe(state, param) if state else {}, param)
            found.append(global_state.collect(clone, state_dict, after))
        for values in found:
            changing = {k: v for k, v in values["attributes"].items() if k in schema.attributes}
            shared.observe(values | {"attributes": changing}, None)
        schema.unsaved_attributes = global_state.unsaved_attributes(clone, schema.attributes)
        added = group.keys() - first_options
        schema.lazy_options = {key: field_of(key, group[key], None) for key in sorted(added)}
        schema.first_reduction = tracer.first_reduction
        return schema


def field_of(key: str, value: Any, param: Tensor | None) -> Field:
    if isinstance(value, Field):
        return value
    if isinstance(value, Quantized):
        return QuantizedField(value.format, value.codes.dtype, value.scales.dtype)
    if not isinstance(value, Tensor):
        return Replicated()
    if param is not None and value.shape == param.shape and (value.ndim or key != "step"):
        return Elementwise(value.dtype)
    device = "cpu" if value.device.type == "cpu" and value.ndim == 0 else "meta"
    return Replicated(torch.empty(value.shape, dtype=value.dtype, device=device))


def _containers(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _containers(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple) and not hasattr(tree, "_fields"):
        return type(tree)(map(_containers, tree))
    return None if isinstance(tree, Tensor | Quantized) else tree
