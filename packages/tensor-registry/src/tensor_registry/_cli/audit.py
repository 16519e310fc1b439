"""What `state_dict` misses of a model."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import torch
from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text
from rich.tree import Tree

from tensor_registry._checksum.crc import tensor_crc
from tensor_registry._scan.exclusion import Exclusion
from tensor_registry._scan.state import State, find_state
from tensor_registry._tensors.memory import extent
from tensor_registry._tensors.parts import describe_tensor

_INDEX = re.compile(r"(?<=[.\[])\d+(?=[.\]]|$)|^\d+(?=\.|$)")
_STEP = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^.])+")


def run(model: torch.nn.Module, exclude: list[str]) -> dict[str, Any]:
    state = find_state(model, Exclusion(exclude))
    saved = _Coverage(find_state(model.state_dict(), Exclusion()))
    seen: set[object] = set()
    missed, total = {}, 0
    for path, (tensor, readonly_reason, _) in state.entries.items():
        if (identity := _identity(tensor)) in seen or not tensor.numel():
            continue
        seen.add(identity)
        total += tensor.nbytes
        if not saved.contains(tensor, is_copy=readonly_reason is not None):
            missed[path] = {"tensor": describe_tensor(tensor), "bytes": tensor.nbytes}
    return {
        "tensors": len(seen),
        "bytes": total,
        "missed": missed,
        "missed_bytes": sum(row["bytes"] for row in missed.values()),
        "floats": {path: str(node.value) for path, node in state.floats.items()},
        "unreadable": state.opaque,
    }


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """By storage and not by address, so that it works on the meta device."""
    if tensor.is_mkldnn:
        return (id(tensor),)
    destination = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage(), *destination


class _Coverage:
    def __init__(self, state: State) -> None:
        self._views = {_identity(entry.tensor) for entry in state.entries.values()}
        spans: dict[object, list[range]] = defaultdict(list)
        self._copies = set()
        for tensor, readonly_reason, _ in state.entries.values():
            if readonly_reason or tensor.is_mkldnn:
                self._copies.add(tensor_crc(tensor))
            elif extent(tensor) == tensor.nbytes:  # it has no gaps
                spans[tensor.untyped_storage()].append(_byte_range(tensor))
        self._spans = {storage: _merged(found) for storage, found in spans.items()}

    def contains(self, tensor: torch.Tensor, *, is_copy: bool) -> bool:
        if _identity(tensor) in self._views:
            return True
        if is_copy or tensor.is_mkldnn:
            return not tensor.is_meta and tensor_crc(tensor) in self._copies
        needed, spans = _byte_range(tensor), self._spans.get(tensor.untyped_storage(), [])
        after = bisect_right(spans, needed.start, key=lambda span: span.start)
        return after > 0 and spans[after - 1].stop >= needed.stop


def _merged(spans: list[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _byte_range(tensor: torch.Tensor) -> range:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + extent(tensor))


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    missed = result["missed"]
    summary = f"{len(missed)} of {result['tensors']} tensors"
    sizes = f"{decimal(result['missed_bytes'])} of {decimal(result['bytes'])}"
    yield _tree(f"state_dict misses {summary}, {sizes}", missed)
    if floats := result["floats"]:
        names = dict.fromkeys(_STEP.findall(path)[-1] for path in floats if path)
        shown = ", ".join(list(names)[:8]) + ", ..." * (len(names) > 8)
        yield f"It also misses {len(floats)} Python floats ({shown}). --json lists them."
    for path in result["unreadable"]:
        yield f"Could not read {path}, which keeps its state in C++."


def _tree(title: str, missed: Mapping[str, Any]) -> Tree:
    """Repeated layers are folded into one branch, and the largest branch comes first."""
    root = Tree(Text(title))
    rows = [(_STEP.findall(_INDEX.sub("*", path)), row) for path, row in missed.items()]
    pending = [(root, rows)]
    while pending:
        parent, rows = pending.pop()
        branches = defaultdict(list)
        for steps, row in rows:
            if steps:
                branches[steps[0]].append((steps, row))
        for group in sorted(branches.values(), key=lambda group: -_bytes(group)):
            columns = zip(*(steps for steps, _ in group), strict=False)
            shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
            below = [(steps[shared:], row) for steps, row in group]
            kinds = list(dict.fromkeys(row["tensor"] for steps, row in below if not steps))
            count = sum(not steps for steps, _ in below)
            what = f"  {count} x " if count > 1 else "  " * count
            what += "".join(kinds) if len(kinds) < 2 else "various shapes"
            name = ".".join(group[0][0][:shared])
            label = Text.assemble((name, "bold"), what, (f"  {decimal(_bytes(group))}", "cyan"))
            pending.append((parent.add(label), below))
    return root


def _bytes(rows: list[tuple[list[str], Any]]) -> int:
    return sum(row["bytes"] for _, row in rows)
