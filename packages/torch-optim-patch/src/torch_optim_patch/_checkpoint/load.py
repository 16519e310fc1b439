"""Validates the entire state dict on every rank, and only then replaces the optimizer's state."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._checkpoint.save import (
    DEVICE_KEY,
    GLOBAL_PREFIX,
    IRREGULAR_SUFFIX,
    LoadTemplate,
    ParamRef,
    global_state_param,
    param_refs,
)
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._probe.schema import UNKNOWN_KEY, Schema, Schemas, field_of
from torch_optim_patch._sharding.groups import params_of
from torch_optim_patch._sharding.shard import (
    all_gather_bytes,
    first_error_across_ranks,
    local_tensor,
)
from torch_optim_patch._sharding.tree import flatten_tree, map_tensors, unflatten_tree
from torch_optim_patch._state import scales_format
from torch_optim_patch._state.fields import Entry, Field, StatePlacement, is_blank, keys_of_field
from torch_optim_patch._state.quantization import Quantized
from torch_optim_patch._state.quantized_field import QuantizedField
from torch_optim_patch._state.scales_format import LAYOUT

FROZEN_MESSAGE = (
    "it is frozen and has state, which set_optimizer_state_dict leaves out. Set its requires_grad "
    "while loading."
)


_CHECKSUM_BYTES = 4


@dataclass
class _SavedEntry:
    """The saved state of one parameter, or the saved optimizer-wide state."""

    ref: ParamRef
    schema: Schema
    placement: StatePlacement
    entry: Entry
    is_global: bool = False

    def signature(self) -> bytes:
        """Return a checksum of the keys, then a byte for each field, which is 0 if it is blank."""
        checksum = zlib.crc32(repr(sorted(self.entry)).encode()).to_bytes(_CHECKSUM_BYTES)
        is_filled = [
            not all(is_blank(self.entry[key]) for key in keys_of_field(name, self.entry))
            for name in self.schema.fields
        ]
        return checksum + bytes(is_filled)

    def choose_fields(self, signatures: list[bytes], *, closed: bool) -> dict[str, Field]:
        """Return the fields to load, or raise if the entry cannot be loaded.

        Args:
            signatures: Every rank's signature of this entry.
            closed: Reject keys that the schema does not have.
        """
        known = self.schema.fields
        if len({signature[:_CHECKSUM_BYTES] for signature in signatures}) > 1:
            raise OptimizerStateError(
                f"the ranks were given different keys for it. It needs {sorted(known)}."
            )
        filled = {
            name
            for i, name in enumerate(known)
            if any(signature[_CHECKSUM_BYTES + i] for signature in signatures)
        }
        taken = {LAYOUT, *(key for name in known for key in keys_of_field(name, self.entry))}
        extra = [key for key in self.entry if key not in taken]
        stage = self.schema.stage_for(filled)
        if extra and (closed or (known.keys() - {UNKNOWN_KEY} and not filled)):
            raise OptimizerStateError(
                f"it has {extra}, and this optimizer keeps {sorted(known)}. Check that the same "
                "optimizer, with the same settings, saved it."
            )
        if missing := [name for name in sorted(stage) if not keys_of_field(name, self.entry)]:
            if self.is_global and not self.entry:
                return {}
            raise OptimizerStateError(
                f"it has no {', '.join(map(repr, missing))}. Check that the same optimizer, with "
                "the same settings, saved it."
            )
        param = None if self.is_global else self.ref.param
        fields = {name: field for name, field in known.items() if name in stage}
        fields |= {key: field_of(key, self.entry[key], param) for key in extra}
        for name, field in fields.items():
            field.check(name, self.entry, self.placement)
        return fields

    def load(self, fields: dict[str, Field], *, reuse: bool) -> Entry:
        """Convert the fields for this rank. `reuse` allows overwriting the entry's tensors."""
        values = {
            name: field.load(name, self.entry, self.placement) for name, field in fields.items()
        }
        quantized = {
            name: field for name, field in fields.items() if isinstance(field, QuantizedField)
        }
        if reuse and self._has_other_layout(quantized):
            # Convert the state dict's own tensors, or both sets of codes would stay in memory.
            stored: Entry = {}
            for name, field in quantized.items():
                stored |= field.store(name, values[name], self.placement)
            for key, tensor in stored.items():
                local_tensor(self.entry[key]).copy_(local_tensor(tensor))
            values |= {
                name: field.load(name, self.entry, self.placement)
                for name, field in quantized.items()
            }
        state: Entry = unflatten_tree(values, self.schema.nesting)
        return state

    def _has_other_layout(self, quantized: dict[str, QuantizedField]) -> bool:
        layout = self.placement.shard.layout
        stored = [self.entry.get(name + scales_format.SCALES) for name in quantized]
        if not (layout.splits and stored and all(isinstance(scales, DTensor) for scales in stored)):
            return False
        return scales_format.load_layout(self.entry[LAYOUT], layout.shape) != layout


