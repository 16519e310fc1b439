"""Matrix products and convolutions."""

from itertools import product
from typing import Any

import numpy as np

from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rule_testing.examples.registry import Arguments, example, narrowed, optional
from paddle_spmd._rule_testing.query import Local
from paddle_spmd._simulator import Array


def _matmul(x: Array, y: Array, flip_x: bool = False, flip_y: bool = False) -> Array:
    x, y = (
        a.swapaxes(-1, -2) if flip and a.ndim > 1 else a for a, flip in ((x, flip_x), (y, flip_y))
    )
    return np.asarray(x @ y)


@example("matmul matmul_v2", _matmul)
def matmul(draw: Draw) -> Arguments:
    batch, (m, k, n) = draw.shape(0, 2), draw.shape(3)
    tensors, flips = [], []
    for core in (m, k), (k, n):
        is_vector = draw.choice([False] * 5 + [True])
        flips.append(not is_vector and draw.flag())
        matrices = narrowed(draw, batch) + (core[::-1] if flips[-1] else core)
        tensors.append(draw.floats([k] if is_vector else matrices))
    return [*tensors, *flips]


@example("bmm", _matmul)
def bmm(draw: Draw) -> Arguments:
    batch, m, k, n = draw.shape(4, 4)
    return [draw.floats((batch, m, k)), draw.floats((batch, k, n))]


@example("linear_v2", lambda x, weight, bias, flip: _matmul(x, weight, False, flip) + bias)
def linear(draw: Draw) -> Arguments:
    shape, n, flip = draw.shape(2), draw.size(), draw.flag()
    weight = draw.floats((n, shape[-1]) if flip else (shape[-1], n))
    return [draw.floats(shape), weight, draw.floats([n]), flip]


def _gemm(x: Array, y: Array, bias: Array, flip_x: bool, flip_y: bool, activation: str) -> Any:
    result = _matmul(x, y, flip_x, flip_y) + bias
    return (result, None) if activation == "none" else (np.maximum(result, 0), result)


@example("fused_gemm_epilogue", _gemm)
def fused_gemm_epilogue(draw: Draw) -> Arguments:
    x, y, bias, flip_y = linear(draw)
    flip_x = x.ndim == 2 and draw.flag()
    return [x.T if flip_x else x, y, bias, flip_x, flip_y, draw.choice(["none", "none", "relu"])]


def _param_grad(x: Array, dout: Array, dweight: Any, dbias: Any, _: bool, has_bias: bool) -> Any:
    rows = tuple(range(x.ndim - 1))
    weight = np.tensordot(x, dout, (rows, rows)) + (0 if dweight is None else dweight)
    return weight, dout.sum(rows) + (0 if dbias is None else dbias) if has_bias else None


@example("fused_linear_param_grad_add", _param_grad)
def fused_linear_param_grad_add(draw: Draw) -> Arguments:
    rows, (k, n), has_bias = draw.shape(1, 2), draw.shape(2, 2), draw.flag()
    so_far = optional(draw, (k, n)), optional(draw, (n,)) if has_bias else None
    return [draw.floats((*rows, k)), draw.floats((*rows, n)), *so_far, False, has_bias]


_EQUATIONS = """
    ij,jk->ik ij->j ijk->kji bij,bjk->bik i,j->ij ij,ij->i bhd,btd->bht ij,kj ii->i
    ...ij,...jk->...ik ij,k->ik ij->
"""


@example("einsum", lambda x, equation: np.einsum(equation, *x))
def einsum(draw: Draw) -> Arguments:
    equation = draw.choice(_EQUATIONS.split())
    sizes = {label: draw.size() for label in "bhdtijk."}
    terms = equation.partition("->")[0].replace("...", ".").split(",")
    return [[draw.floats([sizes[label] for label in term]) for term in terms], equation]


