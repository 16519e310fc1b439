"""Random examples that can be shrunk: each is a function of a list of small whole numbers."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np

from paddle_spmd._sharding import Mesh, Reduction, Shape, Sharding
from paddle_spmd._simulator import Array

Item = TypeVar("Item")

# Simplest first. They divide by 2, 3, 4 and 6 devices, or leave short and empty shards.
_SIZES = 2, 3, 4, 1, 6, 5, 7, 8, 12, 12
_MESHES = Mesh(a=2), Mesh(a=3), Mesh(a=2, b=2), Mesh(a=2, b=3), Mesh(a=3, b=2), Mesh(a=2, b=2, c=2)
_MAX_TRIES = 600
_RESTARTS = 40


class Draw:
    """The source of an example's choices. Earlier options and smaller numbers are simpler."""

    def __init__(self, seed: object, replay: Sequence[int] | None = None) -> None:
        self.choices: list[int] = []
        self._random = random.Random(str(seed))
        self.rng = np.random.default_rng(self._random.getrandbits(32))
        """For tensors' contents, which are not shrunk."""
        self._replay = None if replay is None else iter(replay)

    def choice(self, options: Sequence[Item]) -> Item:
        if self._replay is None:
            index = self._random.randrange(len(options))
        else:
            index = min(next(self._replay, 0), len(options) - 1)
        self.choices.append(index)
        return options[index]

    def integer(self, least: int, most: int) -> int:
        return self.choice(range(least, most + 1))

    def flag(self) -> bool:
        return self.choice([False, True])

    def size(self) -> int:
        return self.choice(_SIZES)

    def shape(self, least: int = 1, most: int = 3) -> Shape:
        """With from `least` to `most` dimensions."""
        return tuple(self.size() for _ in range(self.integer(least, most)))

    def axis(self, ndim: int) -> int:
        """Counted from either end."""
        return self.integer(0, ndim - 1) - ndim * self.flag()

    def axes(self, ndim: int) -> list[int]:
        """Some distinct axes, in order."""
        return [dim - ndim * self.flag() for dim in range(ndim) if self.flag()]

    def order(self, items: Sequence[Item]) -> list[Item]:
        left = list(items)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in items]

    def floats(self, shape: Sequence[int]) -> Array:
        """Values of either sign that are short to print, and none of them zero."""
        signs = self.rng.choice([-1.0, 1.0], tuple(shape))
        return np.asarray(self.rng.integers(1, 33, tuple(shape)) * signs / 8)

    def indices(self, shape: Sequence[int], size: int) -> Array:
        """Positions in a dimension of this size."""
        return np.asarray(self.rng.integers(0, size, tuple(shape)))

    def mesh(self) -> Mesh:
        return self.choice(_MESHES)

    def sharding(self, array: Array | None, mesh: Mesh, kinds: Sequence[Reduction]) -> Sharding:
        """Each mesh axis replicates, cuts some dimension, or holds a partial value of `kinds`."""
        if array is None:
            return Sharding(())
        dims: list[tuple[str, ...]] = [()] * array.ndim
        partial = set()
        kind = self.choice(kinds) if kinds and array.dtype.kind == "f" else None
        for axis in self.order(list(mesh)):
            role = self.integer(-1, array.ndim - (kind is None))
            if kind and role == array.ndim:
                partial.add((axis, kind))
            elif role >= 0:
                dims[role] += (axis,)
        return Sharding(tuple(dims), frozenset(partial))


def shrink(attempt: Callable[[Draw], Item | None], seed: object) -> Item | None:
    """The simplest failure that can be reached from the one at `seed`. None is a success."""
    draw = Draw(seed)
    failure, choices, tries = attempt(draw), draw.choices, _MAX_TRIES
    improved = failure is not None
    while improved:
        improved = False
        for candidate in chain(_simpler(choices), _restarted(choices)):
            if (tries := tries - 1) < 0:
                break
            draw = Draw(seed, candidate)
            found = attempt(draw)
            if found is not None and (len(draw.choices), draw.choices) < (len(choices), choices):
                failure, choices, improved = found, draw.choices, True
                break
    return failure


def _simpler(choices: list[int]) -> Iterator[list[int]]:
    """One choice is lowered, perhaps without a few that it called for."""
    for position, choice in enumerate(choices):
        for lower in sorted({0, choice // 2, choice - 1} - {choice, -1}):
            for dropped in range(3 if lower == choice - 1 else 1):
                yield [*choices[:position], lower, *choices[position + 1 + dropped :]]


def _restarted(choices: list[int]) -> Iterator[list[int]]:
    """The first choice is the mesh. A simpler one needs new shardings, which are the last ones."""
    rng = random.Random(0)
    for _ in range(_RESTARTS if any(choices[:1]) else 0):
        kept = choices[1 : rng.randint(1, len(choices))]
        yield [rng.randrange(choices[0]), *kept, *rng.choices([0, 0, 0, 1, 1, 2], k=len(choices))]
