"""Loads checkpoints whose keys or shapes are not those that the optimizer asks for."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torch_optim_patch._adapters import flashoptim
from torch_optim_patch._checkpoint.load import FROZEN_MESSAGE
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._patch import patch_of, unwrap
from torch_optim_patch._sharding.groups import params_of
from torch_optim_patch._sharding.layout import Box, box_numel, ceil_div, overlap
from torch_optim_patch._sharding.shard import Shard
from torch_optim_patch._state.fields import BLANK, Entry
from torch_optim_patch._state.quantization import SavedScales
from torch_optim_patch._state.scales_format import SCALES as STORED_SCALES


class LoadPlanner(DefaultLoadPlanner):
    """For `dcp.load(..., planner=LoadPlanner(optimizer))`: reads whatever state was saved.

    Stock calls read only the keys and shapes that the optimizer asks for. This also reads
    checkpoints in which a parameter has no state, or has it in another precision or in its
    library's own form, and those that NeMo's patch wrote. `set_optimizer_state_dict` then converts
    the state, or refuses it.

    Args:
        optimizers: Patched, and in the order of their state dicts within the one that is loaded.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        super().__init__()
        self._optimizers = [unwrap(optimizer) for optimizer in optimizers]
        if not optimizers or not all(map(patch_of, self._optimizers)):
            raise OptimizerStateError("give LoadPlanner the optimizer, after patch(optimizer).")
        self._optional: set[str] = set()
        self._gathered: set[torch.Tensor] = set()
        self._names: dict[str, set[str]] = {}
        self._raw: dict[MetadataIndex, tuple[ReadItem, torch.Tensor]] = {}

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        assert metadata is not None
        saved = metadata.state_dict_metadata
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        found = [
            (prefix, tree, number, options)
            for prefix, tree in _optimizer_dicts(state_dict, "")
            for number, options in enumerate(tree["param_groups"])
        ]
        if [len(it[3]["params"]) for it in found] != [len(group["params"]) for group in groups]:
            raise OptimizerStateError(
                "the state dict does not have the groups of LoadPlanner's optimizers. Give it all "
                "of them, and get the state dict without flatten_optimizer_state_dict."
            )
        gathering = (it for it in self._optimizers if (patch := patch_of(it)) and patch.gather)
        self._gathered = {param for it in gathering for param in params_of(it)}
        self._optional, self._raw, below = set(), {}, _index(saved)
        scales: list[tuple[Entry, str, SavedScales]] = []
        for (prefix, tree, number, options), group in zip(found, groups, strict=True):
            self._fit_options(options, f"{prefix}param_groups.{number}.", below, saved)
            for name, param in zip(options["params"], group["params"], strict=True):
                path = f"{prefix}state.{name}."
                items = {key: saved[path + key] for key in below.get(path, ())}
                if items and not param.requires_grad and name not in tree["state"]:
                    raise OptimizerStateError(f"cannot load parameter {name!r}: {FROZEN_MESSAGE}")
                entry = tree["state"].get(name, {})
                for key in [key for key in items if _is_native_scales(key)]:
                    codes = items[key.removesuffix(flashoptim.SCALES) + flashoptim.CODES]
                    scales.append(
                        (entry, key, self._read_scales(path + key, items.pop(key), codes, param))
                    )
                fitted = {key: _buffer(item, entry.get(key), param) for key, item in items.items()}
                entry.clear()
                entry.update(fitted)
        super().set_up_planner(state_dict, metadata, is_coordinator)
        for entry, key, value in scales:
            entry[key] = value

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        wanted = {key: it for key, it in self.state_dict.items() if key not in self._optional}
        plan = create_default_local_load_plan(wanted, self.metadata)
        return replace(plan, items=plan.items + [item for item, _ in self._raw.values()])

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        # Or a renamed parameter would pass for one that has no state yet.
        if (names := self._names.get(read_item.dest_index.fqn)) is None:
            super().load_bytes(read_item, value)
        elif odd := sorted(names ^ set(torch.load(value, weights_only=True)), key=str):
            raise OptimizerStateError(
                f"cannot load parameter {odd[0]!r}: only one of the checkpoint and the optimizer "
                f"has it in {read_item.dest_index.fqn}. Keep the names and groups that were saved."
            )

    def resolve_tensor(self, read_item: ReadItem) -> Any:
        raw = self._raw.get(read_item.dest_index)
        return super().resolve_tensor(read_item) if raw is None else raw[1]

    def _fit_options(
        self, options: Entry, path: str, below: dict[str, list[str]], saved: Mapping[str, Any]
    ) -> None:
        if path + "params" not in saved:
            raise OptimizerStateError(
                f"the checkpoint has no {path}params. Load it under the keys, and with the "
                "parameter groups, that it was saved with."
            )
        self._names[path + "params"] = set(options["params"])
        self._optional |= {path + key for key in options if path + key not in saved}
        for key in below.get(path, ()):
            if "." not in key and key != "params":
                options[key] = _buffer(saved[path + key], options.get(key), None)

    def _read_scales(self, key: str, scales: Any, codes: Any, param: Any) -> SavedScales:
        """Plan to read flashoptim's scales, as each saved shard wrote them.

        NeMo's patch gave them the parameter's shape and chunks. That is only in the metadata: each
        chunk's item is that shard's vector.
        """
        pairs = [_filled_chunks(it) for it in (codes, scales)]
        if len(pairs[0]) != len(pairs[1]):
            raise OptimizerStateError(
                f"{key} has {len(pairs[1])} shards, and its codes have {len(pairs[0])}, so nothing "
                "says which scale belongs to which block."
            )
        boxes, vectors = [], []
        mine = Shard.of(param).layout.boxes if param in self._gathered else [Shard.of(param).box]
        for chunk, stored in zip(*pairs, strict=True):
            box: Box = tuple(
                range(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True)
            )
            if any(box_numel(overlap(box, it)) for it in mine):
                count, start = (
                    torch.Size([ceil_div(box_numel(box), flashoptim.BLOCK_SIZE)]),
                    torch.Size([0]),
                )
                vector = torch.empty(count, dtype=scales.properties.dtype)
                index = MetadataIndex(key, stored.offsets)
                item = ReadItem(LoadItemType.TENSOR, index, start, index, start, count)
                self._raw[index] = item, vector
                boxes.append(box)
                vectors.append(flashoptim.as_scales(vector))
        return SavedScales(boxes, vectors)