def _correlate(x: Array, filter: Array, groups: int) -> Array:
    """Convolve with the channels first, a stride of 1 and no padding."""
    if x.shape[1] != filter.shape[1] * groups:
        raise ValueError("the input and the filter differ in their channels")
    space = [size - width + 1 for size, width in zip(x.shape[2:], filter.shape[2:], strict=True)]
    grouped = x.reshape(len(x), groups, filter.shape[1], *x.shape[2:])
    weights = filter.reshape(groups, len(filter) // groups, *filter.shape[1:])
    result = np.zeros((len(x), *weights.shape[:2], *space))
    for offset in product(*map(range, filter.shape[2:])):
        window: Any = ..., *(slice(at, at + size) for at, size in zip(offset, space, strict=True))
        tap: Any = ..., *offset
        result += np.einsum("ngc...,goc->ngo...", grouped[window], weights[tap])
    return result.reshape(len(x), len(filter), *space)


def _in_layout(layout: str, function: Any, x: Array, *arguments: Any) -> Array:
    channel = layout.index("C")
    result: Array = function(np.moveaxis(x, channel, 1), *arguments)
    return np.moveaxis(result, 1, channel)


def _convolution(draw: Draw, layouts: list[str], groups: int) -> tuple[Array, Array, str]:
    layout, (batch, before, after) = draw.choice(layouts), draw.shape(3)
    space = [draw.choice([4, 2, 3, 6]) for _ in layout[2:]]
    x = np.moveaxis(draw.floats((batch, before * groups, *space)), 1, layout.index("C"))
    return x, draw.floats((after * groups, before, *[draw.choice([2, 1])] * len(space))), layout


def _groups(local: Local) -> int:
    return int(local.gathered(0, 1).shape[1] // local.gathered(1, 1).shape[1])


@example("conv2d", lambda x, filter, *, local: _correlate(x, filter, _groups(local)))
def conv2d(draw: Draw) -> Arguments:
    """Paddle's registered rule takes no attributes, and so knows only the default layout."""
    return list(_convolution(draw, ["NCHW"], draw.choice([1, 1, 1, 2]))[:2])


def _convolve(x: Array, filter: Array, *attributes: Any) -> Array:
    *_, groups, _, layout = attributes
    return _in_layout(layout, _correlate, x, filter, groups)


@example("conv3d", _convolve)
def conv3d(draw: Draw) -> Arguments:
    x, filter, layout = _convolution(draw, ["NCDHW", "NDHWC"], groups := draw.choice([1, 1, 1, 2]))
    return [x, filter, [1] * 3, [0] * 3, "EXPLICIT", groups, [1] * 3, layout]


@example("depthwise_conv2d", _convolve)
def depthwise_conv2d(draw: Draw) -> Arguments:
    x, filter, layout = _convolution(draw, ["NCHW", "NHWC"], 1)
    groups = filter.shape[1]
    filter = draw.floats((groups * draw.integer(1, 2), 1, *filter.shape[2:]))
    return [x, filter, [1, 1], [0, 0], "EXPLICIT", groups, [1, 1], layout]


def _convolve_transposed(x: Array, filter: Array, *attributes: Any) -> Array:
    *_, groups, _, layout = attributes
    margins = [(0, 0), (0, 0), *((size - 1, size - 1) for size in filter.shape[2:])]
    flipped = np.concatenate(np.split(filter, groups), 1).swapaxes(0, 1)[..., ::-1, ::-1]
    return _in_layout(layout, lambda x: _correlate(np.pad(x, margins), flipped, groups), x)


@example("conv2d_transpose", _convolve_transposed)
def conv2d_transpose(draw: Draw) -> Arguments:
    x, filter, layout = _convolution(draw, ["NCHW", "NHWC"], groups := draw.choice([1, 1, 1, 2]))
    filter = np.concatenate(np.split(filter, groups), 1).swapaxes(0, 1)
    return [x, filter, [1, 1], [0, 0], [], [], "EXPLICIT", groups, [1, 1], layout]


def _roi_align(
    x: Array, boxes: Array, counts: Array | None, height: int, width: int, *_: Any
) -> Any:
    """This reference takes the nearest pixel in place of interpolating."""
    images = np.zeros(len(boxes), int) if counts is None else np.arange(len(x)).repeat(counts)
    result = np.zeros((len(boxes), x.shape[1], height, width))
    for box, (image, (left, top, right, bottom)) in enumerate(zip(images, boxes, strict=True)):
        rows, columns = np.linspace(top, bottom, height), np.linspace(left, right, width)
        result[box] = x[image].take(rows.astype(int), 1).take(columns.astype(int), 2)
    return result


@example("roi_align", _roi_align)
def roi_align(draw: Draw) -> Arguments:
    counts = draw.choice([draw.indices([draw.size()], 3) + 1, None])
    images, boxes = (1, draw.size()) if counts is None else (len(counts), counts.sum())
    x = draw.floats((images, draw.size(), 4, 4))
    return [x, abs(draw.floats((boxes, 4))) * 0.9, counts, 2, 2, 1.0, -1, True]
