"""Where two models, files or manifests differ, and by how much."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch

from tensor_registry import _private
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
    """How the two sides of a `diff` differ at one path.

    The tensor statistics are None unless both sides have values of the same shape. A manifest has
    no values.

    Attributes:
        kind: `"structure"` for presence, shape, dtype or sharing; `"values"` for a tensor's
            values; `"float"` for a Python or NumPy float; or `"scalar"` for an integer, a boolean
            or a string, which no copy changes.
        a: A description of the first side, such as its digest, its shape or its value.
        b: A description of the second side.
        largest: The largest absolute difference. It is NaN if only one side has a NaN somewhere.
        relative: The norm of the difference, divided by the larger of the two sides' norms.
        changed: The number of elements that differ.
        elements: The total number of elements.

    Example:
        ```python
        import torch
        import tensor_registry

        found = tensor_registry.diff([torch.tensor([1.0, 2.0])], [torch.tensor([1.0, 2.5])])["[0]"]
        print(found.kind, found.changed, found.largest)  # values 1 0.5
        ```
    """

    kind: Literal["structure", "values", "float", "scalar"]
    a: str
    b: str
    largest: float | None = None
    relative: float | None = None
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
    """One side of a comparison. `values` yields a tensor's chunks, and is None for a manifest."""

    manifest: Manifest
    values: Callable[[str], Iterator[torch.Tensor]] | None = None


def diff(a: object, b: object, *, exclude: Patterns = ()) -> dict[str, Difference]:
    """Compare two models, files or manifests bit for bit.

    Strides, devices and ties between tensors are not compared. If one side is an ordinary
    checkpoint, only tensors are compared, and the other side may be a state dict.

    Args:
        a: A model, a `Registry`, a `Manifest` or a path. A path names a safetensors file, a
            folder of shards, their index, or a manifest's JSON.
        b: The other side, of any of the same kinds.
        exclude: Patterns for the paths to ignore, as for `scan`.

    Returns:
        The difference at each path that has one. It is empty if the two sides are equal.

    Raises:
        RegistryError: A file is missing or damaged, some state cannot be read, or a manifest
            lacks a digest.

    Example:
        ```python
        import torch
        import tensor_registry

        a, b = {"w": torch.tensor([3.0, 4.0])}, {"w": torch.tensor([3.0, 3.0])}
        found = tensor_registry.diff(a, b)
        print(found["['w']"])  # 1 of 2 elements differ, by up to 1 (0.2 of the norm)
        ```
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
    """Beside an ordinary checkpoint, make a state dict's paths its keys, without brackets."""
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
    return iter_chunks(to_strided(registry[path].detach()), _CHUNK_ELEMENTS)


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
    """Yield the paths that an ordinary checkpoint omits because it has them under another name."""
    kept = {first_path(manifest, path) for path in ordinary.tensors if path in manifest.tensors}
    for path in manifest.tensors.keys() - ordinary.tensors.keys():
        if first_path(manifest, path) in kept:
            yield path


def _measure(found: Difference, path: str, a: _Side, b: _Side) -> Difference:
    """Add the statistics to a difference, if both sides have values."""
    if a.values is None or b.values is None:
        return found
    read_a = partial(a.values, first_path(a.manifest, path))
    read_b = partial(b.values, first_path(b.manifest, path))
    with suppress(torch.OutOfMemoryError):
        return _with_statistics(found, _pairs(read_a(), read_b(), may_use_gpu=True))
    return _with_statistics(found, _pairs(read_a(), read_b(), may_use_gpu=False))


def _pairs(
    a: Iterator[torch.Tensor], b: Iterator[torch.Tensor], *, may_use_gpu: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the two sides' chunks on one device, which is a GPU only if both are on GPUs."""
    for left, right in zip(a, b, strict=True):
        device = left.device if may_use_gpu and left.is_cuda and right.is_cuda else "cpu"
        x, y = (chunk.resolve_conj().resolve_neg().to(device) for chunk in (left, right))
        yield x, y


def _with_statistics(
    found: Difference, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]
) -> Difference:
    """The totals stay on the chunks' device, so the host waits for it only at the end."""
    changed: torch.Tensor | int = 0
    elements, largest, norms = 0, None, None
    for left, right in pairs:
        elements += left.numel()
        if _is_packed(left.dtype) or _is_packed(right.dtype):
            if left.dtype != right.dtype:
                return found
            changed = changed + _bits_differ(left, right).sum()
            continue
        x, y = _widen(left), _widen(right)
        is_same = (x == y) | (x.isnan() & y.isnan())
        differs = _bits_differ(left, right) if left.dtype == right.dtype else ~is_same
        changed = changed + differs.sum()
        gap = (x - y).abs().masked_fill(is_same, 0)
        largest = gap.max() if largest is None else largest.maximum(gap.max())
        latest = torch.stack([gap.norm(), _finite_norm(x), _finite_norm(y)])
        norms = latest if norms is None else norms.hypot(latest)
    if largest is not None and norms is not None:
        gap_norm, *side_norms = norms.tolist()
        found = replace(found, largest=float(largest), relative=gap_norm / (max(side_norms) or 1))
    elif not elements:
        found = replace(found, largest=0.0, relative=0.0)
    return replace(found, changed=int(changed), elements=elements)


@cache
def _is_packed(dtype: torch.dtype) -> bool:
    """Return whether torch cannot convert a dtype. A GPU's kernel would assert, and not raise."""
    try:
        _widen(torch.empty(1, dtype=dtype, device="cpu"))
    except RuntimeError:
        return True
    return False


def _finite_norm(chunk: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = chunk.abs().nan_to_num(nan=0, posinf=0, neginf=0).norm()
    return norm


def _widen(chunk: torch.Tensor) -> torch.Tensor:
    return chunk.to(torch.complex128 if chunk.is_complex() else torch.float64).flatten()


def _bits_differ(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    x, y = (as_bytes(as_bits(chunk).contiguous()) for chunk in (a, b))
    return (x != y).view(a.numel(), -1).any(1)


def _number_differences(a: Manifest, b: Manifest) -> Iterator[tuple[str, Difference]]:
    left, right = a.scalars | parse_floats(a), b.scalars | parse_floats(b)
    for path in left | right:
        x, y = left.get(path), right.get(path)
        x_text, y_text = ("nothing" if value is None else repr(value) for value in (x, y))
        if path in a.floats or path in b.floats:
            if x is None or y is None or isinstance(x, str) or isinstance(y, str):
                yield path, Difference("float", x_text, y_text)
            elif not is_same_number(x, y):
                gap = complex(x) - complex(y)
                largest = math.hypot(gap.real, gap.imag)  # `abs` would raise on overflow
                yield path, Difference("float", x_text, y_text, largest)
        elif x_text != y_text:
            omitted_from_a = x is None and not a.has_all_scalars
            omitted_from_b = y is None and not b.has_all_scalars
            owner, _, name = path.rpartition(".")
            was_dropped = None in (x, y) and name in _private.BUFFER_FLAGS and owner in a.tensors
            if not (omitted_from_a or omitted_from_b or was_dropped):
                yield path, Difference("scalar", x_text, y_text)