@torch.no_grad()
def load(
    adapter: Adapter, schemas: Schemas, state_dict: dict[str, Any], template: LoadTemplate | None
) -> None:
    """Load a state dict into the optimizer. A collective.

    `template` is what torch has filled in, if torch was given a full state dict.
    """
    optimizer = adapter.optimizer
    groups, errors = _merged_groups(optimizer, state_dict), []

    @contextmanager
    def deferring_errors(ref: ParamRef) -> Iterator[None]:
        """Record an error to raise later, since the other ranks are about to wait for this one."""
        try:
            yield
        except OptimizerStateError as error:
            errors.append(f"cannot load parameter {ref.name(optimizer)!r}: {error}")

    parts, kept = [], {}
    for ref in param_refs(optimizer, state_dict):
        given = _saved_values(state_dict, ref, template)
        if given or ref.param.requires_grad:
            new_parts = _split_entry(schemas, ref, groups[ref.group], given)
            parts += new_parts
            with deferring_errors(ref):
                _describe(adapter, new_parts[0])
        elif isinstance(ref.key, str) and (state := optimizer.state.get(ref.param)):
            kept[ref.param] = state  # Adagrad's constructor makes state for frozen parameters too
            with deferring_errors(ref):
                if not schemas.cloner.was_frozen_at_start(ref.group, ref.position):
                    raise OptimizerStateError(FROZEN_MESSAGE)

    chosen = []
    for part, signatures in zip(parts, _exchange_signatures(parts), strict=True):
        with deferring_errors(part.ref):
            chosen.append(part.choose_fields(signatures, closed=adapter.local_state))
    if message := first_error_across_ranks(next(iter(errors), ""), params_of(optimizer)):
        raise OptimizerStateError(message)

    states: dict[ParamRef, Entry] = {}
    global_values = {
        "extras": {k: v for k, v in state_dict.items() if k not in ("state", "param_groups")}
    }
    for part, fields in zip(parts, chosen, strict=True):
        if not fields:
            continue
        ref, state = part.ref, part.load(fields, reuse=template is None)
        if part.is_global:
            global_values |= state
        else:
            states[ref] = adapter.restore(state, ref.param, groups[ref.group])
    for part in parts:
        if states and part.is_global and part.schema.fields and not part.entry:
            warnings.warn(
                f"the state dict lacks the optimizer's {list(part.schema.fields)}, which only a "
                "patched optimizer saves. Set them yourself.",
                RuntimeWarning,
                stacklevel=2,
            )
    _commit(adapter, groups, states, global_values)
    optimizer.state.update(kept)


def _merged_groups(optimizer: Any, state_dict: dict[str, Any]) -> list[Entry]:
    """Check that the saved groups fit the optimizer's, and return their merged options."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise OptimizerStateError(
            "an optimizer's state dict has 'state' and 'param_groups', and this has "
            f"{list(state_dict)[:3]}. Load a flattened one through set_optimizer_state_dict."
        )
    own_groups, saved_groups = optimizer.param_groups, state_dict["param_groups"]
    own_sizes = [len(group["params"]) for group in own_groups]
    saved_sizes = [len(group["params"]) for group in saved_groups]
    if saved_sizes != own_sizes:
        raise OptimizerStateError(
            f"the state dict has groups of {saved_sizes} parameters, and the optimizer of "
            f"{own_sizes}."
        )
    # An option that the state dict lacks keeps its value. A blank one is left for a step to add.
    return [
        {key: value for key, value in (own | saved).items() if key in own or not is_blank(value)}
        for own, saved in zip(own_groups, saved_groups, strict=True)
    ]


def _saved_values(
    state_dict: dict[str, Any], ref: ParamRef, template: LoadTemplate | None
) -> Entry:
    """Return one parameter's flattened entry, without the template's unfilled values."""
    given = flatten_tree(state_dict["state"].get(ref.key) or {})
    if not isinstance(ref.key, str):  # `dcp.load` puts Python values under the key's string
        given |= flatten_tree(state_dict["state"].get(str(ref.key)) or {})
    return {
        key.removesuffix(IRREGULAR_SUFFIX): value
        for key, value in given.items()
        if key != DEVICE_KEY and not (template and template.is_unfilled(value))
    }


def _split_entry(schemas: Schemas, ref: ParamRef, group: Entry, given: Entry) -> list[_SavedEntry]:
    """Return the parameter's own entry, followed by any optimizer-wide state stored in it."""
    schema, placement = schemas.of(ref.group, ref.position, group), schemas.placement(ref.param)
    global_values = {
        key.removeprefix(GLOBAL_PREFIX): given.pop(key)
        for key in [*given]
        if key.startswith(GLOBAL_PREFIX)
    }
    parts = [_SavedEntry(ref, schema, placement, given)]
    if schema.global_schema is not None and ref.param is global_state_param(
        schemas.cloner.optimizer
    ):
        parts.append(
            _SavedEntry(ref, schema.global_schema, placement, global_values, is_global=True)
        )
    return parts


