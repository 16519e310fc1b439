"""The einsum-like notation in which each op is described once, for all kinds of inference."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from paddle_spmd._sharding import Reduction

Factor = int | str
"""An index of the computation, like a letter of an einsum."""

Dim = Factor | tuple[Factor, ...]
"""A factor, or a product of factors with the outermost first."""

WHOLE: Dim = ()
"""A dimension that follows no factor, and so is never sharded."""

ABSENT: Sequence[Dim] = range(0)
"""The dimensions of an optional output that is absent. Unlike a scalar, it is never partial."""


@dataclass(frozen=True)
class Description:
    """How an op's dimensions correspond, in a notation like that of einsum.

    Each dimension is labelled with a factor, which is a letter or a number, or with a tuple of
    factors that it is the product of. Sharding a factor shards every dimension that has it, and
    each device then runs the op on its own shards. Forward inference, backward inference and the
    list of strategies are all derived from the description.

    Attributes:
        inputs: The dimensions of each input. A list of tensors has an entry for each tensor.
        outputs: The dimensions of each output.
        reduced: The factors that the op reduces, each with its reduction. Sharding one makes every
            output that lacks the factor partial.
        whole: The factors that cannot be sharded, because the op reads across them.
        even: The factors that can be sharded only into equal parts, with their sizes. A factor of a
            product can be sharded only if it is listed here, and the factors outside it are sharded
            down to size 1.
        linear: The groups of inputs, by position, in which the op is linear. A partial sum or mean
            can pass through the op if every input of a group has it.
        copies: Whether the outputs' elements are copies of the linear inputs' elements. Any kind of
            partial value can then pass through.
        added: The inputs that are added to a reduced result, as a bias is. They are partial
            whenever the result is.
        exchanged: The factors across which the kernel itself communicates. Outputs that lack them
            are complete, not partial.
        shunned: The factors that could be sharded, but that Paddle's rule leaves unsharded.

    Example:
        ```python
        from paddle_spmd import Mesh
        from paddle_spmd.rules import Description, Reduction, describe, rule

        @rule("matvec")
        def matvec(matrix, vector, /):
            return Description(["mk", "k"], ["m"], reduced={"k": Reduction.SUM})

        call = describe("matvec", (8, 4), (4,))
        print(call.forward(Mesh(mp=2), [(None, "mp"), None]))
        # [-, mp], [mp] -> [-] + partial sum on mp
        ```
    """

    inputs: Sequence[Sequence[Dim]]
    outputs: Sequence[Sequence[Dim]]
    reduced: Mapping[Factor, Reduction] = field(default_factory=dict)
    whole: Collection[Factor] = ()
    even: Mapping[Factor, int] = field(default_factory=dict)
    linear: Sequence[Collection[int]] = ()
    copies: bool = False
    added: Collection[int] = ()
    exchanged: Collection[Factor] = ()
    shunned: Collection[Factor] = ()


def factors_of(dim: Dim) -> tuple[Factor, ...]:
    return dim if isinstance(dim, tuple) else (dim,)
