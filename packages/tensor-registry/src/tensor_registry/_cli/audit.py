"""The `audit` command: finds the state of a model that `state_dict` misses."""

import re
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from itertools import takewhile
from typing import Any

import torch
from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text
from rich.tree import Tree

from tensor_registry._checksum.crc import tensor_crc
from tensor_registry._cli import shell
from tensor_registry._cli.models import describe_error
from tensor_registry._errors import RegistryError
from tensor_registry._scan.exclusion import Exclusion
from tensor_registry._scan.state import State, find_state
from tensor_registry._tensors.memory import extent
from tensor_registry._tensors.parts import describe_tensor

_MAX_FLOAT_NAMES = 8

_Row = tuple[list[str], Any]
"""The steps of a missed tensor's path, and its entry in the result."""

_INDEX = re.compile(r"(?<=[.\[])\d+(?=[.\]]|$)|^\d+(?=\.|$)")
_STEP = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^.])+")


def run(model: torch.nn.Module, exclude: list[str]) -> dict[str, Any]:
    state = find_state(model, Exclusion(exclude))
    saved = _Coverage(find_state(_state_dict(model), Exclusion()))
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


def _state_dict(model: torch.nn.Module) -> object:
    """Call `state_dict`, which runs the user's hooks and overrides."""
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the result
            return model.state_dict()
    except Exception as error:
        raise RegistryError(f"the model's state_dict() raised {describe_error(error)}.") from error


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Identify a view by its storage and not by its address, which a meta tensor lacks."""
    if tensor.is_mkldnn:
        return (id(tensor),)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage(), *layout


class _Coverage:
    """The memory that a state dict covers. Parts that are copies are compared by CRC instead."""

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
        shown = shell.escape(", ".join(list(names)[:_MAX_FLOAT_NAMES]))
        if len(names) > _MAX_FLOAT_NAMES:
            shown += ", ..."
        yield f"It also misses {len(floats)} Python floats ({shown}). --json lists them."
    for path in result["unreadable"]:
        yield f"Could not read {shell.escape(path)}, which keeps its state in C++."


def _tree(title: str, missed: Mapping[str, Any]) -> Tree:
    """Build the tree. Repeated layers fold into one branch, and the largest branch comes first."""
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
            what = _summarize([row["tensor"] for steps, row in below if not steps])
            first_steps, _ = group[0]
            name = shell.escape(".".join(first_steps[:shared]))
            label = Text.assemble((name, "bold"), what, (f"  {decimal(_bytes(group))}", "cyan"))
            pending.append((parent.add(label), below))
    return root


def _summarize(tensors: list[str]) -> str:
    """Summarize the tensors that end at one branch, given each one's dtype and shape."""
    if not tensors:
        return ""
    if len(tensors) == 1:
        return f"  {tensors[0]}"
    kind = tensors[0] if len(set(tensors)) == 1 else "various shapes"
    return f"  {len(tensors)} x {kind}"


def _bytes(rows: list[_Row]) -> int:
    return sum(row["bytes"] for _, row in rows)
