"""Where two models, files or manifests differ, and by how much."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch

from tensor_registry._errors import RegistryError
from tensor_registry._files.checkpoint import Checkpoint, opened
from tensor_registry._introspect import is_a
from tensor_registry._metadata.manifest import (
    Manifest,
    first_path,
    is_same_number,
    mismatches,
    numbers,
)
from tensor_registry._metadata.pruning import without
from tensor_registry._registry import Registry, scan
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._tensors.chunks import as_bytes, dense, memory, pieces
from tensor_registry._tensors.parts import as_bits
from tensor_registry._transfer.target import OPAQUE

_PIECE_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Difference:
    """How one path differs. The figures are None unless both sides have values of one shape."""

    kind: Literal["structure", "values", "float", "scalar"]
    """A scalar is an integer, a flag or a string, which no copy changes."""
    a: str
    b: str
    largest: float | None = None
    """The largest absolute difference. It is NaN where only one side has a NaN."""
    relative: float | None = None
    """The norm of the difference, over the larger of the two sides' norms."""
    changed: int | None = None
    elements: int | None = None

    def __str__(self) -> str:
        if self.changed is None:
            return f"{self.a} against {self.b}"
        figures = f"{self.changed:,} of {self.elements:,} elements differ"
        if self.largest is not None:
            figures += f", by up to {self.largest:.3g} ({self.relative:.3g} of the norm)"
        return figures if self.kind == "values" else f"{self.a} against {self.b}; {figures}"


class _Side(NamedTuple):
    manifest: Manifest
    values: Callable[[str], Iterator[torch.Tensor]] | None = None


def diff(a: object, b: object, *, exclude: Patterns = ()) -> dict[str, Difference]:
    """The paths at which `a` and `b` differ. It is empty when they are equal, bit for bit.

    Each side is a model, a `Registry`, a `Manifest`, or the path of a safetensors file, a folder of
    them, their index or a manifest. Strides, devices and ties between tensors are not compared.

    Raises:
        RegistryError: A file is damaged, or some state cannot be read.
    """
    exclusion = Exclusion(exclude)
    with ExitStack() as stack:
        a, b = (_opened(side, stack) for side in (a, b))
        ours, theirs = _side(_named_like(b, a), exclusion), _side(_named_like(a, b), exclusion)
        if opaque := ours.manifest.opaque + theirs.manifest.opaque:
            raise RegistryError("some state cannot be compared.", dict.fromkeys(opaque, OPAQUE))
        found = dict(_tensors(ours, theirs))
    if ours.manifest.is_complete and theirs.manifest.is_complete:
        for path, difference in _numbers(ours.manifest, theirs.manifest):
            found.setdefault(path, difference)
    return found


def _opened(side: Any, stack: ExitStack) -> object:
    return stack.enter_context(opened(side)) if is_a(side, (str, os.PathLike)) else side


def _named_like(other: object, side: Any) -> object:
    """Beside an ordinary checkpoint, a state dict's paths are its keys, without brackets."""
    manifest = other.manifest if type(other) is Checkpoint else other
    is_ordinary = type(manifest) is Manifest and not manifest.is_complete
    if is_ordinary and is_a(side, dict) and all(type(key) is str for key in side):
        return SimpleNamespace(**side)
    return side


def _side(side: object, exclusion: Exclusion) -> _Side:
    if type(side) is Manifest:
        return _Side(without(side, exclusion))
    if type(side) is Checkpoint:
        return _Side(without(side.verified(), exclusion), partial(_stored_values, side))
    registry = side if type(side) is Registry else scan(side, exclude=exclusion.patterns)
    return _Side(without(registry.manifest(), exclusion), partial(_live_values, registry))


def _live_values(registry: Registry, path: str) -> Iterator[torch.Tensor]:
    for piece in pieces(dense(registry[path].detach()), _PIECE_ELEMENTS):
        yield piece.resolve_conj().resolve_neg().cpu()


def _stored_values(checkpoint: Checkpoint, path: str) -> Iterator[torch.Tensor]:
    info, cursor = checkpoint.manifest.tensors[path], checkpoint.cursor(path)
    for outline in pieces(torch.empty(info.shape, device="meta"), _PIECE_ELEMENTS):
        piece = torch.empty(outline.shape, dtype=info.torch_dtype, device="cpu")
        cursor.read_into(memory(piece))
        yield piece


