"""Loads checkpoints whose keys or shapes differ from those that the optimizer expects."""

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
    """A planner for `dcp.load` that reads whatever optimizer state was saved.

    By default, `dcp.load` reads only the keys and shapes that a new optimizer expects. With this
    planner it also reads checkpoints in which a parameter has no state, has state in another
    precision or in its library's own form, or has state that NeMo's patch wrote.
    `set_optimizer_state_dict` then converts the state, or raises.

    The state dict must be sharded, and not flattened. `dcp.load` calls the planner's methods, and
    wraps their errors in its `CheckpointException`.

    Args:
        *optimizers: The patched optimizers, in the order in which their state dicts appear within
            the state dict that is loaded.

    Raises:
        OptimizerStateError: No optimizer was given, or one of them is not patched.
        TypeError: An argument is not a `torch.optim.Optimizer`.

    Example:
        ```python
        import torch
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import (
            get_optimizer_state_dict,
            set_optimizer_state_dict,
        )
        from torch_optim_patch import LoadPlanner, patch

        # An unpatched optimizer saves no state for the bias, which has had no gradient.
        model = torch.nn.Linear(2, 2)
        unpatched = torch.optim.AdamW(model.parameters())
        model.weight.sum().backward()
        unpatched.step()
        dcp.save(get_optimizer_state_dict(model, unpatched), checkpoint_id="old")

        optimizer = patch(torch.optim.AdamW(model.parameters()))
        state = get_optimizer_state_dict(model, optimizer)
        dcp.load(state, checkpoint_id="old", planner=LoadPlanner(optimizer))
        set_optimizer_state_dict(model, optimizer, state)
        print(model.weight in optimizer.state, model.bias in optimizer.state)  # True False
        ```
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
        """Change the optimizers' entries in `state_dict` to the keys and shapes that were saved.

        Args:
            state_dict: The state dict to load into, which is changed in place.
            metadata: The checkpoint's index.
            is_coordinator: Whether this rank coordinates the load.

        Raises:
            OptimizerStateError: The parameter groups of the state dict, the optimizers and the
                checkpoint do not match, a frozen parameter has saved state, or flashoptim's saved
                scales cannot be matched to their codes.
        """
        assert metadata is not None
        saved = metadata.state_dict_metadata
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        found = [
            (prefix, tree, group_index, options)
            for prefix, tree in _optimizer_dicts(state_dict, "")
            for group_index, options in enumerate(tree["param_groups"])
        ]
        found_sizes = [len(options["params"]) for *_, options in found]
        if found_sizes != [len(group["params"]) for group in groups]:
            raise OptimizerStateError(
                "the state dict does not have the groups of LoadPlanner's optimizers. Give it all "
                "of them, and get the state dict without flatten_optimizer_state_dict."
            )
        self._optional, self._gathered, self._raw = set(), set(), {}
        for optimizer in self._optimizers:
            if (patch := patch_of(optimizer)) and patch.gather:
                self._gathered.update(params_of(optimizer))
        suffixes = _suffixes_by_prefix(saved)
        scales: list[tuple[Entry, str, SavedScales]] = []
        for (prefix, tree, group_index, options), group in zip(found, groups, strict=True):
            self._fit_options(options, f"{prefix}param_groups.{group_index}.", suffixes, saved)
            for name, param in zip(options["params"], group["params"], strict=True):
                path = f"{prefix}state.{name}."
                items = {key: saved[path + key] for key in suffixes.get(path, ())}
                if items and not param.requires_grad and name not in tree["state"]:
                    raise OptimizerStateError(f"cannot load parameter {name!r}: {FROZEN_MESSAGE}")
                entry = tree["state"].get(name, {})
                for key in [key for key in items if _is_native_scales(key)]:
                    codes = items[key.removesuffix(flashoptim.SCALES) + flashoptim.CODES]
                    saved_scales = self._read_scales(path + key, items.pop(key), codes, param)
                    scales.append((entry, key, saved_scales))
                fitted = {key: _buffer(item, entry.get(key), param) for key, item in items.items()}
                entry.clear()
                entry.update(fitted)
        super().set_up_planner(state_dict, metadata, is_coordinator)
        for entry, key, value in scales:
            entry[key] = value

    def create_local_plan(self) -> LoadPlan:
        """Plan this rank's reads.

        Returns:
            The default plan, without the options that the checkpoint lacks, and with reads for
                flashoptim's own scales.
        """
        assert self.metadata is not None
        wanted = {key: value for key, value in self.state_dict.items() if key not in self._optional}
        plan = create_default_local_load_plan(wanted, self.metadata)
        return replace(plan, items=plan.items + [item for item, _ in self._raw.values()])

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Load a value that is not a tensor. A group's saved parameter names are only compared.

        Args:
            read_item: The item of the plan that was read.
            value: The item's serialized bytes.

        Raises:
            OptimizerStateError: The checkpoint and the optimizer have different parameters in a
                group.
        """
        # Without the comparison, a renamed parameter would look like one that has no state yet.
        if (names := self._names.get(read_item.dest_index.fqn)) is None:
            super().load_bytes(read_item, value)
        elif unmatched := sorted(names ^ set(torch.load(value, weights_only=True)), key=str):
            raise OptimizerStateError(
                f"cannot load parameter {unmatched[0]!r}: only one of the checkpoint and the "
                f"optimizer has it in {read_item.dest_index.fqn}. Keep the names and groups that "
                "were saved."
            )

    def resolve_tensor(self, read_item: ReadItem) -> Any:
        """Find the destination of a read.

        Args:
            read_item: An item of the plan.

        Returns:
            The tensor into which the item is read.
        """
        raw = self._raw.get(read_item.dest_index)
        return super().resolve_tensor(read_item) if raw is None else raw[1]

    def _fit_options(
        self, options: Entry, path: str, suffixes: dict[str, list[str]], saved: Mapping[str, Any]
    ) -> None:
        """Make a group's options match the saved ones, and record its parameters' names."""
        if path + "params" not in saved:
            raise OptimizerStateError(
                f"the checkpoint has no {path}params. Load it under the keys, and with the "
                "parameter groups, that it was saved with."
            )
        self._names[path + "params"] = set(options["params"])
        self._optional |= {path + key for key in options if path + key not in saved}
        for key in suffixes.get(path, ()):
            if "." not in key and key != "params":
                options[key] = _buffer(saved[path + key], options.get(key), None)

    def _read_scales(self, key: str, scales: Any, codes: Any, param: Any) -> SavedScales:
        """Plan to read flashoptim's scales, as each saved shard wrote them.

        NeMo's patch recorded the parameter's shape and chunks for the scales. Only the metadata is
        wrong, and each chunk's stored item is that shard's vector of scales.
        """
        code_chunks, scale_chunks = _filled_chunks(codes), _filled_chunks(scales)
        if len(code_chunks) != len(scale_chunks):
            raise OptimizerStateError(
                f"{key} has {len(scale_chunks)} shards, and its codes have {len(code_chunks)}, so "
                "nothing says which scale belongs to which block."
            )
        boxes, vectors = [], []
        shard = Shard.of(param)
        needed = shard.layout.boxes if param in self._gathered else [shard.box]
        for code_chunk, scale_chunk in zip(code_chunks, scale_chunks, strict=True):
            spans = zip(code_chunk.offsets, code_chunk.sizes, strict=True)
            box: Box = tuple(range(offset, offset + size) for offset, size in spans)
            if any(box_numel(overlap(box, other)) for other in needed):
                count = ceil_div(box_numel(box), flashoptim.BLOCK_SIZE)
                vector = torch.empty(count, dtype=scales.properties.dtype, device="cpu")
                index = MetadataIndex(key, scale_chunk.offsets)
                item = ReadItem(
                    type=LoadItemType.TENSOR,
                    dest_index=index,
                    dest_offsets=torch.Size([0]),
                    storage_index=index,
                    storage_offsets=torch.Size([0]),
                    lengths=vector.shape,
                )
                self._raw[index] = item, vector
                boxes.append(box)
                vectors.append(flashoptim.as_scales(vector))
        return SavedScales(boxes, vectors)


