"""Validates the entire state dict on every rank, and only then replaces the optimizer's state."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torch_optim_patch._adapters.base import Adapter
from torch_optim_patch._checkpoint import attributes, options
from torch_optim_patch._checkpoint.keys import (
    GLOBAL_PREFIX,
    IRREGULAR_SUFFIX,
    KEYS,
    ORDER_SUFFIX,
    ParamRef,
    global_state_param,
    is_on_every_rank,
    param_refs,
)
from torch_optim_patch._errors import OptimizerStateError, reraise_if_out_of_memory
from torch_optim_patch._probe.schema import UNKNOWN_KEY, Schema, Schemas, field_of
from torch_optim_patch._sharding.groups import params_of
from torch_optim_patch._sharding.ranks import Ranks, first_error_across_ranks
from torch_optim_patch._sharding.shard import full_tensor, local_tensor, replicated
from torch_optim_patch._sharding.tree import flatten_tree, map_tensors, unflatten_tree
from torch_optim_patch._state import scales_format
from torch_optim_patch._state.fields import (
    Entry,
    Field,
    StatePlacement,
    can_be_blank,
    is_blank,
    keys_of_field,
)
from torch_optim_patch._state.quantization import Quantized
from torch_optim_patch._state.quantized_field import QuantizedField
from torch_optim_patch._state.scales_format import LAYOUT

OnMissing = Literal["raise", "warn", "allow"]

_CHECK_THE_OPTIMIZER = "Check that the same optimizer, with the same settings, saved it."


@dataclass
class SavedOutline:
    """What `dcp.load` found in the checkpoint that it last read for an optimizer."""

    keys: dict[Tensor, list[str]] = field(default_factory=dict)
    """The keys of each parameter's entry."""
    options: dict[int, set[str]] = field(default_factory=dict)
    """The options of each group, by index."""
    has_state: Callable[[str], bool] = lambda _: False
    """Says whether the checkpoint has state under a name, which may be no parameter's."""


@dataclass
class _SavedEntry:
    """The saved state of one parameter, or the saved optimizer-wide state."""

    ref: ParamRef
    schema: Schema
    placement: StatePlacement
    entry: Entry
    is_replicated: bool
    is_global: bool = False

    def __post_init__(self) -> None:
        self.listed_keys: list[str] | None = self.entry.pop(KEYS, None)
        ordered = [key for key in self.entry if key.endswith(ORDER_SUFFIX)]
        self.orders = {key.removesuffix(ORDER_SUFFIX): self.entry.pop(key) for key in ordered}
        self.entry.pop(UNKNOWN_KEY, None)

    def signature(self) -> tuple[int, list[str]]:
        """Return a checksum of the keys, and those whose value is not blank on this rank."""
        filled = [key for key, value in self.entry.items() if not is_blank(value)]
        return zlib.crc32(repr(sorted(self.entry)).encode()), filled

    def unexpected_keys(self) -> list[str]:
        """Return the keys that belong to none of the schema's fields."""
        taken = {key for name in self.schema.fields for key in keys_of_field(name, self.entry)}
        return [key for key in self.entry if key not in taken and key != LAYOUT]

    def choose_fields(self, signatures: list[Any], *, closed: bool) -> dict[str, Field]:
        """Return the fields to load, or raise if the entry cannot be loaded.

        Args:
            signatures: Every rank's signature of this entry, or None where it has no such entry.
            closed: Reject keys that the schema does not have.
        """
        known = self.schema.fields
        if len({signature and signature[0] for signature in signatures}) > 1:
            raise OptimizerStateError(
                f"the ranks were given different keys for it. It needs {sorted(known)}."
            )
        filled_keys = {key for _, keys in signatures for key in keys}

        def is_lost(name: str) -> bool:
            keys = keys_of_field(name, self.entry)
            is_tellable = any(can_be_blank(self.entry[key]) for key in keys)
            return not keys or (is_tellable and bool(filled_keys) and filled_keys.isdisjoint(keys))

        if (names := self.listed_keys) is None:
            filled = {n for n in known if filled_keys.intersection(keys_of_field(n, self.entry))}
            extra = [key for key in self.unexpected_keys() if key in filled_keys]
            if extra and (closed or (known and not self.schema.is_unknown and not filled)):
                raise OptimizerStateError(
                    f"it has {extra}, and this optimizer keeps {sorted(known)}. "
                    + _CHECK_THE_OPTIMIZER
                )
            stage = self.schema.stage_for(filled)
            names = [name for name in known if name in stage] + extra
        if missing := sorted(filter(is_lost, names)):
            if self.is_global and not self.entry:
                return {}
            raise OptimizerStateError(
                f"it has no {', '.join(map(repr, missing))}. {_CHECK_THE_OPTIMIZER}"
            )
        fields = {name: self._field(name) for name in names}
        for name, chosen in fields.items():
            chosen.check(name, self.entry, self.placement)
        return fields

    def _field(self, name: str) -> Field:
        known, value = self.schema.fields.get(name), self.entry.get(name)
        if known and (self.listed_keys is None or known.fits(value, self.placement)):
            return known
        return field_of(name, value, None if self.is_global else self.ref.param)

    def load(self, fields: dict[str, Field]) -> Entry:
        """Convert the fields for this rank. It may overwrite the entry's sharded tensors."""
        values = {
            name: field.load(name, self.entry, self.placement) for name, field in fields.items()
        }
        for name in filter(self.orders.__contains__, fields):
            if self.is_replicated or not isinstance(values[name], DTensor):
                values[name] = _in_order(values[name], self.orders[name])
        quantized = {
            name: field for name, field in fields.items() if isinstance(field, QuantizedField)
        }
        if self._has_other_layout(quantized):
            # Convert the state dict's own tensors, or both sets of codes would stay in memory.
            stored: Entry = {}
            for name, each in quantized.items():
                stored |= each.store(name, values[name], self.placement)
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