def _describe(adapter: Adapter, part: _SavedEntry) -> None:
    """Convert an entry that is in the library's own form to the form that the schema has."""
    if part.schema.unsaved_attributes:
        raise OptimizerStateError(
            f"the optimizer keeps state in its attributes {part.schema.unsaved_attributes}, which "
            "no state dict holds. Keep it in `state`, or define state_dict and load_state_dict."
        )
    if adapter.local_state and part.entry:
        state = unflatten_tree(part.entry, part.schema.nesting)
        part.entry = flatten_tree(adapter.describe(state, part.ref.param))
    for name, value in part.entry.items():
        if isinstance(value, Quantized) and not isinstance(
            part.schema.fields.get(name), QuantizedField
        ):
            part.entry[name] = QuantizedField.dequantize(value, part.placement)


def _exchange_signatures(parts: list[_SavedEntry]) -> list[list[bytes]]:
    """Return each part's signatures from the ranks of its mesh, by one collective a mesh."""
    signatures = [[part.signature()] for part in parts]
    meshes: dict[Any, list[int]] = {}
    for i, part in enumerate(parts):
        if isinstance(part.ref.param, DTensor):
            meshes.setdefault(part.ref.param.device_mesh, []).append(i)
    for members in meshes.values():
        own_row = b"".join(signatures[i][0] for i in members)
        rows = set(all_gather_bytes(own_row, parts[members[0]].ref.param))
        start = 0
        for i in members:
            stop = start + len(signatures[i][0])
            signatures[i] = [row[start:stop] for row in rows]
            start = stop
    return signatures


def _commit(
    adapter: Adapter, groups: list[Entry], states: dict[ParamRef, Entry], global_values: Entry
) -> None:
    """Install the state through the unpatched `load_state_dict`, so that its hooks still run.

    torch casts state to the parameter's dtype and garbles strings, so the loaded values are put
    back afterwards.
    """
    optimizer = adapter.optimizer
    base = Optimizer if adapter.local_state else type(optimizer)
    is_stock = base.load_state_dict is Optimizer.load_state_dict
    passed = dict(global_values.get("state", {}))
    if not adapter.local_state:
        for ref, state in states.items():
            passed[ref.key] = _with_stubs(state, ref.param) if is_stock else dict(state)

    def needs_putting_back(key: str, live: Any, loaded: Any) -> bool:
        if adapter.local_state:
            return True
        if is_stock:
            return key != "step"  # torch has moved that one to the device that the step needs
        return _was_cast(live, loaded)

    def put_back(_: object = None) -> None:
        for ref, state in states.items():
            live = optimizer.state[ref.param]
            for key, value in state.items():
                if needs_putting_back(key, live.get(key), value):
                    live[key] = value
        vars(optimizer).update(global_values.get("attributes", {}))

    with ExitStack() as hooks:
        with suppress(AttributeError):  # a wrapper may have skipped Optimizer's constructor
            hooks.enter_context(
                optimizer.register_load_state_dict_post_hook(put_back, prepend=True)
            )
        base.load_state_dict(
            optimizer, {**global_values["extras"], "state": passed, "param_groups": groups}
        )
    if not is_stock:
        put_back()


def _with_stubs(state: Entry, param: Tensor) -> Entry:
    """Return the state with a stub for each tensor that torch would needlessly cast."""

    def stub(tensor: Tensor) -> Tensor:
        if tensor.dtype == param.dtype:
            return tensor
        shape = () if tensor.ndim == 0 else (0,)
        return torch.zeros(shape, dtype=param.dtype, device=param.device)

    flat = {k: v for k, v in state.items() if isinstance(v, Tensor | int | float)}
    return {
        key: value if key == "step" else map_tensors(stub, value) for key, value in flat.items()
    }


def _was_cast(live: Any, loaded: Any) -> bool:
    return isinstance(live, Tensor) and isinstance(loaded, Tensor) and live.dtype != loaded.dtype
