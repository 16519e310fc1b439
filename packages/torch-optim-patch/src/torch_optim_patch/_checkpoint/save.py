"""State dicts whose keys and shapes depend on neither the world size nor the steps so far."""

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
"""Starts the keys of what belongs to no one parameter, in the first trainable one's entry."""

IRREGULAR_SUFFIX = "::irregular"
"""Ends one key of an entry with more than a new optimizer asks for, to make that load fail."""

DEVICE_KEY = "sharded::device"


class ParamRef(NamedTuple):
    """A parameter, and where it is among the groups and in a state dict."""

    group: int
    position: int
    key: Any
    param: Any

    def name(self, optimizer: Any) -> Any:
        names = optimizer.param_groups[self.group].get("param_names")
        return names[self.position] if names and not isinstance(self.key, str) else self.key


def param_refs(optimizer: Any, state_dict: dict[str, Any]) -> Iterator[ParamRef]:
    pairs = zip(optimizer.param_groups, state_dict["param_groups"], strict=True)
    for group_index, (group, saved) in enumerate(pairs):
        for index, pair in enumerate(zip(saved["params"], group["params"], strict=True)):
            yield ParamRef(group_index, index, *pair)


def global_state_param(optimizer: Any) -> Tensor | None:
    """The parameter whose entry holds the shared state."""
    return next((param for param in params_of(optimizer) if param.requires_grad), None)


@torch.no_grad()
def export(adapter: Adapter, schemas: Schemas, *, blank: bool = False) -> dict[str, Any]:
    """The state dict, with blanks for state that is still to come, or with `blank` for all."""
    optimizer, own = adapter.optimizer, global_state.unpatched_state_dict(adapter)
    entries, groups, first = {}, own["param_groups"], global_state_param(optimizer)
    for ref in param_refs(optimizer, own):
        param, state = ref.param, {} if blank else dict(own["state"].get(ref.key) or {})
        if not (state or param.requires_grad):
            continue
        schema, placement = schemas.of(ref.group, ref.position), schemas.placement(param)
        entry = _entry(adapter.describe(state, param) if state else {}, schema, placement, param)
        if param is first and schema.global_schema is not None:
            shared = {} if blank else global_state.collect(optimizer, own, schema.attributes)
            entry |= {
                GLOBAL_PREFIX + k: v
                for k, v in _entry(shared, schema.global_schema, placement, None).items()
            }
        for key, field in schema.lazy_options.items():
            if key not in groups[ref.group]:
                groups[ref.group] |= field.blank(key, placement)
        entries[ref.key] = entry
    return {"state": entries, "param_groups": groups}


def _entry(state: Entry, schema: Schema, placement: StatePlacement, param: Tensor | None) -> Entry:
    flat = flatten_tree(state)
    entry: Entry = {}
    for key, value in flat.items():
        entry |= (schema.fields.get(key) or field_of(key, value, param)).store(
            key, value, placement
        )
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
    """The state dict that torch fills from a full one. It keeps quiet about what that lacks."""

    def __init__(self, adapter: Adapter, schemas: Schemas) -> None:
        with torch.inference_mode(False):  # where tensors count their writes
            self.state_dict = export(adapter, schemas, blank=True)
        self._unfilled = float("nan")
        self._writes: dict[int, int] = {}
        for entry in self.state_dict["state"].values():
            for key, value in entry.items():
                if isinstance(value, DTensor):
                    self._writes[id(value)] = _private.version_counter(local_tensor(value))
                else:
                    entry[key] = self._unfilled
        # Keep them alive, so that no other tensor gets their ids.
        self._tensors = [list(entry.values()) for entry in self.state_dict["state"].values()]
        # torch needs a tensor from which to learn the device.
        if entries := list(self.state_dict["state"].values()):
            entries[0][DEVICE_KEY] = torch.zeros(1, device=params_of(adapter.optimizer)[0].device)

    def is_unfilled(self, value: Any) -> bool:
        if id(value) in self._writes:
            return self._writes[id(value)] == _private.version_counter(local_tensor(value))
        return value is self._unfilled
