"""Element-wise ops. Ops that share a rule share a nonlinear reference, which is the strictest."""

import numpy as np

from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rule_testing.examples.registry import Arguments, example, narrowed
from paddle_spmd._rules import RULES
from paddle_spmd._rules import elementwise as rules
from paddle_spmd._simulator import Array


def _sharing(function: object) -> str:
    return " ".join(name for name, rule in RULES.items() if rule.function is function)


@example(_sharing(rules.unary), lambda x: np.tanh(x) + 1)
@example(_sharing(rules.identity), np.conj)
@example("dropout", lambda x: (np.where(x > 0, x, 0), x > 0))
def unary(draw: Draw) -> Arguments:
    return [draw.floats(draw.shape(0))]


@example("gelu", lambda x, _: x / (1 + np.exp(-1.702 * x)))
def gelu(draw: Draw) -> Arguments:
    return [draw.floats(draw.shape()), draw.flag()]


@example("scale", lambda x, scale, bias, _: x * scale + bias)
def scale(draw: Draw) -> Arguments:
    return [draw.floats(draw.shape(0)), 2.0, draw.choice([0.0, 1.0]), True]


@example(_sharing(rules.binary), np.hypot)
@example(_sharing(rules.add), np.subtract)
@example(_sharing(rules.multiply), np.multiply)
@example(_sharing(rules.divide), np.divide)
def binary(draw: Draw) -> Arguments:
    shape = draw.shape()
    return [draw.floats(narrowed(draw, shape)) for _ in "xy"]


@example("where", np.where)
def where(draw: Draw) -> Arguments:
    shape = draw.shape()
    condition, x, y = (draw.floats(draw.choice([shape, narrowed(draw, shape)])) for _ in "cxy")
    return [np.asarray(condition > 0), x, y]


@example("add_n", lambda inputs: sum(inputs))
def add_n(draw: Draw) -> Arguments:
    shape = draw.shape()
    return [[draw.floats(shape) for _ in range(draw.integer(1, 3))]]


@example("fused_dropout_add", lambda x, y: (np.where(x > 0, x, 0) + y, np.zeros(2, int)))
def fused_dropout_add(draw: Draw) -> Arguments:
    shape = draw.shape()
    return [draw.floats(shape), draw.floats(shape)]


def _swiglu(x: Array, y: Array | None) -> Array:
    gate, value = np.split(x, 2, -1) if y is None else (x, y)
    return np.asarray(gate / (1 + np.exp(-gate)) * value)


@example("swiglu", _swiglu)
def swiglu(draw: Draw) -> Arguments:
    *rows, width = shape = draw.shape()
    if draw.flag():
        return [draw.floats((*rows, 2 * width)), None]
    return [draw.floats(shape), draw.floats(shape)]


@example(
    "replicated default_ default_data_parallel",
    lambda inputs, outputs: [
        (out.T * 0 + sum(np.tanh(x).sum(tuple(range(1, x.ndim))) for x in inputs)).T
        for out in outputs
    ],
)
def any_op(draw: Draw) -> Arguments:
    """An op that computes each sample's outputs from all of its inputs."""
    batch = draw.size()
    return [
        [draw.floats((batch, *draw.shape(0, 2))) for _ in range(draw.integer(1, 2))] for _ in "io"
    ]