def _tensors(a: _Side, b: _Side) -> Iterator[tuple[str, Difference]]:
    unlike = {path: (left, right) for path, left, right in mismatches(a.manifest, b.manifest)}
    for side, other in (a, b), (b, a):
        if not other.manifest.is_complete:
            for path in _tied_to(other.manifest, side.manifest):
                unlike.pop(path, None)
    for path, ours in a.manifest.tensors.items():
        theirs = b.manifest.tensors.get(path)
        if theirs is None or ours.shape != theirs.shape or not (ours.has_data and theirs.has_data):
            continue
        if path in unlike:
            yield path, _measure(Difference("structure", *unlike.pop(path)), path, a, b)
        elif ours.digest is None or theirs.digest is None:
            raise RegistryError(f"a manifest has no digest for {path}, so it cannot be compared.")
        elif ours.digest != theirs.digest:
            yield path, _measure(Difference("values", ours.digest, theirs.digest), path, a, b)
    for path, sides in unlike.items():
        yield path, Difference("structure", *sides)


def _tied_to(ordinary: Manifest, manifest: Manifest) -> Iterator[str]:
    """The paths that an ordinary checkpoint leaves out because it has them under another name."""
    kept = {first_path(manifest, path) for path in ordinary.tensors if path in manifest.tensors}
    for path in manifest.tensors.keys() - ordinary.tensors.keys():
        if first_path(manifest, path) in kept:
            yield path


def _measure(found: Difference, path: str, a: _Side, b: _Side) -> Difference:
    if a.values is None or b.values is None:
        return found
    changed = elements = 0
    largest, norms, has_figures = torch.zeros((), device="cpu"), [0.0, 0.0, 0.0], True
    values = a.values(first_path(a.manifest, path)), b.values(first_path(b.manifest, path))
    for ours, theirs in zip(*values, strict=True):
        elements += ours.numel()
        try:
            x, y = _widen(ours), _widen(theirs)
        except (RuntimeError, NotImplementedError):  # a packed dtype, which torch cannot convert
            if ours.dtype != theirs.dtype:
                return found
            changed, has_figures = changed + int(_bits_differ(ours, theirs).sum()), False
            continue
        is_same = (x == y) | (x.isnan() & y.isnan())
        differs = _bits_differ(ours, theirs) if ours.dtype == theirs.dtype else ~is_same
        changed += int(differs.sum())
        gap = (x - y).abs().masked_fill(is_same, 0)
        largest = torch.maximum(largest, gap.max())
        finite = (side.abs().nan_to_num(0, 0, 0) for side in (x, y))
        norms = [math.hypot(n, float(t.norm())) for n, t in zip(norms, (gap, *finite), strict=True)]
    if has_figures:
        found = replace(found, largest=float(largest), relative=norms[0] / (max(norms[1:]) or 1))
    return replace(found, changed=changed, elements=elements)


def _widen(piece: torch.Tensor) -> torch.Tensor:
    return piece.to(torch.complex128 if piece.is_complex() else torch.float64).flatten()


def _bits_differ(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    x, y = (as_bytes(as_bits(piece).contiguous()) for piece in (a, b))
    return (x != y).view(a.numel(), -1).any(1)


def _numbers(a: Manifest, b: Manifest) -> Iterator[tuple[str, Difference]]:
    ours, theirs = a.scalars | numbers(a), b.scalars | numbers(b)
    for path in ours | theirs:
        x, y = ours.get(path), theirs.get(path)
        shown = ["nothing" if value is None else repr(value) for value in (x, y)]
        if path in a.floats or path in b.floats:
            if x is None or y is None or isinstance(x, str) or isinstance(y, str):
                yield path, Difference("float", shown[0], shown[1])
            elif not is_same_number(x, y):
                gap = math.hypot((z := complex(x) - complex(y)).real, z.imag)
                yield path, Difference("float", shown[0], shown[1], gap)
        elif shown[0] != shown[1]:
            is_unknown = (x is None and not a.has_all_scalars) or (
                y is None and not b.has_all_scalars
            )
            if not is_unknown:
                yield path, Difference("scalar", shown[0], shown[1])