class Loader:
    """One load into one optimizer. Each method is a collective, and raises on all ranks or none.

    Args:
        schemas: Those of the optimizer.
        sources: The attributes that the state dict may hold.
        outline: What `dcp.load` has found, if it read the state dict.
        on_missing: What to do if a trainable parameter has no entry, and no outline confirms that.
    """

    def __init__(
        self,
        schemas: Schemas,
        sources: list[attributes.Source],
        outline: SavedOutline | None,
        on_missing: OnMissing,
    ) -> None:
        self._schemas, self._adapter = schemas, schemas.adapter
        self._optimizer = schemas.adapter.optimizer
        self._sources, self._outline, self._on_missing = sources, outline, on_missing
        self._errors: list[str] = []
        self._groups: list[Entry] = []
        self._parts: list[_SavedEntry] = []
        self._attributes: dict[Tensor, Entry] = {}
        self._kept: dict[Tensor, Entry] = {}
        self._extras: Entry = {}

    @torch.no_grad()
    def prepare(self, read: Callable[[], Any], needed: dict[Tensor, Entry]) -> Callable[[], None]:
        """Validate and convert a state dict, and return the function that installs it.

        Args:
            read: Returns the state dict, or raises.
            needed: The live attributes, whose tensors the state dict must have.
        """
        with self._deferring_errors():
            self._split(read(), needed)
        self._raise_on_every_rank()
        if self._schemas.plan.state == "owned":
            self._move_to_owners()
        for part in self._parts:
            with self._deferring_errors(part.ref):
                self._describe(part)
        chosen = []
        for part, signatures in zip(self._parts, self._exchange_signatures(), strict=True):
            with self._deferring_errors(part.ref):
                chosen.append(part.choose_fields(signatures, closed=self._adapter.local_state))
        self._raise_on_every_rank()

        states: dict[ParamRef, Entry] = {}
        global_values = {"extras": self._extras}
        for part, fields in zip(self._parts, chosen, strict=True):
            if fields and part.is_global:
                global_values |= part.load(fields)
            elif fields:
                ref, state = part.ref, part.load(fields)
                foreign = {key: state[key] for key in state.keys() - part.schema.nesting.keys()}
                restored = self._adapter.restore(state, ref.param, self._groups[ref.group])
                states[ref] = foreign | restored
        for part in self._parts:
            if states and part.is_global and part.schema.fields and not part.entry:
                _warn(
                    f"the state dict lacks the optimizer's {list(part.schema.fields)}, which only "
                    "a patched optimizer saves. Set them yourself."
                )
        return partial(self._install, states, global_values)

    @torch.no_grad()
    def _install(self, states: dict[ParamRef, Entry], global_values: Entry) -> None:
        # Version 0.1.0 stored a wrapper's counters like the optimizer's own.
        counters = global_values.get("attributes", {})
        for name in counters.keys() - vars(self._optimizer).keys():
            if source := next((each for each in self._sources if name in each.items), None):
                source.items[name] = counters.pop(name)
        _commit(self._adapter, self._groups, states, global_values)
        self._optimizer.state.update(self._kept)
        attributes.restore(self._sources, self._attributes, params_of(self._optimizer))

    def _split(self, state_dict: Any, needed: dict[Tensor, Entry]) -> None:
        """Sort the state dict's keys into parts, with no collective."""
        optimizer, schemas = self._optimizer, self._schemas
        self._groups = options.merged_groups(optimizer, state_dict)
        self._extras = {k: v for k, v in state_dict.items() if k not in ("state", "param_groups")}
        entries = saved_entries(optimizer, state_dict)
        global_values, self._attributes = split_shared_keys(entries)
        attributes.check(self._sources, self._attributes, needed)

        absent = []
        for ref, entry in entries.items():
            if not (entry or ref.param.requires_grad):
                # Adagrad's constructor makes state for frozen parameters too.
                is_initial = schemas.cloner.was_frozen_at_start(ref.group, ref.position)
                if is_initial and (state := optimizer.state.get(ref.param)):
                    self._kept[ref.param] = state
                continue
            schema = schemas.of(ref.group, ref.position, self._groups[ref.group])
            flat = flatten_tree(entry or {}, like=schema.nesting)
            self._parts.append(self._part(ref, schema, flat))
            if ref.param is global_state_param(optimizer) and schema.global_schema is not None:
                self._parts.append(self._part(ref, schema.global_schema, global_values, True))
            if not entry and schema.fields and not schemas.is_elsewhere(ref.param):
                absent.append((ref, entry is not None))
        self._check_origin(state_dict["param_groups"])
        if not self._outline:
            self._check_absent(absent, has_state=any(entries.values()))

    def _part(self, ref: ParamRef, schema: Schema, entry: Entry, is_global: bool = False) -> Any:
        return _SavedEntry(
            ref=ref,
            schema=schema,
            placement=self._schemas.placement(ref.param),
            entry=entry,
            is_replicated=self._schemas.plan.state == "replicated",
            is_global=is_global,
        )

    def _check_origin(self, saved_groups: list[Entry]) -> None:
        for index, (own, saved) in enumerate(
            zip(self._optimizer.param_groups, saved_groups, strict=True)
        ):
            parts = [p for p in self._parts if p.ref.group == index and not p.is_global]
            names = set(self._outline.options.get(index, saved) if self._outline else saved)
            expected = set(own).union(*(part.schema.lazy_options for part in parts))
            regular = [p for p in parts if p.listed_keys is None and not p.schema.is_unknown]
            if len(regular) < len(parts):  # its steps may also add options that were not predicted
                expected |= names
            # A library's own form of local state has other keys, which its adapter converts.
            unexpected = {key for part in regular for key in part.unexpected_keys()}
            state = [] if self._adapter.local_state else sorted(unexpected)
            options.check_same_optimizer(self._optimizer, expected, names, state)

    def _check_absent(self, absent: list[tuple[ParamRef, bool]], *, has_state: bool) -> None:
        """Handle trainable parameters with no state. Each comes with whether it has an entry."""
        for ref, has_entry in absent:
            name = ref.name(self._optimizer)
            if self._schemas.plan.state == "owned" and (has_entry or self._on_missing == "raise"):
                raise OptimizerStateError(
                    f"cannot load parameter {name!r}: its owner was given no state for it. With "
                    'gather="owner", a rank\'s state dict has only the parameters that it owns. '
                    "Save with dcp.save or with full_state_dict=True."
                )
            if has_entry or self._on_missing == "allow":
                continue
            if self._on_missing == "raise":
                raise OptimizerStateError(
                    f"cannot load parameter {name!r}: the state dict has no state for it. Pass "
                    "StateDictOptions(strict=False) to start it afresh."
                )
            if has_state:
                _warn(f"the state dict has no state for {name!r}, which starts afresh.")

    def _move_to_owners(self) -> None:
        """Gather any DTensors for their owners, and drop the parts that other ranks own."""
        sharded = [
            (part, key)
            for part in self._parts
            for key in sorted(part.entry)
            if isinstance(part.entry[key], DTensor)
        ]
        keys = [(part.ref.group, part.ref.position, key) for part, key in sharded]
        for ranks in Ranks.of_each_mesh(params_of(self._optimizer)):
            if any(other != keys for other in ranks.all_gather_objects(keys)):
                self._errors.append("the ranks were given different keys.")
        self._raise_on_every_rank()
        for part, key in sharded:
            full = full_tensor(part.entry[key])
            part.entry[key] = None if self._is_elsewhere(part) else full
        self._parts = [part for part in self._parts if not self._is_elsewhere(part)]

    def _is_elsewhere(self, part: _SavedEntry) -> bool:
        return not part.is_global and self._schemas.is_elsewhere(part.ref.param)

    def _describe(self, part: _SavedEntry) -> None:
        """Convert an entry that is in the library's own form to the form that the schema has."""
        if self._adapter.local_state and part.entry and not part.is_global:
            state = unflatten_tree(part.entry, part.schema.nesting)
            part.entry = flatten_tree(self._adapter.describe(state, part.ref.param))
        for name, value in part.entry.items():
            if isinstance(value, Quantized) and not isinstance(
                part.schema.fields.get(name), QuantizedField
            ):
                part.entry[name] = QuantizedField.dequantize(value, part.placement)

    def _exchange_signatures(self) -> list[list[Any]]:
        """Return each part's signatures from the ranks that share it."""
        keys = [(part.ref.group, part.ref.position, part.is_global) for part in self._parts]
        own = dict(zip(keys, (part.signature() for part in self._parts), strict=True))
        signatures = [[own[key]] for key in keys]
        if self._schemas.plan.state == "owned":
            return signatures
        params = params_of(self._optimizer)
        for mesh, param in {p.device_mesh: p for p in params if isinstance(p, DTensor)}.items():
            members = [
                i
                for i, part in enumerate(self._parts)
                if getattr(part.ref.param, "device_mesh", None) == mesh
            ]
            rows = Ranks.of(param).all_gather_objects({keys[i]: own[keys[i]] for i in members})
            for i in members:
                signatures[i] = [row.get(keys[i]) for row in rows]
        return signatures

    @contextmanager
    def _deferring_errors(self, ref: ParamRef | None = None) -> Iterator[None]:
        """Record an error to raise later, since the other ranks are about to wait for this one."""
        where = f"cannot load parameter {ref.name(self._optimizer)!r}: " if ref else ""
        try:
            yield
        except OptimizerStateError as error:
            self._errors.append(f"{where}{error}")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reraise_if_out_of_memory(error)
            self._errors.append(f"{where}the state dict is malformed ({error!r}).")

    def _raise_on_every_rank(self) -> None:
        first = next(iter(self._errors), "")
        if message := first_error_across_ranks(first, params_of(self._optimizer)):
            raise OptimizerStateError(message)


