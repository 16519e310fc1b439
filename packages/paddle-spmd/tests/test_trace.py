"""`trace` captures layers and saved models as well-formed graphs, with no side effects."""

import dataclasses
import gc
import json
import subprocess
import sys
from collections import Counter
from math import prod
from pathlib import Path

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

from paddle_spmd import Mesh, _private, propagate, trace
from paddle_spmd._graph import all_values
from tests import zoo
from tests.marks import cases
from tests.models import Calls, Llama, MixtureOfExperts

IDS = [InputSpec([2, 6], "int64", "ids")]
X = [InputSpec([8, 4], name="x")]


def ops_named(graph, name):
    return [op for op in graph.ops if op.name == name]


def computation(graph):
    """Returns the name and result shapes of each op that does not just compute a constant."""
    results = ((op.name, all_values(op.results)) for op in graph.ops)
    return [
        (name, [value.shape for value in values])
        for name, values in results
        if all(value.constant is None for value in values)
    ]


def assert_well_formed(graph):
    defined = set(graph.sources.values())
    for op in graph.ops:
        assert defined.issuperset(all_values(op.operands)), op
        defined.update(all_values(op.results))
        json.dumps([op.attributes, [dataclasses.astuple(v) for v in all_values(op.results)]])
        assert "place" not in op.attributes
        if op.forward:
            assert (op.backward, op.forward.backward, op.layer) == (True, False, op.forward.layer)
        if op.name.endswith("_grad"):
            forward = {**op.forward.operands, **op.forward.results}
            for name, item in [*op.operands.items(), *op.results.items()]:
                assert name.removesuffix("_grad") in forward, op
                if name in forward:
                    assert item == forward[name] or item.constant == forward[name].constant, op
    assert [op.backward for op in graph.ops] == sorted(op.backward for op in graph.ops)
    assert defined.issuperset([*graph.outputs, *graph.gradients.values()])
    for parameter, gradient in graph.gradients.items():
        assert (parameter.shape, parameter.dtype) == (gradient.shape, gradient.dtype)


@pytest.mark.slow
def test_a_large_model_is_traced_with_no_weights():
    model, graph = zoo.llama_7b()
    assert not any(parameter._is_initialized() for parameter in model.parameters())
    assert sum(prod(value.shape) for value in graph.gradients) == 6_738_415_616
    assert graph.inputs == ("ids",)
    assert graph.parameters == tuple(name for name, _ in model.named_parameters())
    assert [value.shape for value in graph.outputs] == [(8, 1024, 32000)]
    assert (graph.training, graph.loss.shape) == (True, ())
    products = Counter(op.layer for op in ops_named(graph, "matmul_grad"))
    assert (products["layers.31.attn.q"], products["layers.31.attn"], products["head"]) == (1, 2, 1)
    assert_well_formed(graph)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "alexnet",
        "densenet121",
        "googlenet",
        "inception_v3",
        "mobilenet_v1",
        "mobilenet_v2",
        "mobilenet_v3_small",
        "resnext50_32x4d",
        "shufflenet_v2_swish",
        "squeezenet1_1",
        "vgg11",
    ],
)
def test_vision_models_have_a_gradient_for_every_trainable_parameter(family):
    with paddle.LazyGuard():
        model = getattr(paddle.vision.models, family)()
    graph = trace(model, [InputSpec([2, 3, 224, 224])], training=True)
    trainable = {graph.sources[name] for name, p in model.named_parameters() if p.trainable}
    assert set(graph.gradients) == trainable
    assert_well_formed(graph)
    assert propagate(graph, Mesh(dp=2), {"input0": ("dp", None, None, None)}).unknown_ops == []


@pytest.mark.slow
@pytest.mark.parametrize("factory", [Llama, MixtureOfExperts])
def test_the_ops_are_those_of_paddles_own_backward_pass(factory):
    model = factory(kv_heads=2, layers=1)
    graph = trace(model, IDS, training=True)
    traced = paddle.jit.to_static(model, IDS, full_graph=True).forward.concrete_program
    with _private.building(traced.main_program):
        paddle.autograd.ir_backward.grad(traced.outputs[0].mean(), traced.parameters[1])
    expected = Counter(op.name() for op in traced.main_program.global_block().ops)
    found = Counter(f"pd_op.{op.name}" for op in graph.ops)
    sources_and_constants = {"pd_op.data", "pd_op.full", "pd_op.full_int_array"}
    differing = set((expected - found) | (found - expected))
    assert {name for name in differing if name.startswith("pd_op")} <= sources_and_constants


def test_a_forward_graph_has_no_gradients():
    graph = trace(Llama(layers=1), IDS)
    assert (graph.training, graph.loss, graph.gradients) == (False, None, {})
    assert not any(op.backward for op in graph.ops)


