"""Builds state dicts whose keys and shapes depend on neither the world size nor the step count."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_optim_patch._checkpoint.keys import (
    GLOBAL_PREFIX,
    KEYS,
    ORDER_SUFFIX,
    global_state_param,
    param_refs,
)
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._probe import global_state
from torch_optim_patch._probe.schema import Schema, Schemas, field_of
from torch_optim_patch._sharding.shard import local_tensor
from torch_optim_patch._sharding.tree import flatten_tree, map_state
from torch_optim_patch._state.fields import Entry, StatePlacement, can_be_blank, is_blank


@torch.no_grad()
def export(schemas: Schemas, attributes: dict[Tensor, Entry]) -> dict[str, Any]:
    """Build the state dict. State that does not exist yet is blank.

    The entry of a parameter whose state another rank owns has none of that state.

    Args:
        schemas: Those of the optimizer.
        attributes: More keys for each parameter's entry.
    """
    adapter, optimizer = schemas.adapter, schemas.adapter.optimizer
    unpatched = global_state.unpatched_state_dict(adapter)
    entries, groups, global_param = {}, unpatched["param_groups"], global_state_param(optimizer)
    for ref in param_refs(optimizer, unpatched):
        param, state = ref.param, dict(unpatched["state"].get(ref.key) or {})
        if not (state or param.requires_grad or attributes.get(param)):
            continue
        schema, placement = schemas.of(ref.group, ref.position), schemas.placement(param)
        if schemas.plan.state == "owned" and _holds_dtensor(state):
            raise OptimizerStateError(
                f"something other than {type(optimizer).__name__}'s step, such as a wrapper, keeps "
                "sharded tensors in its state, which one rank alone should hold. Use gather=True."
            )
        entry: Entry = {}
        if (state or param.requires_grad) and not schemas.is_elsewhere(param):
            described = adapter.describe(state, param) if state else {}
            entry = _entry(described, schema, placement, param)
        if param is global_param and schema.global_schema is not None:
            names = schemas.cloner.changed_scalars() if schema.is_unknown else schema.attributes
            values = global_state.collect(optimizer, unpatched, names)
            stored = _entry(values, schema.global_schema, placement, param=None)
            entry |= {GLOBAL_PREFIX + key: value for key, value in stored.items()}
        for key, field in schema.lazy_options.items():
            if key not in groups[ref.group]:
                groups[ref.group] |= field.blank(key, placement)
        entries[ref.key] = entry | attributes.get(param, {})
    return {"state": entries, "param_groups": groups}


def predicted_keys(schema: Schema, *, with_global_state: bool) -> list[str]:
    """Return the keys that `export` gives an entry whose state is as predicted."""
    keys = [key for name, field in schema.fields.items() for key in field.keys(name)]
    if with_global_state and schema.global_schema is not None:
        keys += [GLOBAL_PREFIX + name for name in schema.global_schema.fields]
    return keys


def _entry(state: Entry, schema: Schema, placement: StatePlacement, param: Tensor | None) -> Entry:
    """Convert one parameter's state to its stored form, with blanks for the missing fields."""
    flat = flatten_tree(state, like=schema.nesting)
    is_predicted = not flat or frozenset(flat) in schema.stages
    entry: Entry = {}
    for key, value in flat.items():
        field = schema.fields.get(key)
        if field is None or not field.fits(value, placement):
            field, is_predicted = field_of(key, value, param), False
        if not isinstance(value, Tensor) and _holds_dtensor(value):
            raise OptimizerStateError(
                f"the state's {key!r} is a {type(value).__name__} that holds sharded tensors, "
                "which a checkpoint cannot rebuild. Use gather=True, or keep them in a dictionary."
            )
        stored = field.store(key, value, placement)
        entry |= {name: _unlike_a_blank(item) for name, item in stored.items()}
        if placement.length is None and (order := _memory_order(value)):
            entry[key + ORDER_SUFFIX] = order
    if not is_predicted:
        return entry | {KEYS: sorted(flat)}
    for key, field in schema.fields.items():
        if key not in flat:
            entry = field.blank(key, placement) | entry
    return entry


def _unlike_a_blank(value: Any) -> Any:
    """Turn real state that is all -0.0, as the negative of a zero gradient is, into +0.0."""
    return value + 0.0 if can_be_blank(local_tensor(value)) and is_blank(value) else value


def _memory_order(value: Any) -> list[int] | None:
    """Return the order of an unsharded tensor's dimensions, unless it is the usual one.

    A matrix product rounds differently for a transposed operand, such as the result of `qr`.
    """
    if isinstance(value, DTensor) and all(each.is_replicate() for each in value.placements):
        value = value.to_local()
    if type(value) is not Tensor or value.layout != torch.strided or value.is_contiguous():
        return None
    strides = value.stride()
    order = sorted(range(value.ndim), key=lambda dim: -strides[dim])
    return None if order == sorted(order) else order


def _holds_dtensor(tree: Any) -> bool:
    found = []

    def look(tensor: Tensor) -> Tensor:
        found.append(isinstance(tensor, DTensor))
        return tensor

    map_state(look, tree)
    return any(found)
