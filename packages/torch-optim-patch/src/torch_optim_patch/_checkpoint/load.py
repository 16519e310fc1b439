"""Checks a whole state dict on every rank, and only then replaces the optimizer's state."""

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


@dataclass
class _Part:
    """One parameter's entry, or the shared state."""

    ref: ParamRef
    schema: Schema
    placement: StatePlacement
    entry: Entry
    is_global: bool = False

    def signature(self) -> bytes:
        """A checksum of the keys, and for each field whether this rank has any of it."""
        keys = zlib.crc32(repr(sorted(self.entry)).encode()).to_bytes(4)
        values = (
            [self.entry[key] for key in keys_of_field(it, self.entry)] for it in self.schema.fields
        )
        return keys + bytes(not all(map(is_blank, it)) for it in values)

    def choose_fields(self, signatures: list[bytes], *, closed: bool) -> dict[str, Field]:
        """The fields to load, given every rank's signature. A closed schema takes no others."""
        known = self.schema.fields
        if len({it[:4] for it in signatures}) > 1:
            raise OptimizerStateError(
                f"the ranks were given different keys for it. It needs {sorted(known)}."
            )
        filled = {name for i, name in enumerate(known, 4) if any(it[i] for it in signatures)}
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
        values = {
            name: field.load(name, self.entry, self.placement) for name, field in fields.items()
        }
        blocks = {
            name: field for name, field in fields.items() if isinstance(field, QuantizedField)
        }
        if reuse and self._has_other_layout(blocks):
            # Convert the state dict's own tensors, or both sets of codes would stay in memory.
            stored: Entry = {}
            for name, field in blocks.items():
                stored |= field.store(name, values[name], self.placement)
            for key, tensor in stored.items():
                local_tensor(self.entry[key]).copy_(local_tensor(tensor))
            values |= {
                name: it.load(name, self.entry, self.placement) for name, it in blocks.items()
            }
        state: Entry = unflatten_tree(values, self.schema.nesting)
        return state

    def _has_other_layout(self, blocks: dict[str, QuantizedField]) -> bool:
        layout = self.placement.shard.layout
        stored = [self.entry.get(name + scales_format.SCALES) for name in blocks]
        if not (layout.splits and stored and all(isinstance(it, DTensor) for it in stored)):
            return False
        return scales_format.load_layout(self.entry[LAYOUT], layout.shape) != layout


@torch.no_grad()
def load(
    adapter: Adapter, schemas: Schemas, state_dict: dict[str, Any], template: LoadTemplate | None
) -> None:
    """A collective. `form` is what torch has filled in, if it was given a full state dict."""
    optimizer = adapter.optimizer
    groups, errors = _groups(optimizer, state_dict), []

    @contextmanager
    def noting(ref: ParamRef) -> Iterator[None]:
        """Keep a refusal for later, since the other ranks are about to wait for this one."""
        try:
            yield
        except OptimizerStateError as error:
            errors.append(f"cannot load parameter {ref.name(optimizer)!r}: {error}")

    parts, kept = [], {}
    for ref in param_refs(optimizer, state_dict):
        given = _given(state_dict, ref, template)
        if given or ref.param.requires_grad:
            parts += (new := _parts(schemas, ref, groups[ref.group], given))
            with noting(ref):
                _describe(adapter, new[0])
        elif isinstance(ref.key, str) and (state := optimizer.state.get(ref.param)):
            kept[ref.param] = state  # such as Adagrad makes for every parameter
            with noting(ref):
                if not schemas.cloner.was_frozen_at_start(ref.group, ref.position):
                    raise OptimizerStateError(FROZEN_MESSAGE)

    chosen = []
    for part, signatures in zip(parts, _exchange(parts), strict=True):
        with noting(part.ref):
            chosen.append(part.choose_fields(signatures, closed=adapter.local_state))
    if message := first_error_across_ranks(next(iter(errors), ""), params_of(optimizer)):
        raise OptimizerStateError(message)

    states: dict[ParamRef, Entry] = {}
    shared = {"extras": {k: v for k, v in state_dict.items() if k not in ("state", "param_groups")}}
    for part, fields in zip(parts, chosen, strict=True):
        if not fields:
            continue
        ref, state = part.ref, part.load(fields, reuse=template is None)
        if part.is_global:
            shared |= state
        else:
            states[ref] = adapter.restore(state, ref.param, groups[ref.group])
    for part in parts if states else ():
        if part.is_global and part.schema.fields and not part.entry:
            warnings.warn(
                f"the state dict lacks the optimizer's {list(part.schema.fields)}, which only a "
                "patched optimizer saves. Set them yourself.",
                RuntimeWarning,
                stacklevel=2,
            )
    _commit(adapter, groups, states, shared)
    optimizer.state.update(kept)


