"""Reads the calls that Paddle's rules answer although no kernel could run them as they are given.

Paddle's rules seldom look at sizes, so their callers pass stale shapes and spare arguments.
"""

import inspect
from collections.abc import Sequence
from math import prod
from typing import Any

from paddle_spmd._rules import Rule
from paddle_spmd._rules.call import Call, plain
from paddle_spmd._rules.shapes import listed
from paddle_spmd._sharding import Shape

_SIZES_UNCHECKED = (
    *("conv", "cross_entropy", "depthwise", "expand_as", "scatter", "softmax_with", "split"),
    "c_softmax_with",
)
"""The beginnings of the names of the rules whose operands Paddle never compares."""


def lenient_call(
    rule: Rule, shapes: Sequence[Any], attributes: Sequence[Any], outputs: Sequence[Shape]
) -> Call:
    """Bind a rule, ignoring what is spare or impossible. `outputs` are given to infer backward."""
    attributes = list(attributes)
    if len(attributes) > len(rule.attributes):
        parameters = inspect.signature(rule.function).parameters.values()
        if all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters):
            del attributes[len(rule.attributes) :]
    if rule.name.startswith("reshape") and outputs and attributes:
        is_known = -1 not in (*shapes[0], *outputs[0])
        if is_known and prod(outputs[0]) == prod(shapes[0]):  # it overrides a stale `shape`
            attributes[0] = outputs[0]
    if rule.name == "slice" and len(attributes) == len(rule.attributes) and shapes[0]:
        ndim, axes, dropped = len(shapes[0]), plain(attributes[0]), plain(attributes[-1])
        if isinstance(axes, list) and isinstance(dropped, list):  # only a sliced axis can go
            attributes[-1] = [
                a for a in dropped if a in axes or a - ndim in axes or a + ndim in axes
            ]
        if outputs and len(outputs[0]) == ndim:
            attributes[-1] = []
    try:
        return Call(rule, *shapes, *attributes)
    except ValueError as error:
        if rule.lists or not rule.name.startswith(_SIZES_UNCHECKED):
            raise
        try:  # an answer for unknown sizes holds for any sizes
            return Call(rule, *([-1] * len(listed(shape)) for shape in shapes), *attributes)
        except ValueError:
            raise error from None
