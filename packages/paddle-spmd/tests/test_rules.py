"""Every rule, forward and backward, on random shapes and shardings, against NumPy."""

from math import prod
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes_of

from paddle_spmd._description import Description
from paddle_spmd._rules import RULES
from paddle_spmd._rules.registry import Rule
from paddle_spmd.compat import DistTensorSpec, ProcessMesh, TensorDistAttr, get_phi_spmd_rule

from .simulation import DEVICES, MESH, assert_holds, box, shard

PROCESS_MESH = ProcessMesh(np.arange(prod(MESH)).reshape(MESH))
CASES = {}


class Case(NamedTuple):
    shapes: list
    attributes: list
    compute: object
    """From the inputs, and the shape of this device's first output, to the outputs."""
    as_list: bool = False


def case(function):
    CASES[function.__name__.removesuffix("_case")] = function
    return function


def shape(draw, least=1, most=3):
    return tuple(
        draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, 12]), min_size=least, max_size=most))
    )


def axis(draw, ndim):
    return draw(st.integers(-ndim, ndim - 1))


def axes(draw, ndim):
    return draw(st.lists(st.integers(-ndim, ndim - 1), unique_by=lambda a: a % ndim))


def broadcastable(draw, count, **options):
    return list(
        draw(shapes_of.mutually_broadcastable_shapes(num_shapes=count, max_side=6, **options))[0]
    )


@case
def tanh_case(draw):
    return Case([shape(draw, 0)], [], lambda x, _: [np.tanh(x)])


@case
def dropout_case(draw):
    return Case([shape(draw)], [0.0, True], lambda x, _: [x])


@case
def multiply_case(draw):
    return Case(broadcastable(draw, 2), [], lambda x, y, _: [x * y])


@case
def where_case(draw):
    return Case(broadcastable(draw, 3), [], lambda c, x, y, _: [np.where(c > 0, x, y)])


@case
def matmul_case(draw):
    batches, (m, k, n) = broadcastable(draw, 2, max_dims=2), shape(draw, 3)
    flips = [draw(st.booleans()), draw(st.booleans())]
    shapes = [
        (k,) if draw(st.integers(0, 4)) == 0 else batch + (core[::-1] if flip else core)
        for batch, core, flip in zip(batches, [(m, k), (k, n)], flips, strict=True)
    ]

    def compute(x, y, _):
        x, y = (a.mT if flip and a.ndim > 1 else a for a, flip in zip((x, y), flips, strict=True))
        return [x @ y]

    return Case(shapes, flips, compute)


def reduction(function):
    def build(draw):
        x = shape(draw)
        over, keep = axes(draw, len(x)), draw(st.booleans())
        return Case(
            [x], [over, keep], lambda x, _: [function(x, tuple(over) or None, keepdims=keep)]
        )

    return build


CASES |= {name: reduction(getattr(np, name)) for name in ["sum", "mean", "max", "min"]}


@case
def softmax_case(draw):
    x = shape(draw)
    over = axis(draw, len(x))
    return Case([x], [over], lambda x, _: [np.exp(x) / np.exp(x).sum(over, keepdims=True)])


@case
def layer_norm_case(draw):
    x = shape(draw, 2)
    begin = draw(st.integers(1, len(x) - 1))

    def compute(x, scale, bias, _):
        rows = x.reshape(*x.shape[:begin], prod(x.shape[begin:]))
        mean, variance = rows.mean(-1), rows.var(-1)
        normal = (rows - mean[..., None]) / np.sqrt(variance[..., None] + 1e-5)
        return [(normal * scale + bias).reshape(x.shape), mean, variance]

    return Case([x, *[(prod(x[begin:]),)] * 2], [1e-5, begin], compute)


@case
def transpose_case(draw):
    x = shape(draw)
    order = [d - len(x) * draw(st.booleans()) for d in draw(st.permutations(range(len(x))))]
    return Case([x], [order], lambda x, _: [x.transpose(order)])


