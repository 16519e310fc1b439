"""Conditions and sizes that depend on the data take their ordinary values, and the plan says so."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_spmd as ps
from paddle_spmd._pir import sampling, steering
from tests.marks import cases
from tests.models import Calls
from tests.test_trace import assert_well_formed, ops_named

X = [InputSpec([8, 4], name="x")]
TOKENS, EXPERTS, CHOSEN = 24, 6, 2


def counted_loss(layer, x):
    losses = F.cross_entropy(layer.linear(x), paddle.zeros([8], "int64"), reduction="none")
    return (losses > 0).astype("float32").sum() == 0


@cases(
    "guard",
    {
        "no_token_counts": counted_loss,
        "not_a_number": lambda layer, x: paddle.isnan(layer.linear(x)).any(),
        "overflow": lambda layer, x: layer.linear(x).abs().max() > 1e4,
        "all_zero": lambda layer, x: (x * x).sum() == 0,
    },
)
def test_a_guard_takes_the_branch_that_real_data_takes(guard):
    model = Calls(lambda layer, x: x.sin() if guard(layer, x) else x.cos())
    assert not guard(model, paddle.randn([8, 4]))
    graph = ps.trace(model, X)
    assert (len(ops_named(graph, "cos")), ops_named(graph, "sin")) == (1, [])
    (sentence,) = graph.assumptions
    assert sentence.startswith("The condition at test_steering.py:")
    assert "is taken to be False" in sentence
    assert sentence in ps.propagate(graph, ps.Mesh(dp=2), {}).assumptions


def test_constants_steer_with_no_assumption():
    def function(layer, x):
        steps = int(paddle.arange(4).max()) + len(x[:2])
        return x[:steps] if paddle.shape(x)[0] > 4 else x

    graph = ps.trace(Calls(function), X)
    assert (graph.outputs[0].shape, graph.assumptions) == ((5, 4), ())


def test_a_buffer_steers_by_its_present_value():
    model = Calls(lambda layer, x: x.sin() if layer.steps > 2 else x.cos())
    model.register_buffer("steps", paddle.to_tensor(3))
    graph = ps.trace(model, X)
    assert len(ops_named(graph, "sin")) == 1
    assert "depends on a buffer" in graph.assumptions[0]


def test_a_mask_is_taken_to_keep_everything():
    specs = {"x": X[0], "mask": InputSpec([8], "int64")}

    class Selecting(nn.Layer):
        def forward(self, x, mask):
            return x[mask == 1]

    assert ps.trace(Selecting(), specs).outputs[0].shape == (8, 4)


def by_nonzero(layer, x, chosen):
    for number in range(EXPERTS):
        yield number, paddle.nonzero((chosen == number).any(-1)).flatten()


def by_hits(layer, x, chosen):
    mask = F.one_hot(chosen, EXPERTS).transpose([2, 1, 0])
    for hit in paddle.nonzero(mask.sum([1, 2]) > 0):
        rows = paddle.where(mask[hit[0]])[1]
        if rows.numel() > 0:
            yield int(hit[0]), rows


def by_sorting(layer, x, chosen):
    order, start = chosen.flatten().argsort() // CHOSEN, 0
    for number, count in enumerate(paddle.bincount(chosen.flatten()).tolist()):
        yield number, order[start : start + count]
        start += count


class Experts(nn.Layer):
    def __init__(self, route):
        super().__init__()
        self.route, self.gate = route, nn.Linear(4, EXPERTS)
        self.experts = nn.LayerList(
            nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4)) for _ in range(EXPERTS)
        )

    def forward(self, x):
        weights, chosen = paddle.topk(F.softmax(self.gate(x)), CHOSEN)
        out = paddle.zeros_like(x)
        for number, rows in self.route(self, x, chosen):
            out.index_add_(rows, 0, self.experts[number](paddle.index_select(x, rows)))
        return out * weights.sum(-1, keepdim=True)


@pytest.mark.parametrize("route", [by_nonzero, by_hits, by_sorting])
def test_every_expert_gets_an_equal_share_and_can_be_sharded(route):
    graph = ps.trace(Experts(route), [InputSpec([TOKENS, 4], name="x")], training=True)
    share = TOKENS * CHOSEN // EXPERTS
    assert [op.results["out"].shape for op in ops_named(graph, "gelu")] == [(share, 16)] * EXPERTS
    assert len(graph.gradients) == 2 + 4 * EXPERTS
    assert "Routing is taken to be balanced" in graph.assumptions[0]
    assert_well_formed(graph)

    sharded = {"experts.*.0.weight": (None, "mp"), "experts.*.2.weight": ("mp", None)}
    plan = ps.propagate(graph, ps.Mesh(mp=2), sharded, complete=True)
    forward = [(item.kind, item.bytes) for item in plan.collectives if item.phase == "forward"]
    assert forward == [("all_reduce", share * 4 * 4)] * EXPERTS


def endless(layer, x):
    while x.abs().sum() > 0:
        x = layer.linear(x)
    return x


def reads_memory(layer, x):
    return x.data_ptr()


@cases(
    ("function", "message"),
    {
        "endless_loop": (endless, r"test_steering.py:\d+ \(`while x.abs.*a loop"),
        "needs_a_real_tensor": (reads_memory, r"\(`return x.data_ptr\(\)`\): AttributeError"),
        "too_large": (lambda _, x: x if x.tile([99, 99]).abs().sum() else 0, "a smaller batch"),
    },
)
def test_tracing_ends_with_the_line_that_it_cannot_read(function, message, monkeypatch):
    monkeypatch.setattr(steering, "MAX_QUESTIONS", 20)
    monkeypatch.setattr(sampling, "MAX_ELEMENTS", 1000)
    with pytest.raises(ValueError, match=message):
        ps.trace(Calls(function), X)
    assert bool(paddle.ones([1]))  # everything is Paddle's own again
