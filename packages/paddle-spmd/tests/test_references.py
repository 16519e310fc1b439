"""The NumPy references that the verifier trusts agree with Paddle's CPU kernels."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops as ops
from paddle.nn import functional

from paddle_spmd.rules import Draw, verify_rule
from tests.queries import draw_query

SAME_ARGUMENTS = """
    add_n all amax amin any bmm concat conv2d_transpose conv3d depthwise_conv2d embedding expand
    expand_as flatten gather gather_nd index_put index_select instance_norm label_smooth layer_norm
    linear_v2 logsumexp matmul max mean mean_all min one_hot p_norm pad reshape roll scale scatter
    scatter_nd_add softmax squeeze stack swiglu tile transpose tril triu unbind unsqueeze
"""


def nonnegative(x, axes):
    """Some kernels read out of bounds for a negative axis."""
    return [axis % x.ndim for axis in axes] if isinstance(axes, list) else axes % x.ndim


def cross_entropy(x, label, soft, use_softmax, *rest):
    probabilities = x if use_softmax else abs(x)
    return ops.cross_entropy_with_softmax(probabilities, label, soft, use_softmax, *rest)


# The sorting ops return only their values, since the order of ties is not specified.
KERNELS = {name: getattr(ops, name) for name in SAME_ARGUMENTS.split()} | {
    "argmax": lambda x, axis, keep, flat: paddle.argmax(x, None if flat else axis, keep),
    "argmin": lambda x, axis, keep, flat: paddle.argmin(x, None if flat else axis, keep),
    "argsort": lambda *arguments: ops.argsort(*arguments)[0],
    "batch_norm": lambda x, mean, variance, scale, bias, is_test: ops.batch_norm(
        x, mean, abs(variance), scale, bias, is_test, 0.9, 1e-5, "NCHW", False, False
    )[0],
    "conv2d": lambda x, w: functional.conv2d(x, w, groups=x.shape[1] // w.shape[1]),
    "cross_entropy_with_softmax": cross_entropy,
    "cummax": lambda x, axis, _: ops.cummax(x, axis, paddle.int64),
    "cummin": lambda x, axis, _: ops.cummin(x, axis, paddle.int64),
    "cumsum": lambda x, axis, flat, *_: paddle.cumsum(x, None if flat else axis),
    "einsum": lambda x, equation: paddle.einsum(equation, *x),
    "frobenius_norm": lambda x, axis, keep: ops.frobenius_norm(x, axis, keep, not axis),
    "group_norm": lambda *arguments: ops.group_norm(*arguments, "NCHW"),
    "nonzero": lambda x: ops.nonzero(x > 0),
    "prod": lambda x, axis, keep: ops.prod(1 + x / 8, axis, keep, not axis),
    "put_along_axis": lambda x, indices, values, axis, *rest: ops.put_along_axis(
        x, indices, values, nonnegative(x, axis), *rest
    ),
    "slice": lambda x, axes, starts, ends, flags, dropped: ops.slice(
        x, nonnegative(x, axes), starts, ends, flags, nonnegative(x, dropped)
    ),
    "split": paddle.split,
    "split_with_num": paddle.split,
    "strided_slice": lambda x, axes, *rest: ops.strided_slice(x, nonnegative(x, axes), *rest),
    "sum": lambda x, axis, keep: ops.sum(x, axis, None, keep),
    "take_along_axis": lambda x, at, axis: ops.take_along_axis(x, at, nonnegative(x, axis)),
    "topk": lambda *arguments: ops.topk(*arguments)[0],
    "unique": lambda *arguments: ops.unique(*arguments[:5], paddle.int64)[0],
    "where": paddle.where,
}


def on_arrays(kernel):
    def tensors(item):
        if isinstance(item, list):
            return list(map(tensors, item))
        is_array = isinstance(item, np.ndarray | np.generic)
        return paddle.to_tensor(np.array(item, order="C")) if is_array else item

    def run(*arguments):
        results = kernel(*map(tensors, arguments))
        if not isinstance(results, list | tuple):
            results = [results]
        return [result.numpy() for result in results]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(KERNELS))
def test_the_reference_computes_what_the_kernel_does(name):
    for case in range(12):
        query = draw_query(name, Draw((name, case)))
        results = on_arrays(KERNELS[name])(*query.tensors, *query.attributes)
        for actual, expected in zip(results, query.expected, strict=False):
            assert actual.shape == expected.shape, str(query)
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=str(query))


ELEMENTWISE = """
    abs acos acosh add asin asinh assign atan atan2 atanh ceil celu clip conj cos cosh digamma
    divide elu equal erf erfinv exp expm1 floor floor_divide fmax fmin gelu greater_equal
    greater_than hardshrink hardsigmoid hardswish hardtanh heaviside leaky_relu less_equal less_than
    lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor logit logsigmoid
    maximum minimum mish multiply not_equal reciprocal relu relu6 remainder round rsqrt selu sigmoid
    sign silu sin sinh softplus softshrink softsign sqrt square stanh subtract swish tan tanh
    thresholded_relu trunc
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ELEMENTWISE.split())
def test_an_elementwise_rule_holds_for_the_kernel_itself(name):
    """These rules share stand-in references, so this verifies them with the real kernels."""
    kernel = getattr(paddle, name, None) or getattr(functional, name)
    verify_rule(name, on_arrays(kernel), cases=9)
