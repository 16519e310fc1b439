"""Builds manifests from scans, and holds a live model as the source of a copy."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from tensor_registry._checksum import crc
from tensor_registry._metadata import roles
from tensor_registry._metadata.manifest import (
    Manifest,
    TensorInfo,
    format_number,
    structure_mismatches,
    unique_tensors,
    with_digests,
)
from tensor_registry._scan.exclusion import Exclusion
from tensor_registry._scan.state import State, find_state, gc_paused
from tensor_registry._tensors import streams
from tensor_registry._tensors.memory import View, group_overlapping, has_data
from tensor_registry._tensors.parts import dtype_name

INTEGERS = (int, np.integer)
SCALARS = (*INTEGERS, np.bool_, str, bytes)

_SCALAR_CHARACTERS = 4 << 20
"""The budget for scalars and their paths, since a model may hold a tokenizer or a data set."""

_MAX_TEXT_BYTES = 200

CONCEALED = "sha256:"


class Snapshot:
    """A model's structure and numbers at one moment. Its tensors are live, and may still change."""

    @gc_paused()
    def __init__(self, model: object, exclusion: Exclusion, *, is_rescan: bool = False) -> None:
        self._model = model
        self.state = find_state(model, exclusion)
        streams.wait_for(entry.tensor for entry in self.state.entries.values())
        self.manifest = build_manifest(self.state) if is_rescan else describe_source(self.state)
        # Detaching keeps the memory alive for a reader, even after `parameter.data = other`.
        self.tensors = {
            path: self.state.entries[path].tensor.detach() for path in unique_tensors(self.manifest)
        }

    def digests(self, paths: Iterable[str]) -> dict[str, str]:
        return crc.digests({path: self.tensors[path] for path in paths})

    def manifest_with_digests(self) -> Manifest:
        return manifest_with_digests(self.manifest, self.tensors)

    def rescan(self) -> "Snapshot":
        return Snapshot(self._model, self.state.exclusion, is_rescan=True)

    def changes(self, later: "Snapshot") -> dict[str, str]:
        """Return the paths that differ in a later snapshot, ignoring the tensors' values."""
        old, new = self.manifest, later.manifest
        paths = [path for path, *_ in structure_mismatches(old, new)]
        paths += self.tensors.keys() ^ later.tensors.keys()
        paths += (
            path
            for path in old.floats | new.floats
            if repr(old.floats.get(path)) != repr(new.floats.get(path))
        )
        return dict.fromkeys(paths, "changed in the source")


def manifest_with_digests(manifest: Manifest, tensors: Mapping[str, torch.Tensor]) -> Manifest:
    """Return the manifest with the current digests of its tensors."""
    return with_digests(manifest, crc.digests({p: tensors[p] for p in unique_tensors(manifest)}))


def describe_source(state: State) -> Manifest:
    """Return all that a target needs to know of its source, apart from the digests."""
    manifest = build_manifest(state, SCALARS)
    return replace(manifest, caches=roles.caches(state), unportable=roles.unportable(state))


def for_other_processes(manifest: Manifest) -> str:
    """Return a manifest's JSON with hashes for its strings, which may be secret."""
    scalars = {p: conceal(x) if isinstance(x, str) else x for p, x in manifest.scalars.items()}
    return replace(manifest, scalars=scalars).to_json()


def conceal(text: str) -> str:
    return CONCEALED + hashlib.sha256(text.encode()).hexdigest()[:16]


@gc_paused()
def build_manifest(state: State, scalars: tuple[type, ...] = ()) -> Manifest:
    """Return a manifest without digests. It has the nearest scalars of the given types that fit."""
    found, room = {}, _SCALAR_CHARACTERS
    if scalars:
        for path, node in state.scalars(scalars):
            value = _to_json_scalar(node.value)
            room -= len(path) + len(str(value))
            if room < 0:
                break
            found[path] = value
    return Manifest(
        tensors=dict(_tensor_infos(state)),
        forms=state.forms,
        aliases=state.aliases(),
        floats={path: format_number(node.value) for path, node in state.floats.items()},
        scalars=found,
        has_all_scalars=room >= 0 and scalars == SCALARS,
        opaque=tuple(state.opaque),
    )


def _tensor_infos(state: State) -> Iterator[tuple[str, TensorInfo]]:
    tensors = {path: entry.tensor for path, entry in state.entries.items()}
    present = {path for path, tensor in tensors.items() if has_data(tensor)}
    views = {
        path: View.of(tensor)
        for path, tensor in tensors.items()
        if path in present and tensor.numel() and not tensor.is_mkldnn
    }
    firsts: dict[View, str] = {}
    for path, view in views.items():
        firsts.setdefault(view, path)
    blocks = (block for block in group_overlapping(firsts, lambda view: view) if len(block) > 1)
    order = {view: index for index, view in enumerate(firsts)}  # addresses differ between runs
    overlaps = {
        view: (number, view.start - block[0].start)
        for number, block in enumerate(sorted(blocks, key=lambda block: order[block[0]]))
        for view in block
    }
    for path, tensor in tensors.items():
        first, overlap = path, None
        if path in views:
            first, overlap = firsts[views[path]], overlaps.get(views[path])
        yield (
            path,
            TensorInfo(
                dtype_name(tensor.dtype),
                tuple(tensor.shape),
                row_major_strides(tensor.shape) if tensor.is_mkldnn else tensor.stride(),
                has_data=path in present,
                alias_of=None if first == path else first,
                overlap=overlap,
            ),
        )


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, dtype=torch.uint8, device="meta").stride()


def _to_json_scalar(value: Any) -> bool | int | str:
    """Convert a scalar for JSON, without running a subclass's code. Long text is truncated."""
    if issubclass(type(value), np.generic):
        value = value.item()
    if type(value) is bool:
        return value
    if issubclass(type(value), int):
        if int.bit_length(value) < 64:
            return int.__int__(value)
        value = hex(int.__int__(value))
    if issubclass(type(value), bytes):
        data = memoryview(value)
        start = repr(bytes(data[:_MAX_TEXT_BYTES]))
    else:
        data = memoryview(str.encode(value, errors="backslashreplace"))
        start = bytes(data[:_MAX_TEXT_BYTES]).decode(errors="ignore")
    if len(data) <= _MAX_TEXT_BYTES:
        return start
    return f"{start}... (digest {crc.to_hex(crc.buffers_crc([data]))})"
