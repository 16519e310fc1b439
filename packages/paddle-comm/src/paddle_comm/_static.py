"""Puts collectives into the static graphs that `to_static` builds.

Paddle's executor runs independent ops on several threads, in an order that differs between ranks.
Two all-reduces of one shape could then swap partners without a sign. So each collective takes the
result of the one before it as an extra input.
"""

from collections.abc import Callable
from typing import Any

import paddle

_PREFIX = "paddle_comm_"


class GraphOp:
    """The op `compute(tensor, group)`, which must leave its input unchanged."""

    def __init__(
        self,
        name: str,
        compute: Callable[[paddle.Tensor, Any], paddle.Tensor],
        shape_of: Callable[[list[int], Any], list[int]] = lambda shape, _: shape,
    ) -> None:
        def infer_meta(x: Any, after: Any, group: Any) -> Any:
            return paddle.static.MetaTensor(shape=shape_of(list(x.shape), group), dtype=x.dtype)

        def run(x: Any, after: Any, group: Any) -> Any:
            return compute(x, group)

        self._op = paddle.static.register_op(
            name=_PREFIX + name,
            infer_meta=infer_meta,
            input_names=["x", "after"],
            output_names=["out"],
            inplace_map={},  # any entry here crashes Paddle 3.3
        )(run)

    def apply(self, x: Any, group: Any) -> Any:
        """Give a new value, through which no gradient flows."""
        result = self._op(x, _turn(x), group)
        result.stop_gradient = True
        return result

    def overwrite(self, x: paddle.Tensor, group: Any) -> paddle.Tensor:
        """Write the result to `x`. The gradient passes straight through, as it does eagerly."""
        stop_gradient = x.stop_gradient
        paddle.assign(self.apply(x, group), x)
        x.stop_gradient = stop_gradient  # `assign` copies the result's
        return x


def _turn(x: Any) -> Any:
    """A value that exists only once the collectives so far have run."""
    block = paddle.pir.get_current_insertion_point().block()
    while block is not None:
        for op in reversed(block.ops):
            if op.num_results() and _communicates(op):
                return op.result(0).detach()
        block = block.parent_block
    return x.detach()


def _communicates(op: Any) -> bool:
    inner = (nested for block in op.blocks() for nested in block.ops)
    return _PREFIX in op.name() or any(map(_communicates, inner))
