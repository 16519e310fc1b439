"""Ops that pick elements by their position."""

from paddle_spmd._description import WHOLE, Description
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import factors
from paddle_spmd._sharding import Shape


@rule("embedding lookup_table_v2")
def embedding(x: Shape, weight: Shape, /, *_: object) -> Description:
    if len(weight) != 2:
        raise ValueError(f"weight must have 2 dimensions, not the shape {list(weight)}")
    return Description([factors(x), [WHOLE, "width"]], [[*factors(x), "width"]])


@rule("triu tril tril_triu")
def triangle(x: Shape, /, *_: object) -> Description:
    if len(x) < 2:
        raise ValueError(f"x must have at least 2 dimensions, not the shape {list(x)}")
    return Description([factors(x)], [factors(x)], whole=[len(x) - 2, len(x) - 1])