def _optimizer_dicts(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each optimizer's state dict within `tree`, with the prefix of its keys."""
    if isinstance(tree, Mapping) and {"state", "param_groups"} <= tree.keys():
        yield prefix, tree
    elif isinstance(tree, Mapping | list):
        children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        for key, child in children:
            yield from _optimizer_dicts(child, f"{prefix}{key}.")


def _suffixes_by_prefix(saved: Mapping[str, Any]) -> dict[str, list[str]]:
    """Map each prefix of a key that ends in a dot to the suffixes that follow it."""
    suffixes: dict[str, list[str]] = {}
    for key in saved:
        for at in (i + 1 for i, letter in enumerate(key) if letter == "."):
            suffixes.setdefault(key[:at], []).append(key[at:])
    return suffixes


def _is_native_scales(key: str) -> bool:
    return key.endswith(flashoptim.SCALES) and not key.endswith(STORED_SCALES)


def _filled_chunks(item: Any) -> list[Any]:
    return sorted(
        (chunk for chunk in item.chunks if chunk.sizes.numel()), key=lambda chunk: chunk.offsets
    )


def _buffer(item: Any, current: Any, param: Any) -> Any:
    """Return a value into which the saved item can be read, reusing `current` if it fits."""
    if not isinstance(item, TensorStorageMetadata):
        return BLANK if current is None or isinstance(current, torch.Tensor) else current
    dtype = item.properties.dtype
    if isinstance(current, torch.Tensor) and (current.shape, current.dtype) == (item.size, dtype):
        return current
    if isinstance(param, DTensor) and item.size == param.shape:
        shard = Shard.of(param)
        return shard.distribute(torch.empty(shard.shape, dtype=dtype, device=param.device))
    return torch.empty(item.size, dtype=dtype, device="cpu")