def test_frozen_tied_and_unowned_tensors():
    offset = paddle.ones([4])
    model = Calls(lambda layer, x: layer.twin(layer.linear(paddle.add(x * layer.gain, offset))))
    model.twin = nn.Linear(4, 4)
    model.twin.weight, model.linear.bias.stop_gradient = model.linear.weight, True
    model.register_buffer("gain", paddle.ones([4]))
    graph = trace(model, X, training=True)
    assert graph.parameters == ("linear.weight", "linear.bias", "twin.weight", "twin.bias")
    assert set(graph.sources) == {"x", "gain", offset.name, *graph.parameters}
    assert set(graph.gradients) == {graph.sources["twin.weight"], graph.sources["twin.bias"]}
    (total,) = ops_named(graph, "add_n")
    assert (total.layer, total.backward, total.forward) == ("linear", True, None)
    assert total.results["out"] is graph.gradients[graph.sources["linear.weight"]]
    assert [op.results["x_grad"] is None for op in ops_named(graph, "matmul_grad")] == [False, True]
    assert_well_formed(graph)


def test_sizes_read_from_tensors_are_known():
    def use_sizes(layer, x):
        rows = paddle.shape(x)[0]
        return x.reshape([rows // 2, 2, -1]), paddle.arange(rows), x[: rows - 3]

    graph = trace(Calls(use_sizes), X)
    assert [value.shape for value in graph.outputs] == [(4, 2, 4), (8,), (5, 4)]
    assert ops_named(graph, "reshape")[-1].operands["shape"].constant == [4, 2, -1]


def test_batch_norm_overwrites_its_statistics_and_not_its_input():
    model = Calls(lambda layer, x: layer.norm(x) + x)
    model.norm = nn.BatchNorm1D(4)
    graph = trace(model, X)
    assert ops_named(graph, "add")[0].operands["y"] is graph.sources["x"]
    assert ops_named(graph, "batch_norm")[0].attributes["is_test"] is False


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_are_traced_though_the_cpu_lacks_their_kernels(dtype):
    paddle.set_default_dtype(dtype)
    try:
        with paddle.LazyGuard():
            graph = trace(Llama(), IDS, training=True)
    finally:
        paddle.set_default_dtype("float32")
    products = [value for op in ops_named(graph, "matmul") for value in all_values(op.operands)]
    assert {(v.dtype, v.itemsize) for v in [*products, *graph.gradients, graph.loss]} == {
        (dtype, 2)
    }
    assert ops_named(graph, "cos")[0].results["out"].dtype == "float32"
    assert_well_formed(graph)


def cached(layer, x):
    layer.cache.append(nn.functional.dropout(layer.linear(x)))
    return layer.cache[-1]


def sampled(layer, x):
    """Has a size that depends on the data, so `trace` runs some of its ops on sample data."""
    return cached(layer, x)[paddle.nonzero(x[0])[:, 0]]


@pytest.mark.parametrize("function", [cached, sampled])
def test_tracing_leaves_everything_unchanged(function):
    def state():
        return (
            [{key: id(x) for key, x in vars(layer).items()} for layer in (model, model.linear)],
            [dict(layer._forward_pre_hooks) for layer in (model, model.linear)],
            list(model.cache),
            [generator.current_seed() for generator in paddle.get_rng_state()],
            paddle.in_dynamic_mode(),
            paddle.static.default_main_program().num_ops(),
            hasattr(sys, "tracebacklimit"),
        )

    model = Calls(function)
    paddle.seed(0)
    expected = paddle.rand([2]).tolist()
    paddle.seed(0)
    before = state()
    first, second = (trace(model, X, training=True) for _ in range(2))
    assert [op.layer for op in first.ops] == [op.layer for op in second.ops]
    assert state() == before
    assert paddle.rand([2]).tolist() == expected
    assert model(paddle.ones([8, 4])).shape[1] == 4


@pytest.mark.parametrize("function", [cached, sampled])
def test_the_callers_mode_makes_no_difference(function):
    model = Calls(function)
    expected = computation(trace(model, X, training=True))
    with paddle.no_grad():
        assert computation(trace(model, X, training=True)) == expected
    paddle.enable_static()
    try:
        assert computation(trace(model, X, training=True)) == expected
        assert not paddle.in_dynamic_mode()
    finally:
        paddle.disable_static()


def test_a_graph_holds_nothing_of_paddles():
    seen, pending = set(), [trace(Llama(layers=1), IDS, training=True)]
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            assert type(item).__module__ in ("builtins", "paddle_spmd._graph")
            pending += gc.get_referents(item)


@pytest.mark.slow
def test_paddle_is_imported_lazily_and_prints_nothing():
    script = """
import sys, paddle_spmd
assert "paddle" not in sys.modules
from paddle_spmd._private import import_paddle
paddle = import_paddle()
class Noisy(paddle.nn.BatchNorm1D):
    def forward(self, x):
        return super().forward(paddle.triu(x)) * paddle.ones([4], "float64")
paddle_spmd.trace(Noisy(4), [paddle.static.InputSpec([4, 4])], training=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_paddle_without_a_private_name_is_explained(monkeypatch):
    monkeypatch.delattr(paddle.base.core, "call_vjp")
    _private._find.cache_clear()
    with pytest.raises(RuntimeError, match=r"has no paddle\.base\.core\.call_vjp.*Install Paddle"):
        trace(nn.Linear(4, 4), X, training=True)


def branching(layer, x):
    if x.sum() > 0:
        x = x * 2
    return x


@cases(
    ("function", "specs", "message"),
    {
        "branch": (branching, X, r"test_trace.py:\d+ \(`if x.sum\(\) > 0:`\): it branches"),
        "dynamic_size": (cached, [InputSpec([None, 4], name="x")], "'x' .* give every size"),
        "bare_spec": (cached, X[0], "list of InputSpec"),
        "no_spec": (cached, None, "list of InputSpec"),
        "input_named_like_a_weight": (
            cached,
            [InputSpec([8, 4], name="linear.bias")],
            "rename the input",
        ),
        "no_parameter": (lambda layer, x: x * 2, X, "no trainable parameter"),
        "integer_output": (lambda layer, x: layer.linear(x).argmax(), X, "no floating output"),
        "detached_output": (
            lambda layer, x: layer.linear(x).detach(),
            X,
            "no floating output depends",
        ),
        "no_kernel": (
            lambda layer, x: nn.functional.softmax(layer.linear(x).astype("int64")),
            X,
            "no int64 kernel for softmax",
        ),
    },
)
def test_what_cannot_be_traced_is_explained(function, specs, message):
    with pytest.raises(ValueError, match=message):
        trace(Calls(function), specs, training=True)


def save(model, path, specs):
    paddle.jit.save(model, str(path), specs)
    path.with_suffix(".pdiparams").write_bytes(b"never read")
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    specs = [InputSpec([None, None], "int64", "ids")]
    return save(Llama(kv_heads=2), tmp_path_factory.mktemp("saved") / "llama", specs)


@pytest.mark.slow
def test_a_saved_model_with_dynamic_sizes_is_traced_like_its_layer(saved):
    graph, expected = (trace(x, IDS, training=True) for x in (saved, Llama(kv_heads=2)))
    assert_well_formed(graph)
    assert computation(graph) == computation(expected)
    assert graph.inputs == ("ids",)
    assert len(graph.gradients) == len(graph.parameters) == len(expected.parameters)
    assert graph.sources["Block.1.Attention.Linear_1.weight"].shape == (16, 8)
    assert ops_named(graph, "softmax_grad")[0].layer == "Block.1.Attention"


@pytest.mark.parametrize("suffix", ["", ".json"], ids=["prefix", "json_file"])
@pytest.mark.parametrize("path_type", [str, Path])
def test_a_saved_model_with_static_sizes_needs_no_spec(path_type, suffix, tmp_path):
    model = nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Conv2D(4, 2, 1))
    path = save(model, tmp_path / "net", [InputSpec([2, 3, 8, 8], name="image")])
    graph = trace(path_type(path.with_suffix(suffix)), training=True)
    assert {name for name, value in graph.sources.items() if value in graph.gradients} == {
        f"{layer}.{role}"
        for layer in ("Conv2D_0", "BatchNorm2D", "Conv2D_1")
        for role in ("weight", "bias")
    }
    assert_well_formed(graph)


@cases(
    ("specs", "message"),
    {
        "no_spec": (None, r"'ids' has the shape \[-1, -1\]: give every size"),
        "extra_dimension": ([InputSpec([2, 6, 1])], "was saved with the shape"),
        "unknown_name": ([InputSpec([2, 6], name="tokens")], r"no input 'tokens'.*\['ids'\]"),
        "too_many": (IDS * 2, "too long"),
    },
)
def test_a_spec_that_does_not_fit_a_saved_model_is_explained(saved, specs, message):
    with pytest.raises(ValueError, match=message):
        trace(saved, specs)


def test_an_absent_saved_model_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match="no saved model"):
        trace(tmp_path / "absent")


@pytest.mark.parametrize("name", ["old", "old.pdmodel"])
def test_a_model_from_paddle_2_is_explained(name, tmp_path):
    (tmp_path / "old.pdmodel").touch()
    with pytest.raises(ValueError, match="Paddle 2"):
        trace(tmp_path / name)


def assert_refused(contents, folder):
    (folder / "bad.json").write_bytes(contents)
    with pytest.raises(ValueError, match=r"(?s)bad\.json.*Save the model with"):
        trace(folder / "bad", IDS)


@cases("contents", {"empty": b"", "pickle": b"\x80\x04", "list": b"[]", "config": b'{"width": 4}'})
def test_a_file_that_is_no_program_is_explained(contents, tmp_path):
    assert_refused(contents, tmp_path)


def test_a_truncated_program_is_explained(saved, tmp_path):
    assert_refused(saved.with_suffix(".json").read_bytes()[:999], tmp_path)


def test_a_program_with_an_unknown_op_is_explained(saved, tmp_path):
    program = saved.with_suffix(".json").read_bytes()
    assert_refused(program.replace(b'"1.softmax"', b'"1.unheard_of"'), tmp_path)
