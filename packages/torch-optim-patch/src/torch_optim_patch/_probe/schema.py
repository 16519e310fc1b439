"""The state that an optimizer will have for a parameter, found without touching either."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_optim_patch._adapters import TorchElementwise
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._param_swap import place_of
from torch_optim_patch._probe import clone, global_state
from torch_optim_patch._probe.op_tracer import Watch
from torch_optim_patch._sharding.tree import leaves
from torch_optim_patch._state.fields import Elementwise, Field, Place, Whole
from torch_optim_patch._state.quantization import Quantized
from torch_optim_patch._state.quantized_field import Blocks

# No checkpoint has this key, so loading one fails with it as the message.
UNKNOWN = "unknown until the first step, so load with torch_optim_patch's LoadPlanner"


@dataclass
class Schema:
    fields: dict[str, Field] = field(default_factory=dict)
    stages: list[frozenset[str]] = field(default_factory=list)
    """The keys before the first step, and after each of the next."""
    nesting: dict[Any, Any] = field(default_factory=dict)
    """An example of the state's containers."""
    lazy_options: dict[str, Field] = field(default_factory=dict)
    """What steps add to the parameter's group."""
    shared: "Schema | None" = None
    """What the optimizer keeps for no one parameter."""
    attributes: set[str] = field(default_factory=set)
    """The attributes that steps change."""
    left_behind: list[str] = field(default_factory=list)
    """Those of them that no state dict can hold."""
    across: str | None = None
    """An op of the step that looks across a tensor."""

    def observe(self, state: Mapping[Any, Any], param: Tensor | None) -> None:
        flat = leaves(state)
        self.fields |= {key: field_of(key, value, param) for key, value in flat.items()}
        self.stages.append(frozenset(flat))
        self.nesting |= _containers(state)

    def stage_for(self, keys: set[str]) -> frozenset[str]:
        """The earliest set of keys that has all of these."""
        return next((it for it in self.stages if keys <= it), frozenset(self.fields))


class Schemas:
    def __init__(self, twins: clone.Twins, adapter: Adapter) -> None:
        self.twins, self._adapter = twins, adapter
        self._known: dict[Any, Schema] = {}
        self._places: dict[Tensor, Place] = {}

    def place(self, param: Tensor) -> Place:
        place = self._places.get(param)
        if not place or (place.device, place.shard.layout.shape) != (param.device, param.shape):
            place = self._places[param] = place_of(param, self._adapter)
        return place

    def forget_parameters(self) -> None:
        self._places.clear()

    def of(self, number: int, index: int, options: Mapping[str, Any] | None = None) -> Schema:
        """For the parameter with that group and index, if the group had these options."""
        group = self.twins.optimizer.param_groups[number]
        param, options = group["params"][index], options or group
        if (outline := self._adapter.outline(param, dict(options))) is not None:
            schema = Schema(lazy_options=dict.fromkeys(self._adapter.lazy_options, Whole()))
            schema.observe({}, param)
            schema.observe(outline, param)
            return schema

        self.twins.notice_new_groups()
        is_small = type(self._adapter) is TorchElementwise
        shape = (2, 3) if is_small else param.shape
        key = shape, self.twins.kind(number, index, options)
        if key not in self._known:
            # The meta device needs no memory, but not every step can run there.
            is_known = type(self._adapter) is not Adapter
            attempts = [("meta", 2 if is_known else clone.STEPS), (param.device, 2)][is_small:]
            for device, steps in attempts:
                with suppress(Exception), clone.isolated():
                    values = torch.ones(shape, dtype=param.dtype, device=device)
                    self._known[key] = self._learn(
                        clone.Role(number, index, values), options, steps
                    )
                    break
            else:  # nothing shows which attributes a step changes, so any tensor may be state
                optimizer = self.twins.optimizer
                lost = global_state.left_behind(optimizer, global_state.holding_tensors(optimizer))
                self._known[key] = Schema({UNKNOWN: Whole()}, [frozenset()], left_behind=lost)
        return self._known[key]

    def _learn(self, role: clone.Role, options: Mapping[str, Any], steps: int) -> Schema:
        twin = self.twins.make([role], options)
        adapter, (group,) = type(self._adapter)(twin), twin.param_groups
        (param,), first_options = group["params"], set(group)
        shared, watch, found = Schema(), Watch(), []
        schema, before = Schema(shared=shared), global_state.fingerprints(twin)

        def set_gradient() -> None:
            param.grad = torch.randn_like(param)

        for done in range(steps + 1):
            if done:
                with watch:
                    clone.step(twin, set_gradient)
            after = global_state.fingerprints(twin)
            schema.attributes |= {name for name in after if after[name] != before.get(name)}
            state_dict = global_state.own_state_dict(adapter)
            state = dict(state_dict["state"].get(0, {}))
            schema.observe(adapter.describe(state, param) if state else {}, param)
            found.append(global_state.collect(twin, state_dict, after))
        for values in found:
            changing = {k: v for k, v in values["attributes"].items() if k in schema.attributes}
            shared.observe(values | {"attributes": changing}, None)
        schema.left_behind = global_state.left_behind(twin, schema.attributes)
        added = group.keys() - first_options
        schema.lazy_options = {key: field_of(key, group[key], None) for key in sorted(added)}
        schema.across = watch.across
        return schema


def field_of(key: str, value: Any, param: Tensor | None) -> Field:
    if isinstance(value, Field):
        return value
    if isinstance(value, Quantized):
        return Blocks(value.format, value.codes.dtype, value.scales.dtype)
    if not isinstance(value, Tensor):
        return Whole()
    if param is not None and value.shape == param.shape and (value.ndim or key != "step"):
        return Elementwise(value.dtype)
    device = "cpu" if value.device.type == "cpu" and value.ndim == 0 else "meta"
    return Whole(torch.empty(value.shape, dtype=value.dtype, device=device))


def _containers(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _containers(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple) and not hasattr(tree, "_fields"):
        return type(tree)(map(_containers, tree))
    return None if isinstance(tree, Tensor | Quantized) else tree
