"""The language in which an op is described once, for every kind of inference."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from paddle_spmd._sharding import Reduction

Factor = int | str
"""An index of the computation, like a letter of an einsum."""

Dim = Factor | tuple[Factor, ...]
"""A factor, or a product of factors with the outermost first."""

WHOLE: Dim = ()
"""A dimension that follows no factor, and so is never cut."""

ABSENT: Sequence[Dim] = range(0)
"""The dimensions of an optional output that is not there. Unlike a scalar, it is never partial."""


@dataclass(frozen=True)
class Description:
    """Cutting a factor cuts every dimension that has it, and the op then runs shard by shard.

    A matrix product is `Description(["mk", "kn"], ["mn"], reduced={"k": Reduction.SUM})`.
    """

    inputs: Sequence[Sequence[Dim]]
    """The dimensions of each input. A list of tensors has an entry for each."""
    outputs: Sequence[Sequence[Dim]]
    reduced: Mapping[Factor, Reduction] = field(default_factory=dict)
    """Cutting one of these leaves partial each output that lacks it."""
    whole: Collection[Factor] = ()
    """Factors that the op looks across, so that they cannot be cut."""
    even: Mapping[Factor, int] = field(default_factory=dict)
    """Factors that can be cut only into equal parts, with their sizes. A factor of a product can
    be cut only if it is listed here, and those outside it are cut down to size 1."""
    linear: Sequence[Collection[int]] = ()
    """Groups of inputs. A partial sum or mean that a whole group has can pass through the op."""
    copies: bool = False
    """The outputs' elements are copies of the linear inputs', so any partial value can pass."""
    added: Collection[int] = ()
    """Inputs that are added to a reduced result, as a bias is, and so are partial when it is."""
    exchanged: Collection[Factor] = ()
    """Factors across which the kernel itself communicates. Outputs that lack them are complete."""
    shunned: Collection[Factor] = ()
    """Factors that could be cut, but that Paddle's rule keeps whole."""


def factors_of(dim: Dim) -> tuple[Factor, ...]:
    return dim if isinstance(dim, tuple) else (dim,)
