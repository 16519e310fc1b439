"""Gives a target the tensors that it lacks: all of them on the meta device, or else caches.

Each function records how to undo its changes, and returns whether it made any. Whatever it cannot
supply stays as it is, for the comparison of manifests to name.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from tensor_registry import _private
from tensor_registry._introspect import safe_isinstance
from tensor_registry._metadata.manifest import Manifest, TensorInfo, first_path
from tensor_registry._scan.paths import without_wrappers
from tensor_registry._scan.state import State
from tensor_registry._scan.walk import Node
from tensor_registry._tensors.memory import ALIGNMENT, Layout

_PLACEHOLDERS = (type(None), bool, int, float)
"""What a module holds in place of a cache until its first forward pass."""


def materialize(
    state: State, source: Manifest, device_of: Callable[[str], torch.device], undo: ExitStack
) -> bool:
    """Allocate a model that is on the meta device, with the source's ties and shared memory."""
    weights = [t for t, *_ in state.entries.values() if issubclass(type(t), nn.Parameter)]
    tensors = weights or [entry.tensor for entry in state.entries.values()]
    if not all(tensor.is_meta for tensor in tensors) or _private.offloaded_weights(state.objects()):
        return False
    memory = _Memory(source)
    made: dict[tuple[str, type], torch.Tensor] = {}
    for path, (old, _, node) in state.entries.items():
        info = source.tensors.get(path)
        if not (old.is_meta and info and info.has_data and _is_replaceable(node)):
            continue
        if (info.torch_dtype, info.shape) != (old.dtype, old.shape):
            continue
        origin = first_path(source, path)
        if (new := made.get((origin, type(old)))) is None:
            new = memory.allocate(origin, info, device_of(origin))
            if type(old) is nn.Parameter:
                new = nn.Parameter(new, old.requires_grad)
            else:
                new.requires_grad_(old.requires_grad)
            made[origin, type(old)] = new
        vars(new).update(vars(old))
        assert node.edges is not None
        assert node.edges.assign is not None
        node.edges.assign(node.edges.holder, node.key, new)
        undo.callback(node.edges.assign, node.edges.holder, node.key, old)
    return bool(made)


def _is_replaceable(node: Node) -> bool:
    """Return whether this is a plain tensor, and no part of another such as a DTensor."""
    if not (node.parent and node.edges and node.edges.assign) or node.is_handled:
        return False
    holder = node.parent.value
    is_part = safe_isinstance(holder, torch.Tensor) and type(holder) is not nn.Parameter
    return type(node.value) in (torch.Tensor, nn.Parameter) and not is_part


class _Memory:
    """Allocates tensors that share memory as a manifest's do."""

    def __init__(self, source: Manifest) -> None:
        self._sizes: dict[int, int] = {}
        self._blocks: dict[int | str, torch.Tensor] = {}
        for info in source.tensors.values():
            if info.overlap:
                block, start = info.overlap
                self._sizes[block] = max(self._sizes.get(block, 0), start + _extent(info))

    def allocate(self, origin: str, info: TensorInfo, device: torch.device) -> torch.Tensor:
        dtype = info.torch_dtype
        if not info.nbytes:
            return torch.empty(info.shape, dtype=dtype, device=device)
        key: int | str = origin
        start, size = 0, _extent(info)
        if info.overlap and info.overlap[1] % dtype.itemsize == 0:
            key, start = info.overlap
            size = self._sizes[key]
        if key not in self._blocks:
            padded = size + -size % ALIGNMENT if key != origin else size
            self._blocks[key] = torch.empty(padded, dtype=torch.uint8, device=device)
        block = self._blocks[key]
        return torch.empty(0, dtype=dtype, device=block.device).set_(
            block.untyped_storage(), start // dtype.itemsize, info.shape, info.strides
        )


def _extent(info: TensorInfo) -> int:
    return Layout(info.torch_dtype, info.shape, info.strides).extent


