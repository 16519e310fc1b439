"""Traces float16 and bfloat16 models, for which Paddle's CPU build lacks many kernels.

Paddle raises when it traces an op that it has no kernel for. So 16-bit floats are traced as
float64, and relabelled afterwards. Using float64 keeps them apart from the model's real float32
tensors.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import paddle

from paddle_spmd import _private
from paddle_spmd._graph import Graph, Op, Value, map_values

LOW_PRECISION_DTYPES = ("float16", "bfloat16")
WIDE_DTYPE = "float64"


def widen(operand: Any) -> Any:
    """Change the type of a 16-bit operand to float64, just before an op uses it."""
    if (
        isinstance(operand, paddle.pir.Value)
        and operand.is_dense_tensor_type()
        and operand.dtype.name.lower() in LOW_PRECISION_DTYPES
    ):
        operand.set_type(_private.tensor_type(operand.shape, WIDE_DTYPE))
    return operand


def restore_dtype(graph: Graph, dtype: str) -> Graph:
    """Return a copy of the graph in which every float64 tensor has the 16-bit `dtype`."""

    @cache
    def value(old: Value) -> Value:
        return replace(old, dtype=dtype, itemsize=2) if old.dtype == WIDE_DTYPE else old

    @cache
    def op(old: Op) -> Op:
        return replace(
            old,
            operands={name: map_values(item, value) for name, item in old.operands.items()},
            attributes={key: dtype if x == WIDE_DTYPE else x for key, x in old.attributes.items()},
            results={name: map_values(item, value) for name, item in old.results.items()},
            forward=old.forward and op(old.forward),
        )

    return replace(
        graph,
        sources={name: value(source) for name, source in graph.sources.items()},
        ops=tuple(map(op, graph.ops)),
        outputs=tuple(map(value, graph.outputs)),
        loss=graph.loss and value(graph.loss),
        gradients={value(key): value(gradient) for key, gradient in graph.gradients.items()},
    )
