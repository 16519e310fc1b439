"""Matrix products."""

from paddle_spmd._description import Description, Dim
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import agree, broadcast
from paddle_spmd._sharding import Reduction, Shape


@rule("matmul matmul_v2 bmm")
def matmul(
    x: Shape, y: Shape, /, transpose_x: bool = False, transpose_y: bool = False
) -> Description:
    if not (x and y):
        raise ValueError("x and y need at least one dimension each")
    rows: list[Dim] = ["m"] if len(x) > 1 else []
    columns: list[Dim] = ["n"] if len(y) > 1 else []
    (left, right), batch = broadcast([x[:-2], y[:-2]])
    left += ["k", *rows] if transpose_x else [*rows, "k"]
    right += [*columns, "k"] if transpose_y else ["k", *columns]
    if not agree(x[left.index("k")], y[right.index("k")]):
        raise ValueError(f"x {list(x)} and y {list(y)} differ in the contracted dimension")
    return Description([left, right], [batch + rows + columns], reduced={"k": Reduction.SUM})
