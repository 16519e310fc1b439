"""Rules that apply to any op, and are therefore given its output shapes too."""

from collections.abc import Sequence
from math import gcd

from paddle_spmd._inference.description import Description, Dim
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import unsharded
from paddle_spmd._sharding import Shape


@rule("replicated")
def replicated(inputs: Sequence[Shape], outputs: Sequence[Shape], /) -> Description:
    return Description(list(map(unsharded, inputs)), list(map(unsharded, outputs)))


@rule("default_ default_data_parallel")
def data_parallel(inputs: Sequence[Shape], outputs: Sequence[Shape], /) -> Description:
    """Treats the first dimension of every tensor as the batch, or as a multiple of the batch."""

    def batched(shape: Shape) -> list[Dim]:
        return ["batch", *unsharded(shape[1:])] if shape else []

    sizes = {shape[0] for shape in (*inputs, *outputs) if shape} - {-1}
    return Description(
        list(map(batched, inputs)),
        list(map(batched, outputs)),
        whole=() if all(outputs) else ["batch"],
        even={"batch": gcd(*sizes)} if len(sizes) > 1 else {},
    )
