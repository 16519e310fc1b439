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


@dataclass(frozen=True)
class Description:
    """Cutting a factor cuts every dimension that has it, and the op then runs shard by shard."""

    inputs: Sequence[Sequence[Dim]]
    outputs: Sequence[Sequence[Dim]]
    reduced: Mapping[Factor, Reduction] = field(default_factory=dict)
    """Factors that the outputs lack. Cutting one leaves the outputs partial."""
    whole: Collection[Factor] = ()
    """Factors that the op looks across, so that they cannot be cut."""
    even: Mapping[Factor, int] = field(default_factory=dict)
    """Factors that can be cut only into equal parts, with their sizes."""
    linear: Collection[int] = ()
    """Inputs in which the op is jointly linear: a partial sum that they all have passes through."""