def add_caches(state: State, source: Manifest, undo: ExitStack) -> bool:
    """Add the tensors that the source's modules have cached since they were built."""
    missing = [path for path in source.caches if path not in state.entries]
    if not missing:
        return False
    holders = {without_wrappers(node.path): node for node in _holders(state)}
    tied = {
        first_path(source, p): e.tensor for p, e in state.entries.items() if p in source.tensors
    }
    is_changed = False
    for path in missing:
        kind, info = source.caches[path], source.tensors.get(path)
        holder_path, key = _split(without_wrappers(path), is_item=kind == "item")
        holder = holders.get(holder_path)
        device = _device_near(holder) if holder else None
        if not (holder and info and device) or key is None:
            continue
        if (table := _table_for(holder.value, key, kind)) is None:
            continue
        if (origin := first_path(source, path)) not in tied:
            tied[origin] = torch.empty(info.shape, dtype=info.torch_dtype, device=device)
        if kind == "buffer" and safe_isinstance(holder.value, nn.Module):
            for changed in vars(holder.value), *_private.buffer_tables(holder.value):
                _restore_later(changed, undo)
            table.pop(key, None)
            holder.value.register_buffer(key, tied[origin], persistent=False)
        else:
            _restore_later(table, undo)
            table[key] = tied[origin]
        is_changed = True
    return is_changed


def _holders(state: State) -> Iterator[Node]:
    """Yield the objects that could hold a cache. The walk has no nodes for empty dicts."""
    yield from state.first.values()
    for path, node in state.scalars((dict,)):
        if not dict.__len__(node.value) and "hooks" not in path:
            yield node


def _split(path: str, *, is_item: bool) -> tuple[str, Any]:
    """Return the holder's path and the key, which is None unless it is a literal."""
    if not is_item:
        holder, _, name = path.rpartition(".")
        return holder, name if name.isidentifier() else None
    holder, _, text = path.removesuffix("]").rpartition("[")
    try:
        key = ast.literal_eval(text)
        hash(key)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return holder, None
    return holder, key


def _table_for(holder: Any, key: Any, kind: str) -> dict[Any, Any] | None:
    """Return the dict in which a cache belongs, unless the holder has something else there."""
    if kind == "item":
        table = holder if safe_isinstance(holder, dict) else None
    elif safe_isinstance(holder, type) or callable(getattr(type(holder), key, None)):
        return None
    else:
        table = getattr(holder, "__dict__", None)
    if table is not None and kind != "item" and safe_isinstance(holder, nn.Module):
        parameters, buffers, modules = (table[name] for name in _private.MODULE_TABLES)
        if key in parameters or key in modules:
            return None
        table = buffers if key in buffers else table
    return table if table is not None and type(table.get(key)) in _PLACEHOLDERS else None


def _device_near(node: Node) -> torch.device | None:
    """Return the device of the nearest module that has tensors. Only modules have caches."""
    device = None
    holder: Node | None = node
    while holder:
        if safe_isinstance(holder.value, nn.Module):
            for tensor in (*holder.value.parameters(), *holder.value.buffers()):
                if not tensor.is_meta:
                    return torch.device(tensor.device)
            device = torch.device("cpu")
        holder = holder.parent
    return device


def _restore_later(table: Any, undo: ExitStack) -> None:
    undo.callback(table.update, table.copy())
    undo.callback(table.clear)


def prepare_quantized_layers(state: State, source: Manifest, undo: ExitStack) -> bool:
    """Rearrange bitsandbytes' layers as their first forward pass would, if the source's has run."""
    layers = sys.modules.get("bitsandbytes.nn.modules")
    if layers is None:
        return False
    is_changed = False
    for node in state.first.values():
        if not safe_isinstance(layer := node.value, (layers.Linear8bitLt, layers.Linear4bit)):
            continue
        prefix, weight = f"{node.path}.".lstrip("."), layer.weight
        if f"{prefix}state.SCB" in source.tensors and getattr(weight, "CB", None) is not None:
            _restore_later(vars(weight), undo)
            _restore_later(vars(layer.state), undo)
            layer.init_8bit_state()
            is_changed = True
        elif source.scalars.get(f"{prefix}quant_state.packing_format_for_cpu") and _can_pack(layer):
            undo.callback(setattr, weight, "data", weight.data)
            _restore_later(vars(weight.quant_state), undo)
            _private.pack_4bit_for_cpu(weight)
            is_changed = True
    return is_changed


def _can_pack(layer: Any) -> bool:
    quantization = getattr(layer.weight, "quant_state", None)
    return bool(
        quantization is not None
        and layer.weight.is_cpu
        and getattr(layer, "support_avx512bf16_for_cpu", False)
        and not getattr(quantization, "packing_format_for_cpu", False)
    )
