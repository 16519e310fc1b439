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
from tensor_registry._files.checkpoint import Checkpoint, open_checkpoint
from tensor_registry._introspect import safe_isinstance
from tensor_registry._metadata.manifest import (
    Manifest,
    first_path,
    is_same_number,
    parse_floats,
    structure_mismatches,
)
from tensor_registry._metadata.pruning import apply_exclusion
from tensor_registry._registry import Registry, scan
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._tensors.chunks import as_bytes, as_memoryview, iter_chunks, to_strided
from tensor_registry._tensors.parts import as_bits
from tensor_registry._transfer.target import OPAQUE

_CHUNK_ELEMENTS = 1 << 17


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
        a, b = (_open_if_path(side, stack) for side in (a, b))
        left, right = (
            _make_side(_as_attributes_if_state_dict(b, a), exclusion),
            _make_side(_as_attributes_if_state_dict(a, b), exclusion),
        )
        if opaque := left.manifest.opaque + right.manifest.opaque:
            raise RegistryError("some state cannot be compared.", dict.fromkeys(opaque, OPAQUE))
        found = dict(_tensor_differences(left, right))
    if left.manifest.is_complete and right.manifest.is_complete:
        for path, difference in _number_differences(left.manifest, right.manifest):
            found.setdefault(path, difference)
    return found


def _open_if_path(side: Any, stack: ExitStack) -> object:
    return (
        stack.enter_context(open_checkpoint(side))
        if safe_isinstance(side, (str, os.PathLike))
        else side
    )


def _as_attributes_if_state_dict(other: object, side: Any) -> object:
    """Beside an ordinary checkpoint, a state dict's paths are its keys, without brackets."""
    manifest = other.manifest if type(other) is Checkpoint else other
    is_ordinary = type(manifest) is Manifest and not manifest.is_complete
    if is_ordinary and safe_isinstance(side, dict) and all(type(key) is str for key in side):
        return SimpleNamespace(**side)
    return side


def _make_side(side: object, exclusion: Exclusion) -> _Side:
    if type(side) is Manifest:
        return _Side(apply_exclusion(side, exclusion))
    if type(side) is Checkpoint:
        return _Side(apply_exclusion(side.verified(), exclusion), partial(_stored_values, side))
    registry = side if type(side) is Registry else scan(side, exclude=exclusion.patterns)
    return _Side(apply_exclusion(registry.manifest(), exclusion), partial(_live_values, registry))


def _live_values(registry: Registry, path: str) -> Iterator[torch.Tensor]:
    for chunk in iter_chunks(to_strided(registry[path].detach()), _CHUNK_ELEMENTS):
        yield chunk.resolve_conj().resolve_neg().cpu()


def _stored_values(checkpoint: Checkpoint, path: str) -> Iterator[torch.Tensor]:
    info, cursor = checkpoint.manifest.tensors[path], checkpoint.cursor(path)
    for meta_chunk in iter_chunks(torch.empty(info.shape, device="meta"), _CHUNK_ELEMENTS):
        chunk = torch.empty(meta_chunk.shape, dtype=info.torch_dtype, device="cpu")
        cursor.read_into(as_memoryview(chunk))
        yield chunk


def _tensor_differences(a: _Side, b: _Side) -> Iterator[tuple[str, Difference]]:
    mismatched = {
        path: (in_a, in_b) for path, in_a, in_b in structure_mismatches(a.manifest, b.manifest)
    }
    for side, other in (a, b), (b, a):
        if not other.manifest.is_complete:
            for path in _omitted_ties(other.manifest, side.manifest):
                mismatched.pop(path, None)
    for path, left in a.manifest.tensors.items():
        right = b.manifest.tensors.get(path)
        if right is None or left.shape != right.shape or not (left.has_data and right.has_data):
            continue
        if path in mismatched:
            yield path, _measure(Difference("structure", *mismatched.pop(path)), path, a, b)
        elif left.digest is None or right.digest is None:
            raise RegistryError(f"a manifest has no digest for {path}, so it cannot be compared.")
        elif left.digest != right.digest:
            yield path, _measure(Difference("values", left.digest, right.digest), path, a, b)
    for path, sides in mismatched.items():
        yield path, Difference("structure", *sides)


def _omitted_ties(ordinary: Manifest, manifest: Manifest) -> Iterator[str]:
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
    for left, right in zip(*values, strict=True):
        elements += left.numel()
        try:
            x, y = _widen(left), _widen(right)
        except (RuntimeError, NotImplementedError):  # a packed dtype, which torch cannot convert
            if left.dtype != right.dtype:
                return found
            changed, has_figures = changed + int(_bits_differ(left, right).sum()), False
            continue
        is_same = (x == y) | (x.isnan() & y.isnan())
        differs = _bits_differ(left, right) if left.dtype == right.dtype else ~is_same
        changed += int(differs.sum())
        gap = (x - y).abs().masked_fill(is_same, 0)
        largest = torch.maximum(largest, gap.max())
        finite = (side.abs().nan_to_num(0, 0, 0) for side in (x, y))
        norms = [math.hypot(n, float(t.norm())) for n, t in zip(norms, (gap, *finite), strict=True)]
    if has_figures:
        found = replace(found, largest=float(largest), relative=norms[0] / (max(norms[1:]) or 1))
    return replace(found, changed=changed, elements=elements)


def _widen(chunk: torch.Tensor) -> torch.Tensor:
    return chunk.to(torch.complex128 if chunk.is_complex() else torch.float64).flatten()


def _bits_differ(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    x, y = (as_bytes(as_bits(chunk).contiguous()) for chunk in (a, b))
    return (x != y).view(a.numel(), -1).any(1)


def _number_differences(a: Manifest, b: Manifest) -> Iterator[tuple[str, Difference]]:
    left, right = a.scalars | parse_floats(a), b.scalars | parse_floats(b)
    for path in left | right:
        x, y = left.get(path), right.get(path)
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
