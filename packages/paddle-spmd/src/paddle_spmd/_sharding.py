"""Meshes, and how a tensor lies on one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from numbers import Integral
from typing import Self

Shape = tuple[int, ...]
"""-1 is a size that is not yet known."""

Spec = Sequence[str | Sequence[str] | None]
"""For each dimension: the mesh axis that cuts it, several (outermost first), or None."""


class Reduction(StrEnum):
    SUM = "SUM"
    MAX = "MAX"
    MIN = "MIN"
    PRODUCT = "PRODUCT"
    AVG = "AVG"
    ANY = "ANY"
    ALL = "ALL"


class Mesh(Mapping[str, int]):
    """A grid of devices with named axes, such as `Mesh(dp=2, mp=4)`. Immutable and hashable."""

    def __init__(self, /, **sizes: int) -> None:
        for axis, size in sizes.items():
            if not isinstance(size, Integral) or size < 1:
                raise ValueError(f"mesh axis {axis!r} needs a whole size from 1 up, not {size!r}")
        self._sizes = sizes

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{axis}={size}' for axis, size in self.items())})"


@dataclass(frozen=True)
class Sharding:
    """How a tensor lies on a mesh. Along every axis that is not named here, it is replicated."""

    dims: tuple[tuple[str, ...], ...]
    """The axes that cut each dimension, one after another, into chunks of the ceiling size."""
    partial: frozenset[tuple[str, Reduction]] = frozenset()
    """The axes along which the devices hold terms that are still to be reduced, and how."""

    @classmethod
    def of(cls, spec: Spec) -> Self:
        """From a spec such as `("dp", None)`."""
        if isinstance(spec, str) or not isinstance(spec, Sequence):
            raise ValueError(f"expected an entry for each dimension, as ('dp', None), not {spec!r}")
        return cls(tuple(map(_axes, spec)))

    @classmethod
    def replicated(cls, ndim: int) -> Self:
        return cls(((),) * ndim)

    def check(self, shape: Shape, mesh: Mesh) -> None:
        """Raise ValueError unless a tensor of `shape` can lie so on `mesh`."""
        if len(self.dims) != len(shape):
            raise ValueError(
                f"shape {list(shape)} has {len(shape)} dimensions, and its sharding {self} has "
                f"{len(self.dims)}"
            )
        axes = [axis for dim in self.dims for axis in dim] + [axis for axis, _ in self.partial]
        for axis in axes:
            if axis not in mesh:
                raise ValueError(f"{mesh} has no axis {axis!r}")
            if axes.count(axis) > 1:
                raise ValueError(f"sharding {self} uses the mesh axis {axis!r} twice")

    def local_shape(self, shape: Shape, mesh: Mesh) -> Shape:
        """The shape of the first shard, which is the largest."""
        sizes = list(shape)
        for dim, axes in enumerate(self.dims):
            for axis in axes:
                sizes[dim] = -(-sizes[dim] // mesh[axis])
        return tuple(sizes)

    def __str__(self) -> str:
        dims = ", ".join("*".join(axes) or "-" for axes in self.dims)
        terms = (f" + partial {kind.lower()} on {axis}" for axis, kind in sorted(self.partial))
        return f"[{dims}]{''.join(terms)}"


def _axes(entry: object) -> tuple[str, ...]:
    axes = () if entry is None else (entry,) if isinstance(entry, str) else entry
    if not isinstance(axes, Iterable) or not all(isinstance(axis, str) for axis in axes):
        raise ValueError(f"expected a mesh axis's name, several or None, not {entry!r}")
    return tuple(axes)