def saved_entries(optimizer: Any, state_dict: dict[str, Any]) -> dict[ParamRef, Any]:
    """Return a flat copy of each parameter's entry, or None where it has none."""
    return {ref: _saved_entry(state_dict, ref) for ref in param_refs(optimizer, state_dict)}


def split_shared_keys(entries: dict[ParamRef, Any]) -> tuple[Entry, dict[Tensor, Entry]]:
    """Take the optimizer-wide state, and each parameter's attributes, out of the entries."""
    global_values, by_param = {}, {}
    for ref, entry in entries.items():
        shared = {key: entry.pop(key) for key in list(entry or ()) if is_on_every_rank(key)}
        for key in [key for key in shared if key.startswith(GLOBAL_PREFIX)]:
            global_values[key.removeprefix(GLOBAL_PREFIX)] = shared.pop(key)
        by_param[ref.param] = shared
    return global_values, by_param


def _saved_entry(state_dict: dict[str, Any], ref: ParamRef) -> Any:
    # `dcp.load` puts Python values under an index's string.
    state, keys = state_dict["state"], dict.fromkeys([ref.key, str(ref.key)])
    found = [state[key] for key in keys if key in state]
    if not found:
        return None
    flat = {key: value for entry in found for key, value in flatten_tree(entry or {}).items()}
    return {key.removesuffix(IRREGULAR_SUFFIX): value for key, value in flat.items()}


