"""Tells which of a source's tensors are caches, and which must not leave their process."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from tensor_registry import _private
from tensor_registry._introspect import safe_isinstance
from tensor_registry._scan import paths
from tensor_registry._scan.state import State
from tensor_registry._scan.walk import Node
from tensor_registry._tensors.memory import has_data

_POINTER = (
    "holds addresses in its own process, and what they point to cannot be read. Exclude it if "
    "that is copied under another path. Otherwise use Publisher, and the engine's own loader"
)
_ON_DISK = "is offloaded to disk. Load the model into memory, or exclude it"

_POINTER_NAME = re.compile(r"handle|ptr|pointer|addr", re.IGNORECASE)
_MAX_POINTERS = 4096
_LOWEST_ADDRESS = 1 << 16
_ABOVE_ANY_COUNT = 1 << 40


def caches(state: State) -> dict[str, str]:
    """Return how each tensor outside `state_dict` is held, if a target could hold it likewise."""
    return {
        path: kind
        for path, (tensor, readonly_reason, node) in state.entries.items()
        if type(node.value) is torch.Tensor
        and node.value is tensor
        and not (readonly_reason or node.is_handled or tensor.is_mkldnn)
        and has_data(tensor)
        and (kind := _kind(node))
    }


def _kind(node: Node) -> str | None:
    if not (node.parent and node.edges and safe_isinstance(node.edges.holder, dict)):
        return None
    if safe_isinstance(module := node.parent.value, torch.nn.Module):
        buffers, not_persistent = _private.buffer_tables(module)
        if node.edges.holder is buffers:
            return "buffer" if node.key in not_persistent else None
        if node.edges.holder is not vars(module):
            return None
    return {paths.attribute: "attribute", paths.item: "item"}.get(node.edges.format_step)


def unportable(state: State) -> dict[str, str]:
    """Return the cause for each tensor that a copy is known to get wrong."""
    return dict.fromkeys(_pointers(state), _POINTER) | on_disk(state)


def on_disk(state: State) -> dict[str, str]:
    """Return the weights that Accelerate reads from disk at each forward pass."""
    absent = [path for path, entry in state.entries.items() if entry.tensor.is_meta]
    stores = _private.offloaded_weights(state.objects()) if absent else []
    if not any(disk - memory for memory, disk in stores):
        return {}
    in_memory = {name for memory, _ in stores for name in memory}
    return {path: _ON_DISK for path in absent if in_memory.isdisjoint(_suffixes(path))}


def _suffixes(path: str) -> Iterator[str]:
    steps = path.split(".")
    return (".".join(steps[start:]) for start in range(len(steps)))


def _pointers(state: State) -> Iterator[str]:
    """Yield the small 64-bit tensors whose values are addresses in this process."""
    mapped = cache(_mapped_ranges)

    def is_mapped(value: int) -> bool:
        return bisect_right(mapped(), value) % 2 == 1

    for path, (tensor, _, node) in state.entries.items():
        if tensor.dtype not in (torch.int64, torch.uint64) or node.is_handled:
            continue
        is_named = bool(_POINTER_NAME.search(path[path.rfind(".") + 1 :]))
        # Reading a GPU's tensor makes the host wait, so only its name can make it a suspect.
        if not (
            tensor.numel() <= _MAX_POINTERS and has_data(tensor) and (is_named or tensor.is_cpu)
        ):
            continue
        values = tensor.flatten().tolist()
        if is_named:
            values = [value for value in values if value]
            is_pointer = all(
                value >= _ABOVE_ANY_COUNT or (value >= _LOWEST_ADDRESS and is_mapped(value))
                for value in values
            )
        else:
            is_pointer = all(value >= _ABOVE_ANY_COUNT and is_mapped(value) for value in values)
        if values and is_pointer:
            yield path


def _mapped_ranges() -> list[int]:
    """Return the start and the end of each range of this process's memory, in order."""
    with suppress(OSError):  # only Linux lists them
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        return [int(bound, 16) for line in lines for bound in line.split()[0].split(b"-")]
    return []
