"""Builds state dicts whose keys and shapes depend on neither the world size nor the step count."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_optim_patch import _private
from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._probe import global_state
from torch_optim_patch._probe.schema import Schema, Schemas, field_of
from torch_optim_patch._sharding.groups import params_of
from torch_optim_patch._sharding.shard import local_tensor
from torch_optim_patch._sharding.tree import flatten_tree
from torch_optim_patch._state.fields import Entry, StatePlacement

GLOBAL_PREFIX = "optimizer::"
"""The prefix of the keys of optimizer-wide state, in the first trainable parameter's entry."""

IRREGULAR_SUFFIX = "::irregular"
"""If a plain `dcp.load` would skip some of an entry, one key gets this suffix, so that it fails."""

DEVICE_KEY = "sharded::device"
"""The key of a load template's dummy tensor, from which torch learns the device."""


class ParamRef(NamedTuple):
    """A parameter, with its position among the groups and its key in a state dict."""

    group: int
    position: int
    key: Any
    param: Any

    def name(self, optimizer: Any) -> Any:
        names = optimizer.param_groups[self.group].get("param_names")
        return names[self.position] if names and not isinstance(self.key, str) else self.key


def param_refs(optimizer: Any, state_dict: dict[str, Any]) -> Iterator[ParamRef]:
    """Pair each of the optimizer's parameters with its key in the state dict."""
    groups = zip(optimizer.param_groups, state_dict["param_groups"], strict=True)
    for group_index, (group, saved) in enumerate(groups):
        for index, (key, param) in enumerate(zip(saved["params"], group["params"], strict=True)):
            yield ParamRef(group_index, index, key, param)


def global_state_param(optimizer: Any) -> Tensor | None:
    """Return the parameter whose entry also holds the optimizer-wide state."""
    return next((param for param in params_of(optimizer) if param.requires_grad), None)


@torch.no_grad()
def export(adapter: Adapter, schemas: Schemas, *, blank: bool = False) -> dict[str, Any]:
    """Build the state dict. State that does not exist yet is blank, as is all with `blank`."""
    optimizer, unpatched = adapter.optimizer, global_state.unpatched_state_dict(adapter)
    entries, groups, global_param = {}, unpatched["param_groups"], global_state_param(optimizer)
    for ref in param_refs(optimizer, unpatched):
        param = ref.param
        state = {} if blank else dict(unpatched["state"].get(ref.key) or {})
        if not (state or param.requires_grad):
            continue
        schema, placement = schemas.of(ref.group, ref.position), schemas.placement(param)
        entry = _entry(adapter.describe(state, param) if state else {}, schema, placement, param)
        if param is global_param and schema.global_schema is not None:
            values = {} if blank else global_state.collect(optimizer, unpatched, schema.attributes)
            stored = _entry(values, schema.global_schema, placement, param=None)
            entry |= {GLOBAL_PREFIX + key: value for key, value in stored.items()}
        for key, field in schema.lazy_options.items():
            if key not in groups[ref.group]:
                groups[ref.group] |= field.blank(key, placement)
        entries[ref.key] = entry
    return {"state": entries, "param_groups": groups}


def _entry(state: Entry, schema: Schema, placement: StatePlacement, param: Tensor | None) -> Entry:
    """Convert one parameter's state to its stored form, with blanks for the missing fields."""
    flat = flatten_tree(state)
    entry: Entry = {}
    for key, value in flat.items():
        field = schema.fields.get(key) or field_of(key, value, param)
        entry |= field.store(key, value, placement)
    if extra := sorted(flat.keys() - schema.fields.keys()):
        warnings.warn(
            f"the optimizer's state has {extra[:3]}, which a new optimizer would not ask a "
            "checkpoint for. Load it with planner=torch_optim_patch.LoadPlanner(optimizer).",
            RuntimeWarning,
            stacklevel=2,
        )
        if (asked := next((key for key in schema.fields if key in entry), None)) is not None:
            entry[asked + IRREGULAR_SUFFIX] = entry.pop(asked)
        return entry
    for key, field in schema.fields.items():
        if key not in flat:
            entry = field.blank(key, placement) | entry
    return entry


class LoadTemplate:
    """The state dict that torch fills in from a full state dict.

    torch silently skips the keys that the full state dict lacks, so the template tracks which of
    its values were written.
    """

    def __init__(self, adapter: Adapter, schemas: Schemas) -> None:
        with torch.inference_mode(False):  # inference tensors have no version counter
            self.state_dict = export(adapter, schemas, blank=True)
        self._unfilled = float("nan")
        self._versions: dict[int, int] = {}
        for entry in self.state_dict["state"].values():
            for key, value in entry.items():
                if isinstance(value, DTensor):
                    self._versions[id(value)] = _private.version_counter(local_tensor(value))
                else:
                    entry[key] = self._unfilled
        # Keep the tensors alive, so that no other tensor gets their ids.
        self._tensors = [list(entry.values()) for entry in self.state_dict["state"].values()]
        # torch needs a tensor from which to learn the device.
        if entries := list(self.state_dict["state"].values()):
            entries[0][DEVICE_KEY] = torch.zeros(1, device=params_of(adapter.optimizer)[0].device)

    def is_unfilled(self, value: Any) -> bool:
        """Return whether `value` is one of the template's that torch has not written."""
        if id(value) in self._versions:
            return self._versions[id(value)] == _private.version_counter(local_tensor(value))
        return value is self._unfilled
