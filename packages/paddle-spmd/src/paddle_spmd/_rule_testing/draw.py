"""Random test cases that can be shrunk, because each is a function of a list of small integers."""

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
    """The source of random choices for a test case. `verify_rule` passes one to `example`.

    Make every choice through it, so that a failing case can be shrunk. Shrinking prefers earlier
    options and smaller numbers.

    Args:
        seed: Any object. Seeds that print the same make the same choices.
        replay: Recorded `choices` to repeat, in place of random ones.

    Attributes:
        choices: The index of each option that has been chosen so far.
        rng: A NumPy generator for the contents of tensors, which are not shrunk.

    Example:
        ```python
        from paddle_spmd.rules import Draw

        def example(draw):
            x = draw.floats(draw.shape(2, 2))
            return [x, draw.axis(x.ndim)]

        x, axis = example(Draw(seed=0))
        print(x.ndim, -2 <= axis < 2)  # 2 True
        ```
    """

    def __init__(self, seed: object, replay: Sequence[int] | None = None) -> None:
        self.choices: list[int] = []
        self._random = random.Random(str(seed))
        self.rng = np.random.default_rng(self._random.getrandbits(32))
        self._replay = None if replay is None else iter(replay)

    def choice(self, options: Sequence[Item]) -> Item:
        """Choose one of several options.

        Args:
            options: The options, with the simplest first.

        Returns:
            The chosen option.
        """
        if self._replay is None:
            index = self._random.randrange(len(options))
        else:
            index = min(next(self._replay, 0), len(options) - 1)
        self.choices.append(index)
        return options[index]

    def integer(self, least: int, most: int) -> int:
        """Choose an integer.

        Args:
            least: The smallest possible result.
            most: The largest possible result.

        Returns:
            The integer.
        """
        return self.choice(range(least, most + 1))

    def flag(self) -> bool:
        """Choose a boolean.

        Returns:
            False or True.
        """
        return self.choice([False, True])

    def size(self) -> int:
        """Choose the size of a dimension.

        Returns:
            A size from 1 to 12. Some sizes shard evenly, and others leave short or empty shards.
        """
        return self.choice(_SIZES)

    def shape(self, least: int = 1, most: int = 3) -> Shape:
        """Choose a shape.

        Args:
            least: The smallest number of dimensions.
            most: The largest number of dimensions.

        Returns:
            The shape.
        """
        return tuple(self.size() for _ in range(self.integer(least, most)))

    def axis(self, ndim: int) -> int:
        """Choose an axis of a tensor.

        Args:
            ndim: The tensor's number of dimensions.

        Returns:
            The axis, which may be negative.
        """
        dim = self.integer(0, ndim - 1)
        return dim - ndim if self.flag() else dim

    def axes(self, ndim: int) -> list[int]:
        """Choose some distinct axes of a tensor.

        Args:
            ndim: The tensor's number of dimensions.

        Returns:
            Any number of axes, in the order of the dimensions. Each may be negative.
        """
        return [dim - ndim if self.flag() else dim for dim in range(ndim) if self.flag()]

    def order(self, items: Sequence[Item]) -> list[Item]:
        """Choose a permutation.

        Args:
            items: The items to order.

        Returns:
            A new list of the same items.
        """
        left = list(items)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in items]

    def floats(self, shape: Sequence[int]) -> Array:
        """Make an array of random floats.

        Args:
            shape: The array's shape.

        Returns:
            Non-zero multiples of 1/8, of either sign, which are short to print.
        """
        signs = self.rng.choice([-1.0, 1.0], tuple(shape))
        return np.asarray(self.rng.integers(1, 33, tuple(shape)) * signs / 8)

    def indices(self, shape: Sequence[int], size: int) -> Array:
        """Make an array of random indices.

        Args:
            shape: The array's shape.
            size: The size of the dimension that is indexed.

        Returns:
            Integers from 0 to `size - 1`.
        """
        return np.asarray(self.rng.integers(0, size, tuple(shape)))

    def mesh(self) -> Mesh:
        """Choose a mesh.

        Returns:
            A mesh of one to three axes, and at most 8 devices.
        """
        return self.choice(_MESHES)

    def sharding(self, array: Array | None, mesh: Mesh, kinds: Sequence[Reduction]) -> Sharding:
        """Choose a sharding, in which each mesh axis replicates, shards a dimension or is partial.

        Args:
            array: The tensor, or None if it is absent.
            mesh: The devices.
            kinds: The reductions that a partial value may have. Only floating tensors are made
                partial.

        Returns:
            The sharding.
        """
        if array is None:
            return Sharding(())
        dims: list[tuple[str, ...]] = [()] * array.ndim
        partial = set()
        kind = self.choice(kinds) if kinds and array.dtype.kind == "f" else None
        # The role -1 is replicated, a dimension's index is sharded, and `ndim` is partial.
        last_role = array.ndim if kind else array.ndim - 1
        for axis in self.order(list(mesh)):
            role = self.integer(-1, last_role)
            if kind and role == array.ndim:
                partial.add((axis, kind))
            elif role >= 0:
                dims[role] += (axis,)
        return Sharding(tuple(dims), frozenset(partial))


def shrink(attempt: Callable[[Draw], Item | None], seed: object) -> Item | None:
    """Return the simplest failure that can be reached from the case at `seed`.

    `attempt` returns None for a case that passes, and so does this function.
    """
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
    """Yield the choices with one lowered, and perhaps without the next few that it led to."""
    for position, choice in enumerate(choices):
        for lower in sorted({0, choice // 2, choice - 1} - {choice, -1}):
            for dropped in range(3 if lower == choice - 1 else 1):
                yield [*choices[:position], lower, *choices[position + 1 + dropped :]]


def _restarted(choices: list[int]) -> Iterator[list[int]]:
    """Yield the choices with a simpler mesh, which is the first, and new shardings at the end."""
    if not choices or choices[0] == 0:
        return
    rng = random.Random(0)
    for _ in range(_RESTARTS):
        kept = choices[1 : rng.randint(1, len(choices))]
        yield [rng.randrange(choices[0]), *kept, *rng.choices([0, 0, 0, 1, 1, 2], k=len(choices))]
