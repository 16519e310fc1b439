"""Matrix products."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paddle_spmd._inference.description import ABSENT, WHOLE, Description, Dim, Factor
from paddle_spmd._inference.policy import EVEN, Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import agree, broadcast, expect, expect_at_least, factors, stretch
from paddle_spmd._sharding import Reduction, Shape

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@rule("matmul matmul_v2 bmm", EVEN)
def matmul(
    x: Shape, y: Shape, /, transpose_x: bool = False, transpose_y: bool = False
) -> Description:
    expect_at_least("x", x, 1)
    expect_at_least("y", y, 1)
    rows: list[Dim] = ["m"] if len(x) > 1 else []
    columns: list[Dim] = ["n"] if len(y) > 1 else []
    (left, right), batch = broadcast(x=x[:-2], y=y[:-2])
    left += ["k", *rows] if transpose_x else [*rows, "k"]
    right += [*columns, "k"] if transpose_y else ["k", *columns]
    if not agree(x[left.index("k")], y[right.index("k")]):
        raise ValueError(f"x {list(x)} and y {list(y)} differ in the contracted dimension")
    output = batch + rows + columns
    return Description([left, right], [output], {"k": Reduction.SUM}, linear=[[0], [1]])


def _with_bias(product: Description, x: Shape, y: Shape, bias: Shape, **more: Any) -> Description:
    (left, right), (output,) = product.inputs, product.outputs
    sizes = dict(zip([*left, *right], [*x, *y], strict=True))
    dims = stretch("bias", bias, tuple(sizes[dim] for dim in output), output)
    inputs, linear = [left, right, dims], [[0, 2], [1, 2]]
    return Description(inputs, [output], product.reduced, linear=linear, added=[2], **more)


@rule("linear_v2", Policy(heeds=[0, 1], late=True, gives_up=True), backward=Policy())
def linear(
    input: Shape, weight: Shape, bias: Shape, /, transpose_weight: bool = False
) -> Description:
    product = matmul(input, weight, False, transpose_weight)
    return _with_bias(product, input, weight, bias, shunned=["k"])


@rule("fused_gemm_epilogue", Policy(heeds=[0, 1]))
def fused_gemm_epilogue(
    x: Shape,
    y: Shape,
    bias: Shape,
    /,
    trans_x: bool = False,
    trans_y: bool = False,
    activation: str = "none",
) -> Description:
    """The outputs are the result, and the tensor that the activation's gradient needs."""
    op = _with_bias(matmul(x, y, trans_x, trans_y), x, y, bias)
    if activation == "none":
        return replace(op, outputs=[*op.outputs, ABSENT])
    return Description(op.inputs, [*op.outputs] * 2, whole=["k"])


@rule("fused_linear_param_grad_add", replace(EVEN, heeds=[0, 1]))
def fused_linear_param_grad_add(
    x: Shape,
    dout: Shape,
    dweight: Shape,
    dbias: Shape,
    /,
    multi_precision: bool = True,
    has_bias: bool = True,
) -> Description:
    """Adds a linear layer's gradients to the accumulated ones, which may be absent."""
    expect_at_least("x", x, 2)
    expect("dout", dout, [*x[:-1], -1])
    expect("dweight", dweight, [x[-1], dout[-1]], [])
    expect("dbias", dbias, dout[-1:], [])
    rows = factors(x[:-1])
    inputs = [[*rows, "k"], [*rows, "n"], "kn" if dweight else "", "n" if dbias else ""]
    reduced: dict[Factor, Reduction] = dict.fromkeys(range(len(rows)), Reduction.SUM)
    added = [index for index, shape in ((2, dweight), (3, dbias)) if shape]
    return Description(inputs, ["kn", "n" if has_bias else ABSENT], reduced, added=added)


@rule("einsum")
def einsum(x: Sequence[Shape], /, equation: str) -> Description:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not all(map(_TERM.fullmatch, [*terms.split(","), result])):
        raise ValueError(f"equation {equation!r} may have only letters and one ... in a term")
    if len(terms.split(",")) != len(x):
        raise ValueError(f"equation {equation!r} does not have a term for each of {len(x)} in x")
    labels = [_labels(term, len(shape)) for term, shape in zip(terms.split(","), x, strict=True)]
    sizes: dict[Factor, int] = {}
    for index, (names, shape) in enumerate(zip(labels, x, strict=True)):
        if len(names) != len(shape):
            raise ValueError(f"equation {equation!r} does not fit x[{index}] {list(shape)}")
        for name, size in zip(names, shape, strict=True):
            if size != 1 and sizes.get(name, 1) != 1 and not agree(size, sizes[name]):
                raise ValueError(f"x[{index}] {list(shape)} gives {name!r} a second size")
            if sizes.get(name, 1) == 1:
                sizes[name] = size
    if not arrow:
        result = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    hidden = sum(isinstance(name, int) for name in sizes)
    output = _labels(result, len(result.replace("...", "")) + hidden)
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise ValueError(f"the result of equation {equation!r} needs distinct labels of x")
    inputs = [
        [
            WHOLE if size == 1 and sizes[name] != 1 else name
            for name, size in zip(*pair, strict=True)
        ]
        for pair in zip(labels, x, strict=True)
    ]
    return Description(
        inputs,
        [output],
        {name: Reduction.SUM for name in sizes if name not in output},
        whole={name for names in labels for name in names if names.count(name) > 1},  # a diagonal
        linear=[[index] for index in range(len(x))],
        shunned=sizes if "..." in equation else (),
    )


def _labels(term: str, ndim: int) -> list[Factor]:
    """Return an einsum term's labels. The dimensions under `...` are numbered from the right."""
    before, ellipsis, after = term.partition("...")
    hidden = range(len(before + after) - ndim, 0) if ellipsis else ()
    return [*before, *hidden, *after]
