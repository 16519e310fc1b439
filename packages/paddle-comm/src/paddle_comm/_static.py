"""Puts collectives into the static graphs that `to_static` builds.

Paddle's executor runs independent ops on several threads, in an order that differs between ranks.
Two all-reduces of one shape could then swap partners without a sign. So a graph has one token, and
each collective reads it and then overwrites it, which orders them across branches and loops too.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import paddle

from paddle_comm._calls import Call

_TOKEN = "paddle_comm_token"
_RESHAPES = {"pd_op.reshape", "pd_op.flatten", "pd_op.squeeze", "pd_op.unsqueeze"}


class GraphOp:
    """The op `compute(tensor, setting)`, which must leave its input unchanged."""

    def __init__(
        self,
        name: str,
        compute: Callable[[paddle.Tensor, Any], paddle.Tensor],
        shape_of: Callable[[list[int], Any], list[int]] = lambda shape, _: shape,
    ) -> None:
        def infer_meta(x: Any, token: Any, setting: Any) -> Any:
            meta = paddle.static.MetaTensor
            out = meta(shape=shape_of(list(x.shape), setting), dtype=x.dtype)
            return out, meta(shape=token.shape, dtype=token.dtype)

        def run(x: Any, token: Any, setting: Any) -> Any:
            return compute(x, setting), token.clone()

        self._op = paddle.static.register_op(
            name=name,
            infer_meta=infer_meta,
            input_names=["x", "token"],
            output_names=["out", "next_token"],
            inplace_map={},  # any entry here crashes Paddle 3.3
        )(run)

    def apply(self, x: Any, setting: Any) -> Any:
        """Give a new value, through which no gradient flows."""
        token = _token()
        result, next_token = self._op(x, token, setting)
        result.stop_gradient = next_token.stop_gradient = True
        paddle.assign(next_token, token)
        return result

    def overwrite(self, x: Any, setting: Any) -> None:
        """For an element-wise op: write the result to `x`. The gradient passes straight through."""
        # Paddle refuses to write to a view. Write to its base, and take the view afterwards.
        block = paddle.pir.get_current_insertion_point().block()
        reshapes = _unused_reshapes(x, block)
        base = reshapes[0].operand_source(0) if reshapes else x
        stop_gradient = base.stop_gradient
        paddle.assign(self.apply(base, setting), base)
        base.stop_gradient = stop_gradient  # `assign` copies the result's
        for op in reshapes:
            last = block.back()
            op.move_before(last)
            last.move_before(op)
            op.operand(0).set_source(op.operand_source(0))  # Paddle goes by the order of the uses


def record(communicator: Any, call: Call) -> Any:
    """Add a communicator's call to the graph, and give its result."""
    name = "all_reduce" if call.norm else call.name
    shape = None if call.result_shape is None else tuple(call.result_shape)
    setting = communicator, name, tuple(call.options.items()), shape
    if shape is not None:
        return _method_op().apply(call.tensor, setting)
    _method_op().overwrite(call.tensor, setting)
    if call.norm is not None:
        add_rms_norm(call.tensor, *call.norm)
    return call.tensor


def transform_gradient(x: Any, transform: Callable[[Any], Any]) -> Any:
    """Give a copy of `x`, whose gradient goes through `transform`, which may hold collectives."""

    def backward(gradient: Any) -> Any:
        # The executor misses a write to the token inside this block, so work just before it.
        inside = paddle.pir.get_current_insertion_point()
        paddle.pir.set_insertion_point(inside.block().parent_op)
        result = transform(paddle.assign(gradient))
        paddle.pir.set_insertion_point(inside)
        return paddle.assign(result)

    _token()  # now, while the forward pass can still take an op
    return paddle.static.nn.static_pylayer(paddle.assign, [x], backward)


def add_rms_norm(x: Any, residual: Any, weight: Any, epsilon: float) -> None:
    """The fused collective's second half in Paddle's own ops, for a graph or a device."""
    wide = paddle.float64 if x.dtype == paddle.float64 else paddle.float32
    with paddle.no_grad():
        total = (x.astype(wide) + residual.astype(wide)).astype(x.dtype)
        values = total.astype(wide)
        scale = paddle.rsqrt(values.square().mean(axis=-1, keepdim=True) + epsilon)
        paddle.assign((values * scale * weight.astype(wide)).astype(x.dtype), x)
        paddle.assign(total, residual)


@cache
def _method_op() -> GraphOp:
    def compute(x: paddle.Tensor, setting: Any) -> Any:
        communicator, name, options, shape = setting
        return getattr(communicator, name)(x.clone() if shape is None else x, **dict(options))

    return GraphOp("paddle_comm", compute, lambda shape, setting: list(setting[-1] or shape))


def _unused_reshapes(x: Any, block: Any) -> list[Any]:
    """The ops of `block` that made `x` by reshaping alone, and whose results nothing else reads."""
    ops: list[Any] = []
    while (op := x.get_defining_op()) is not None and op.name() in _RESHAPES and op in block.ops:
        if not (x.has_one_use() if ops else x.use_empty()):
            break
        ops.insert(0, op)
        x = op.operand_source(0)
    return ops


def _token() -> Any:
    top = paddle.static.default_main_program().global_block()
    for op in top.ops:
        if op.has_attr(_TOKEN):
            return op.result(0)
    token: Any = paddle.full([1], 0, "int32")
    maker = token.get_defining_op()
    maker.set_bool_attr(_TOKEN, True)
    maker.move_before(top.front())
    return token
