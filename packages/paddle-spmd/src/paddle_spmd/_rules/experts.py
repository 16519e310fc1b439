"""Routing of tokens to experts, and back."""

from paddle_spmd._inference.description import WHOLE, Description
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import expect, unsharded
from paddle_spmd._sharding import Reduction, Shape


@rule("moe_gate_dispatch")
def moe_gate_dispatch(x: Shape, gate_logits: Shape, corr_bias: Shape, /, *_: object) -> Description:
    """Tokens compete for an expert's capacity, so only their width can be sharded.

    The outputs are the experts' inputs, and the tokens' weights, slots, offsets and experts.
    """
    expect("x", x, [-1, -1])
    expect("gate_logits", gate_logits, [x[0], -1])
    expect("corr_bias", corr_bias, gate_logits[1:], [])
    table = [WHOLE, WHOLE]
    outputs = [[WHOLE, WHOLE, "h"], table, table, [WHOLE], table]
    return Description([[WHOLE, "h"], table, unsharded(corr_bias)], outputs)


@rule("moe_combine")
def moe_combine(x: Shape, combine_weights: Shape, scatter_index: Shape, /) -> Description:
    """Each token is a weighted sum of `k` rows of `x`, which may be any rows."""
    expect("x", x, [-1, -1])
    expect("combine_weights", combine_weights, [-1, -1])
    expect("scatter_index", scatter_index, combine_weights)
    return Description([[WHOLE, "h"], "sk", "sk"], ["sh"], {"k": Reduction.SUM}, linear=[[0], [1]])