def _in_order(value: Tensor, order: list[int]) -> Tensor:
    """Return the value with its dimensions in this order in memory. A DTensor is replicated."""
    full = full_tensor(value)
    if len(order) == full.ndim:
        full = full.permute(order).contiguous().permute([order.index(i) for i in range(len(order))])
    return replicated(full, value.device_mesh) if isinstance(value, DTensor) else full


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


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

    def put_back() -> None:
        for ref, state in states.items():
            live = optimizer.state[ref.param]
            for key, value in state.items():
                if needs_putting_back(key, live.get(key), value):
                    live[key] = value
        vars(optimizer).update(global_values.get("attributes", {}))

    with keeping_containers(optimizer, then=put_back):
        base.load_state_dict(
            optimizer, {**global_values["extras"], "state": passed, "param_groups": groups}
        )
    if not is_stock:
        put_back()


@contextmanager
def keeping_containers(optimizer: Any, then: Callable[[], None] | None = None) -> Iterator[None]:
    """Make torch's load refill the optimizer's state and groups, which a wrapper may share.

    torch replaces them. `then` runs next, before the optimizer's own hooks.
    """
    state, groups, members = optimizer.state, optimizer.param_groups, list(optimizer.param_groups)

    def refill(_: object) -> None:
        if optimizer.state is not state:
            state.clear()
            state.update(optimizer.state)
            vars(optimizer)["state"] = state
        if optimizer.param_groups is not groups and len(optimizer.param_groups) == len(members):
            for group, loaded in zip(members, optimizer.param_groups, strict=True):
                if loaded is not group:
                    group.clear()
                    group.update(loaded)
            vars(optimizer)["param_groups"] = groups
        if then:
            then()

    with ExitStack() as hooks:
        with suppress(AttributeError):  # a wrapper may have skipped Optimizer's constructor
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(refill, prepend=True))
        yield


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
