"""PaddleFormers' models trace with their own loss, and `ModelSpec` counts what they compute."""

import inspect
from math import prod

import formers
import paddle
import pytest
from paddle.static import InputSpec

import paddle_spmd as ps
from paddle_spmd._graph import all_values

VARIANTS = {
    "plain": ("float32", {}),
    "sdpa": ("float32", {"_attn_implementation": "sdpa"}),
    "fused": ("bfloat16", formers.FUSED | formers.RECOMPUTE),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", formers.FAMILIES)
def test_a_model_traces_with_no_unknown_op(family, variant):
    (dtype, changes), specs = VARIANTS[variant], dict(formers.SPECS)
    with formers.default_dtype(dtype), paddle.LazyGuard():
        model = formers.build(family, **changes)
    bounds = "attn_mask_startend_row_indices"
    if variant == "fused" and bounds in inspect.signature(model.forward).parameters:
        specs[bounds] = InputSpec([formers.BATCH, 1, formers.LENGTH, 1], "int32")
    graph = ps.trace(model, specs, training=True)

    trained = {graph.sources[name] for name, p in model.named_parameters() if not p.stop_gradient}
    assert set(graph.gradients) == trained
    assert any("cross_entropy" in op.name for op in graph.ops if op.backward)
    if variant == "fused":
        assert any(op.name.startswith(("flash", "fused")) for op in graph.ops)
    batch = dict.fromkeys(formers.SPECS, ("dp", None))
    for dynamic in False, True:
        plan = ps.propagate(graph, ps.Mesh(dp=2), batch, cluster="h100", dynamic=dynamic)
        assert plan.unknown_ops == []
        assert not [text for text in plan.assumptions if "counts as 1" in text]


def product_flops(graph):
    """Counts the forward products from their shapes. Each has two as large in the backward pass."""
    total = 0
    for op in graph.ops:
        if op.name in ("matmul", "bmm") and "rotary" not in op.layer:
            left, out = all_values(op.operands)[0], op.results["out"]
            total += (
                2 * prod(out.shape) * left.shape[-2 if op.attributes.get("transpose_x") else -1]
            )
    return 3 * total


@pytest.mark.parametrize("family", sorted(formers.FAMILIES.keys() - {"gemma3_text"}))
def test_a_specs_counts_are_those_of_the_trace(family):
    with paddle.LazyGuard():
        model = formers.build(family)
    graph, spec = ps.trace(model, formers.SPECS), ps.ModelSpec.from_config(model.config)
    parameters = {graph.sources[name] for name in graph.parameters}
    # A spec leaves out what has one number for each head or expert, such as attention sinks.
    assert spec.parameters == pytest.approx(sum(prod(value.shape) for value in parameters), abs=16)
    tokens = formers.BATCH * formers.LENGTH
    assert spec.flops_per_token(formers.LENGTH) * tokens == product_flops(graph)


def test_more_ranks_than_kv_heads_are_found():
    graph = ps.trace(formers.build("llama"), formers.SPECS, training=True)
    columns = {"*.[qkv]_proj.weight": (None, "mp"), "*.o_proj.weight": ("mp", None)}

    def reasons(ranks):
        plan = ps.propagate(graph, ps.Mesh(mp=ranks), columns, cluster="h100")
        return "".join(hazard.reason for hazard in ps.check(plan))

    assert ("KV heads" in reasons(2), "KV heads" in reasons(4)) == (False, True)
