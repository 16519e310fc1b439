"""`Difference`, and the statistics of two tensors that differ."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import torch

from tensor_registry._tensors.chunks import as_bytes
from tensor_registry._tensors.parts import as_bits

CHUNK_ELEMENTS = 1 << 17

Pairs = Iterable[tuple[torch.Tensor, torch.Tensor]]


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


class Totals(NamedTuple):
    """The statistics of a tensor, or of a shard of one."""

    changed: int
    elements: int
    largest: float | None
    """None for a dtype that torch cannot convert."""
    norms: tuple[float, ...]
    """The norms of the difference and of each side."""

    @classmethod
    def join(cls, shards: Collection["Totals"]) -> "Totals":
        sizes = [shard.largest for shard in shards if shard.largest is not None]
        largest = math.nan if any(map(math.isnan, sizes)) else max(sizes, default=None)
        norms = tuple(
            math.hypot(*column) for column in zip(*(x.norms for x in shards), strict=True)
        )
        return cls(sum(x.changed for x in shards), sum(x.elements for x in shards), largest, norms)

    def describe(self, found: Difference) -> Difference:
        if self.largest is not None:
            gap, *sides = self.norms
            found = replace(found, largest=self.largest, relative=gap / (max(sides) or 1))
        return replace(found, changed=self.changed, elements=self.elements)


def measure(chunks: Callable[[], Pairs]) -> Totals | None:
    """Compare two sides' chunks. Return None if their dtypes cannot be compared."""
    with suppress(torch.OutOfMemoryError):
        return _totals(_on_one_device(chunks(), may_use_gpu=True))
    return _totals(_on_one_device(chunks(), may_use_gpu=False))


def _on_one_device(
    pairs: Pairs, *, may_use_gpu: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The device is a GPU only if both sides are on GPUs."""
    for left, right in pairs:
        device = left.device if may_use_gpu and left.is_cuda and right.is_cuda else "cpu"
        x, y = (chunk.resolve_conj().resolve_neg().to(device) for chunk in (left, right))
        yield x, y


def _totals(pairs: Pairs) -> Totals | None:
    """The totals stay on the chunks' device, so the host waits for it only at the end."""
    changed: torch.Tensor | int = 0
    elements, largest, norms = 0, None, None
    for left, right in pairs:
        elements += left.numel()
        if _is_packed(left.dtype) or _is_packed(right.dtype):
            if left.dtype != right.dtype:
                return None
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
        return Totals(int(changed), elements, float(largest), tuple(norms.tolist()))
    return Totals(int(changed), elements, None if elements else 0.0, (0.0, 0.0, 0.0))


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