def _groups(optimizer: Any, state_dict: dict[str, Any]) -> list[Entry]:
    if not {"state", "param_groups"} <= state_dict.keys():
        raise OptimizerStateError(
            "an optimizer's state dict has 'state' and 'param_groups', and this has "
            f"{list(state_dict)[:3]}. Load a flattened one through set_optimizer_state_dict."
        )
    ours, theirs = optimizer.param_groups, state_dict["param_groups"]
    sizes = [[len(group["params"]) for group in it] for it in (theirs, ours)]
    if sizes[0] != sizes[1]:
        raise OptimizerStateError(
            f"the state dict has groups of {sizes[0]} parameters, and the optimizer of {sizes[1]}."
        )
    # An option that the state dict lacks keeps its value, and a blank one is still to come.
    return [
        {key: value for key, value in (own | saved).items() if key in own or not is_blank(value)}
        for own, saved in zip(ours, theirs, strict=True)
    ]


def _given(state_dict: dict[str, Any], ref: ParamRef, template: LoadTemplate | None) -> Entry:
    given = flatten_tree(state_dict["state"].get(ref.key) or {})
    if not isinstance(ref.key, str):  # `dcp.load` puts Python values under the key's string
        given |= flatten_tree(state_dict["state"].get(str(ref.key)) or {})
    return {
        key.removesuffix(IRREGULAR_SUFFIX): value
        for key, value in given.items()
        if key != DEVICE_KEY and not (template and template.is_unfilled(value))
    }


def _parts(schemas: Schemas, ref: ParamRef, group: Entry, given: Entry) -> list[_Part]:
    schema, placement = schemas.of(ref.group, ref.position, group), schemas.placement(ref.param)
    shared = {
        key.removeprefix(GLOBAL_PREFIX): given.pop(key)
        for key in [*given]
        if key.startswith(GLOBAL_PREFIX)
    }
    parts = [_Part(ref, schema, placement, given)]
    if schema.global_schema is not None and ref.param is global_state_param(
        schemas.cloner.optimizer
    ):
        parts.append(_Part(ref, schema.global_schema, placement, shared, is_global=True))
    return parts


def _describe(adapter: Adapter, part: _Part) -> None:
    """Bring an entry that is in the library's own form into the schema's."""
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


def _exchange(parts: list[_Part]) -> list[list[bytes]]:
    """Each part's signatures from the ranks of its mesh, by one collective for each mesh."""
    signatures = [[part.signature()] for part in parts]
    meshes: dict[Any, list[int]] = {}
    for i, part in enumerate(parts):
        if isinstance(part.ref.param, DTensor):
            meshes.setdefault(part.ref.param.device_mesh, []).append(i)
    for mesh, members in meshes.items():
        rows, start = all_gather_bytes(b"".join(signatures[i][0] for i in members), mesh), 0
        rows = list(set(rows))
        for i in members:
            stop = start + len(signatures[i][0])
            signatures[i], start = [row[start:stop] for row in rows], stop
    return signatures


def _commit(
    adapter: Adapter, groups: list[Entry], states: dict[ParamRef, Entry], shared: Entry
) -> None:
    """torch casts state to the parameter's dtype and garbles strings, so put ours back after it."""
    optimizer, base = (
        adapter.optimizer,
        Optimizer if adapter.local_state else type(adapter.optimizer),
    )
    is_stock = base.load_state_dict is Optimizer.load_state_dict
    passed = dict(shared.get("state", {}))
    for ref, state in {} if adapter.local_state else states.items():
        passed[ref.key] = _for_torch(state, ref.param) if is_stock else dict(state)

    def put_back(_: object = None) -> None:
        for ref, state in states.items():
            live = optimizer.state[ref.param]
            for key, value in state.items():
                if adapter.local_state or (
                    key != "step" if is_stock else _was_cast(live.get(key), value)
                ):
                    live[key] = value
        vars(optimizer).update(shared.get("attributes", {}))

    with ExitStack() as hooks:
        with suppress(AttributeError):  # a wrapper may have passed over Optimizer's constructor
            hooks.enter_context(
                optimizer.register_load_state_dict_post_hook(put_back, prepend=True)
            )
        base.load_state_dict(
            optimizer, {**shared["extras"], "state": passed, "param_groups": groups}
        )
    if not is_stock:
        put_back()


def _for_torch(state: Entry, param: Tensor) -> Entry:
    """The state without what torch would copy only for us to replace."""

    def stub(tensor: Tensor) -> Tensor:
        if tensor.dtype == param.dtype:
            return tensor
        return torch.zeros((0,) * bool(tensor.ndim), dtype=param.dtype)

    flat = {k: v for k, v in state.items() if isinstance(v, Tensor | int | float)}
    return {
        key: value if key == "step" else map_tensors(stub, value) for key, value in flat.items()
    }


def _was_cast(live: Any, loaded: Any) -> bool:
    return isinstance(live, Tensor) and isinstance(loaded, Tensor) and live.dtype != loaded.dtype