def _optimizer_dicts(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping) and {"state", "param_groups"} <= tree.keys():
        yield prefix, tree
    elif isinstance(tree, Mapping | list):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _optimizer_dicts(child, f"{prefix}{key}.")


def _index(saved: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each start of a key that ends in a dot, the rests."""
    below: dict[str, list[str]] = {}
    for key in saved:
        for at in (i + 1 for i, letter in enumerate(key) if letter == "."):
            below.setdefault(key[:at], []).append(key[at:])
    return below


def _is_native_scales(key: str) -> bool:
    return key.endswith(flashoptim.SCALES) and not key.endswith(STORED_SCALES)


def _filled_chunks(item: Any) -> list[Any]:
    return sorted((it for it in item.chunks if it.sizes.numel()), key=lambda it: it.offsets)


def _buffer(item: Any, current: Any, param: Any) -> Any:
    """Something into which the saved item can be read."""
    if not isinstance(item, TensorStorageMetadata):
        return BLANK if current is None or isinstance(current, torch.Tensor) else current
    dtype = item.properties.dtype
    if isinstance(current, torch.Tensor) and (current.shape, current.dtype) == (item.size, dtype):
        return current
    if isinstance(param, DTensor) and item.size == param.shape:
        shard = Shard.of(param)
        return shard.distribute(torch.empty(shard.shape, dtype=dtype, device=param.device))
    return torch.empty(item.size, dtype=dtype)
