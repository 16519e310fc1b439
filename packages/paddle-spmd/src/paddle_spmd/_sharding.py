"""Meshes, and how a tensor is placed on one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from itertools import product
from math import prod
from numbers import Integral

Shape = tuple[int, ...]
"""A tensor's sizes. -1 is a size that is not known yet."""

Axes = tuple[str, ...]
"""Names of mesh axes, outermost first."""

Device = tuple[int, ...]
"""A position along each axis of a mesh."""

Spec = Sequence[str | Sequence[str] | None]
"""For each dimension: the mesh axis that shards it, several (outermost first), or None."""


class Reduction(StrEnum):
    """How the devices' terms of a partial value combine into the full value.

    The members are in the order of Paddle's `ReduceType`.

    Attributes:
        SUM: The sum of the terms.
        MAX: Their maximum.
        MIN: Their minimum.
        PRODUCT: Their product.
        AVG: Their mean.
        ANY: Their logical or.
        ALL: Their logical and.
    """

    SUM = "SUM"
    MAX = "MAX"
    MIN = "MIN"
    PRODUCT = "PRODUCT"
    AVG = "AVG"
    ANY = "ANY"
    ALL = "ALL"


class Mesh(Mapping[str, int]):
    """A grid of devices with named axes, as an immutable mapping from each axis to its size.

    The order of the axes matters: ranks are numbered with the last axis varying fastest.

    Args:
        **sizes: The number of devices along each axis.

    Raises:
        ValueError: A size is not an integer of 1 or more.

    Example:
        ```python
        from paddle_spmd import Mesh

        mesh = Mesh(dp=2, mp=4)
        print(mesh["mp"], mesh.devices(["dp", "mp"]))  # 4 8
        ```
    """

    def __init__(self, /, **sizes: int) -> None:
        for axis, size in sizes.items():
            if not isinstance(size, Integral) or size < 1:
                raise ValueError(f"mesh axis {axis!r} needs a whole size from 1 up, not {size!r}")
        self._sizes = {axis: int(size) for axis, size in sizes.items()}
        self._key = tuple(self._sizes.items())

    def devices(self, axes: Iterable[str]) -> int:
        """Count the devices along some axes together.

        Args:
            axes: Names of axes. Pass the mesh itself to count all of its devices.

        Returns:
            The product of the axes' sizes.

        Raises:
            KeyError: The mesh has no such axis.
        """
        return prod(map(self._sizes.__getitem__, axes))

    def positions(self) -> list[Device]:
        """List every device, in the order of ranks.

        Returns:
            For each device, its index along each axis.
        """
        return list(product(*map(range, self.values())))

    def span(self, size: int, axes: Axes, indices: Iterable[int]) -> range:
        """Find the part of a sharded dimension that one device holds.

        Each axis in turn splits the dimension into chunks of the rounded-up size, as Paddle does.
        The last shards may therefore be short or empty.

        Args:
            size: The size of the dimension.
            axes: The mesh axes that shard it, outermost first.
            indices: The device's index along each of those axes.

        Returns:
            The positions in the device's shard.

        Example:
            ```python
            from paddle_spmd import Mesh

            print(Mesh(mp=4).span(10, ("mp",), [3]))  # range(9, 10)
            ```
        """
        span = range(size)
        for axis, index in zip(axes, indices, strict=True):
            chunk = -(-len(span) // self._sizes[axis])
            span = span[index * chunk :][:chunk]
        return span

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{axis}={size}' for axis, size in self.items())})"


@dataclass(frozen=True)
class Sharding:
    """How a tensor is placed on a mesh: sharded, partial or replicated along each mesh axis.

    The tensor is replicated along every mesh axis that the sharding does not name. Build one with
    `Sharding.of`.

    Example:
        ```python
        from paddle_spmd import Mesh, Sharding

        sharding = Sharding.of(("dp", None), partial={"mp": "SUM"})
        print(sharding)  # [dp, -] + partial sum on mp
        print(sharding.local_shape((8, 16), Mesh(dp=2, mp=4)))  # (4, 16)
        ```
    """

    dims: tuple[Axes, ...]
    """For each dimension, the mesh axes that shard it, outermost first."""
    partial: frozenset[tuple[str, Reduction]] = frozenset()
    """The mesh axes along which the devices hold unreduced terms, each with its reduction."""

    @classmethod
    def of(cls, spec: "Spec | Sharding", partial: Mapping[str, str] | None = None) -> "Sharding":
        """Build a sharding from a spec.

        Args:
            spec: For each dimension, a mesh axis, a sequence of axes, or None, as in `("dp",
                None)`. A `Sharding` is returned as it is, and `partial` is then ignored.
            partial: The pending reduction along each partial axis, as in `{"mp": "SUM"}`.

        Returns:
            The sharding.

        Raises:
            ValueError: The spec is malformed, or a reduction is unknown.
        """
        if isinstance(spec, Sharding):
            return spec
        if isinstance(spec, str) or not isinstance(spec, Sequence):
            raise ValueError(f"expected an entry for each dimension, as ('dp', None), not {spec!r}")
        terms = {(axis, Reduction(kind.upper())) for axis, kind in (partial or {}).items()}
        return cls(tuple(map(_axes, spec)), frozenset(terms))

    @staticmethod
    @cache
    def replicated(ndim: int) -> "Sharding":
        """Build the sharding of a tensor that every device holds in full.

        Args:
            ndim: The tensor's number of dimensions.

        Returns:
            A sharding that names no mesh axis.
        """
        return Sharding(((),) * ndim)

    @property
    def spec(self) -> tuple[str | Axes | None, ...]:
        """The sharded dimensions, in the form that `Sharding.of` takes."""
        return tuple(axes[0] if len(axes) == 1 else axes or None for axes in self.dims)

    @property
    def axes(self) -> list[str]:
        """The mesh axes along which the tensor is sharded or partial."""
        return [axis for dim in self.dims for axis in dim] + [axis for axis, _ in self.partial]

    def check(self, shape: Shape, mesh: Mesh) -> None:
        """Check that a tensor can have this sharding on a mesh.

        Args:
            shape: The tensor's full shape.
            mesh: The devices.

        Raises:
            ValueError: The numbers of dimensions differ, or an axis is unknown or is used twice.
        """
        if len(self.dims) != len(shape):
            raise ValueError(
                f"shape {list(shape)} has {len(shape)} dimensions, and its sharding {self} has "
                f"{len(self.dims)}"
            )
        axes = self.axes
        for axis in axes:
            if axis not in mesh:
                raise ValueError(f"{mesh} has no axis {axis!r}")
            if axes.count(axis) > 1:
                raise ValueError(f"sharding {self} uses the mesh axis {axis!r} twice")

    def local_shape(self, shape: Shape, mesh: Mesh) -> Shape:
        """Compute the shape of the first shard, which is the largest.

        Args:
            shape: The tensor's full shape.
            mesh: The devices.

        Returns:
            The shard's shape.
        """
        sizes = list(shape)
        for dim, axes in enumerate(self.dims):
            for axis in axes:
                sizes[dim] = -(-sizes[dim] // mesh[axis])
        return tuple(sizes)

    def box(self, shape: Shape, mesh: Mesh, device: Device) -> tuple[range, ...]:
        """Find the part of a tensor that one device holds.

        Args:
            shape: The tensor's full shape.
            mesh: The devices.
            device: The device's index along each mesh axis, as in `Mesh.positions`.

        Returns:
            The range of positions along each dimension.
        """
        at = dict(zip(mesh, device, strict=True))
        return tuple(
            mesh.span(size, axes, [at[axis] for axis in axes])
            for size, axes in zip(shape, self.dims, strict=True)
        )

    def __str__(self) -> str:
        dims = ", ".join("*".join(axes) or "-" for axes in self.dims)
        terms = (f" + partial {kind.lower()} on {axis}" for axis, kind in sorted(self.partial))
        return f"[{dims}]{''.join(terms)}"


def _axes(entry: object) -> Axes:
    if entry is None:
        return ()
    if isinstance(entry, str):
        return (entry,)
    if not isinstance(entry, Iterable) or not all(isinstance(axis, str) for axis in entry):
        raise ValueError(f"expected a mesh axis's name, several or None, not {entry!r}")
    return tuple(entry)