@case
def reshape_case(draw):
    primes = draw(st.lists(st.sampled_from([2, 2, 3, 5]), max_size=5))

    def grouping():
        order = draw(st.permutations(primes))
        cuts = sorted(draw(st.lists(st.integers(0, len(primes)), max_size=3)))
        return [prod(order[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    x, target = grouping(), grouping()
    target = [0 if x[dim : dim + 1] == [size] else size for dim, size in enumerate(target)]
    if draw(st.booleans()):
        target[axis(draw, len(target))] = -1
    sizes = [size or x[dim] for dim, size in enumerate(target)]
    return Case([tuple(x)], [target], lambda x, local: [x.reshape(local or sizes)])


@case
def flatten_case(draw):
    x = shape(draw, most=4)
    start, stop = sorted(draw(st.integers(0, len(x) - 1)) for _ in range(2))

    def compute(x, _):
        return [x.reshape(*x.shape[:start], prod(x.shape[start : stop + 1]), *x.shape[stop + 1 :])]

    return Case([x], [start, stop - len(x)], compute)


@case
def squeeze_case(draw):
    x = shape(draw)
    over = axes(draw, len(x))
    dropped = tuple(dim for dim in over or range(len(x)) if x[dim] == 1)
    return Case([x], [over], lambda x, _: [x.squeeze(dropped)])


@case
def unsqueeze_case(draw):
    x = shape(draw, 0)
    at = [axis(draw, len(x) + 1), axis(draw, len(x) + 2)]
    return Case([x], [at], lambda x, _: [np.expand_dims(np.expand_dims(x, at[0]), at[1])])


@case
def stack_case(draw):
    x = shape(draw, 0)
    at = axis(draw, len(x) + 1)
    return Case([x] * draw(st.integers(1, 3)), [at], lambda *a: [np.stack(a[:-1], at)], True)


@case
def concat_case(draw):
    x = shape(draw)
    at = axis(draw, len(x))
    other = list(x)
    other[at] = 5
    return Case([x, tuple(other)], [at], lambda x, y, _: [np.concatenate([x, y], at)], True)


@case
def split_case(draw):
    x = (*shape(draw, 0), 6)
    return Case([x], [[2, 4], -1], lambda x, _: np.split(x, [2], -1))


@case
def split_with_num_case(draw):
    return Case([(6, *shape(draw, 0))], [3, 0], lambda x, _: np.split(x, 3))


@case
def embedding_case(draw):
    def compute(ids, weight, _):
        return [weight[(abs(ids) * 100).astype(int) % 6]]

    return Case([shape(draw), (6, *shape(draw, 1, 1))], [-1, False], compute)


@case
def triu_case(draw):
    return Case([shape(draw, 2)], [1], lambda x, _: [np.triu(x, 1)])


def spec(draw, shape):
    """Each mesh dimension cuts some dimension, or holds a partial sum, or replicates."""
    attr = TensorDistAttr([[] for _ in shape], PROCESS_MESH)
    for mesh_dim in draw(st.permutations(range(len(MESH)))):
        role = draw(st.sampled_from([*range(len(shape)), "partial", None]))
        if role == "partial":
            attr._set_partial_dims([mesh_dim])
        elif role is not None:
            attr.multi_dims_mapping[role].append(mesh_dim)
    return DistTensorSpec(shape, attr)


def check(name, draw, backward):
    shapes, attributes, compute, as_list = CASES[name](draw)
    arrays = [np.random.default_rng([9, i]).normal(size=shape) for i, shape in enumerate(shapes)]
    expected = [np.asarray(output) for output in compute(*arrays, None)]
    inputs = [spec(draw, shape) for shape in shapes]
    arguments = [inputs] if as_list else inputs
    rule = get_phi_spmd_rule(name)
    if backward:
        outputs = [spec(draw, output.shape) for output in expected]
        needs, gives = rule.infer_backward(*arguments, *outputs, *attributes)
    else:
        needs, gives = rule.infer_forward(*arguments, *attributes)
    needs = needs[0] if as_list else needs

    results = {}
    for device in DEVICES:
        pieces = [shard(array, need, device) for array, need in zip(arrays, needs, strict=True)]
        local = expected[0][box(expected[0].shape, gives[0], device)].shape
        results[device] = compute(*pieces, local)
    for index, (attr, whole) in enumerate(zip(gives, expected, strict=True)):
        assert_holds({device: results[device][index] for device in DEVICES}, attr, whole)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on empty shards
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", CASES)
@given(data=st.data())
def test_the_answer_is_sound(name, backward, data):
    check(name, data.draw, backward)


def test_every_rule_has_a_case():
    assert {rule.function for rule in RULES.values()} == {RULES[name].function for name in CASES}


def test_the_simulation_rejects_a_broken_rule(monkeypatch):
    def careless(x, axis):
        return Description([range(len(x))], [range(len(x))])

    monkeypatch.setitem(RULES, "softmax", Rule("softmax", careless, ("x",), ("axis",)))

    @settings(report_multiple_bugs=False)
    @given(st.data())
    def run(data):
        check("softmax", data.draw, backward=False)

    with pytest.raises(AssertionError, match="Not equal"):
        run()
