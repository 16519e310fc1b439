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
from torch_optim_patch._checkpoint.save import ANCHOR, IRREGULAR, SHARED, Form, Slot, carrier, slots
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._probe.schema import UNKNOWN, Schema, Schemas, field_of
from torch_optim_patch._sharding.groups import params_of
from torch_optim_patch._sharding.shard import first_complaint, gather_bytes, local
from torch_optim_patch._sharding.tree import leaves, map_tensors, rebuild
from torch_optim_patch._state import scales_format
from torch_optim_patch._state.fields import Entry, Field, Place, is_blank, stored_under
from torch_optim_patch._state.quantization import Quantized
from torch_optim_patch._state.quantized_field import Blocks
from torch_optim_patch._state.scales_format import LAYOUT

FROZEN = (
    "it is frozen and has state, which set_optimizer_state_dict leaves out. Set its requires_grad "
    "while loading."
)


@dataclass
class _Part:
    """One parameter's entry, or the shared state."""

    slot: Slot
    schema: Schema
    place: Place
    entry: Entry
    is_shared: bool = False

    def signature(self) -> bytes:
        """A checksum of the keys, and for each field whether this rank has any of it."""
        keys = zlib.crc32(repr(sorted(self.entry)).encode()).to_bytes(4)
        values = (
            [self.entry[key] for key in stored_under(it, self.entry)] for it in self.schema.fields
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
        taken = {LAYOUT, *(key for name in known for key in stored_under(name, self.entry))}
        extra = [key for key in self.entry if key not in taken]
        stage = self.schema.stage_for(filled)
        if extra and (closed or (known.keys() - {UNKNOWN} and not filled)):
            raise OptimizerStateError(
                f"it has {extra}, and this optimizer keeps {sorted(known)}. Check that the same "
                "optimizer, with the same settings, saved it."
            )
        if missing := [name for name in sorted(stage) if not stored_under(name, self.entry)]:
            if self.is_shared and not self.entry:
                return {}
            raise OptimizerStateError(
                f"it has no {', '.join(map(repr, missing))}. Check that the same optimizer, with "
                "the same settings, saved it."
            )
        param = None if self.is_shared else self.slot.param
        fields = {name: field for name, field in known.items() if name in stage}
        fields |= {key: field_of(key, self.entry[key], param) for key in extra}
        for name, field in fields.items():
            field.check(name, self.entry, self.place)
        return fields

    def load(self, fields: dict[str, Field], *, reuse: bool) -> Entry:
        values = {name: field.load(name, self.entry, self.place) for name, field in fields.items()}
        blocks = {name: field for name, field in fields.items() if isinstance(field, Blocks)}
        if reuse and self._has_other_layout(blocks):
            # Convert the state dict's own tensors, or both sets of codes would stay in memory.
            stored: Entry = {}
            for name, field in blocks.items():
                stored |= field.store(name, values[name], self.place)
            for key, tensor in stored.items():
                local(self.entry[key]).copy_(local(tensor))
            values |= {name: it.load(name, self.entry, self.place) for name, it in blocks.items()}
        state: Entry = rebuild(values, self.schema.nesting)
        return state

    def _has_other_layout(self, blocks: dict[str, Blocks]) -> bool:
        layout = self.place.shard.layout
        stored = [self.entry.get(name + scales_format.SCALES) for name in blocks]
        if not (layout.cuts and stored and all(isinstance(it, DTensor) for it in stored)):
            return False
        return scales_format.load_layout(self.entry[LAYOUT], layout.shape) != layout


@torch.no_grad()
def load(adapter: Adapter, schemas: Schemas, state_dict: dict[str, Any], form: Form | None) -> None:
    """A collective. `form` is what torch has filled in, if it was given a full state dict."""
    optimizer = adapter.optimizer
    groups, complaints = _groups(optimizer, state_dict), []

    @contextmanager
    def noting(slot: Slot) -> Iterator[None]:
        """Keep a refusal for later, since the other ranks are about to wait for this one."""
        try:
            yield
        except OptimizerStateError as error:
            complaints.append(f"cannot load parameter {slot.name(optimizer)!r}: {error}")

    parts, kept = [], {}
    for slot in slots(optimizer, state_dict):
        given = _given(state_dict, slot, form)
        if given or slot.param.requires_grad:
            parts += (new := _parts(schemas, slot, groups[slot.group], given))
            with noting(slot):
                _describe(adapter, new[0])
        elif isinstance(slot.key, str) and (state := optimizer.state.get(slot.param)):
            kept[slot.param] = state  # such as Adagrad makes for every parameter
            with noting(slot):
                if not schemas.twins.began_frozen(slot.group, slot.position):
                    raise OptimizerStateError(FROZEN)

    chosen = []
    for part, signatures in zip(parts, _exchange(parts), strict=True):
        with noting(part.slot):
            chosen.append(part.choose_fields(signatures, closed=adapter.local_state))
    if complaint := first_complaint(next(iter(complaints), ""), params_of(optimizer)):
        raise OptimizerStateError(complaint)

    states: dict[Slot, Entry] = {}
    shared = {"extras": {k: v for k, v in state_dict.items() if k not in ("state", "param_groups")}}
    for part, fields in zip(parts, chosen, strict=True):
        if not fields:
            continue
        slot, state = part.slot, part.load(fields, reuse=form is None)
        if part.is_shared:
            shared |= state
        else:
            states[slot] = adapter.restore(state, slot.param, groups[slot.group])
    for part in parts if states else ():
        if part.is_shared and part.schema.fields and not part.entry:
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


def _given(state_dict: dict[str, Any], slot: Slot, form: Form | None) -> Entry:
    given = leaves(state_dict["state"].get(slot.key) or {})
    if not isinstance(slot.key, str):  # `dcp.load` puts Python values under the key's string
        given |= leaves(state_dict["state"].get(str(slot.key)) or {})
    return {
        key.removesuffix(IRREGULAR): value
        for key, value in given.items()
        if key != ANCHOR and not (form and form.is_unfilled(value))
    }


def _parts(schemas: Schemas, slot: Slot, group: Entry, given: Entry) -> list[_Part]:
    schema, place = schemas.of(slot.group, slot.position, group), schemas.place(slot.param)
    shared = {
        key.removeprefix(SHARED): given.pop(key) for key in [*given] if key.startswith(SHARED)
    }
    parts = [_Part(slot, schema, place, given)]
    if schema.shared is not None and slot.param is carrier(schemas.twins.optimizer):
        parts.append(_Part(slot, schema.shared, place, shared, is_shared=True))
    return parts


def _describe(adapter: Adapter, part: _Part) -> None:
    """Bring an entry that is in the library's own form into the schema's."""
    if part.schema.left_behind:
        raise OptimizerStateError(
            f"the optimizer keeps state in its attributes {part.schema.left_behind}, which no "
            "state dict holds. Keep it in `state`, or define state_dict and load_state_dict."
        )
    if adapter.local_state and part.entry:
        state = rebuild(part.entry, part.schema.nesting)
        part.entry = leaves(adapter.describe(state, part.slot.param))
    for name, value in part.entry.items():
        if isinstance(value, Quantized) and not isinstance(part.schema.fields.get(name), Blocks):
            part.entry[name] = Blocks.dequantize(value, part.place)


def _exchange(parts: list[_Part]) -> list[list[bytes]]:
    """Each part's signatures from the ranks of its mesh, by one collective for each mesh."""
    signatures = [[part.signature()] for part in parts]
    meshes: dict[Any, list[int]] = {}
    for i, part in enumerate(parts):
        if isinstance(part.slot.param, DTensor):
            meshes.setdefault(part.slot.param.device_mesh, []).append(i)
    for mesh, members in meshes.items():
        rows, start = gather_bytes(b"".join(signatures[i][0] for i in members), mesh), 0
        rows = list(set(rows))
        for i in members:
            stop = start + len(signatures[i][0])
            signatures[i], start = [row[start:stop] for row in rows], stop
    return signatures


def _commit(
    adapter: Adapter, groups: list[Entry], states: dict[Slot, Entry], shared: Entry
) -> None:
    """torch casts state to the parameter's dtype and garbles strings, so put ours back after it."""
    optimizer, base = (
        adapter.optimizer,
        Optimizer if adapter.local_state else type(adapter.optimizer),
    )
    is_stock = base.load_state_dict is Optimizer.load_state_dict
    passed = dict(shared.get("state", {}))
    for slot, state in {} if adapter.local_state else states.items():
        passed[slot.key] = _for_torch(state, slot.param) if is_stock else dict(state)

    def put_back(_: object = None) -> None:
        for slot, state in states.items():
            live = optimizer.state[slot.param]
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
