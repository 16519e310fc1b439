"""Attention, and its rotary embedding."""

from math import gcd

from paddle_spmd._inference.description import WHOLE, Description, Dim, Factor
from paddle_spmd._inference.policy import Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import agree, expect, stretch, unsharded
from paddle_spmd._sharding import Shape


@rule("flash_attention flash_attn", Policy(heeds=[0, 1, 4]))
def flash_attention(
    q: Shape,
    k: Shape,
    v: Shape,
    fixed_seed_offset: Shape,
    attn_mask: Shape,
    /,
    dropout: float = 0.0,
    causal: bool = False,
    *_: object,
) -> Description:
    """The inputs are `[batch, length, heads, width]`.

    The outputs are the result, the weights, their log-sum-exp and the generator's state.
    """
    expect("q", q, [-1] * 4)
    expect("k", k, [q[0], -1, -1, q[3]])
    expect("v", v, [*k[:3], -1])
    heads: Dim = "h"
    even: dict[Factor, int] = {}
    if not agree(q[2], k[2]) and (k[2] == 0 or q[2] % k[2]):
        raise ValueError(f"the {q[2]} heads of q cannot share the {k[2]} of k")
    if k[2] not in (1, q[2]):
        heads, even = ("h", "sharing"), {"h": k[2]}
    is_multi_query = k[2] == 1 and q[2] != 1
    query, keys = ["b", "q", heads, "d"], ["b", "k", WHOLE if is_multi_query else "h", "d"]
    weights = ["b", heads, "q", WHOLE]
    mask = stretch("attn_mask", attn_mask, (q[0], q[2], q[1], k[1]), weights)
    return Description(
        [query, keys, keys, unsharded(fixed_seed_offset), mask],
        [query, weights, weights[:3], [WHOLE]],
        whole="dkq" if causal else "dk",
        even=even,
        shunned="q",
    )


@rule("fused_rotary_position_embedding", Policy(heeds=[0, 1, 2, 5], late=True))
def rotary_embedding(
    q: Shape,
    k: Shape,
    v: Shape,
    sin: Shape,
    cos: Shape,
    position_ids: Shape,
    /,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    *_: object,
) -> Description:
    """Rotates `q`, and `k` and `v` if present. Without tables, a row's position is its index."""
    expect("q", q, [-1] * 4)
    for name, shape in ("k", k), ("v", v):
        expect(name, shape, [*q[:2], -1, q[3]], [])
    expect("sin", sin, [-1, -1], [-1, -1, 1, -1], [])
    expect("cos", cos, sin)
    rows, batch, length = ("sb", q[1], q[0]) if time_major else ("bs", q[0], q[1])
    expect("position_ids", position_ids, [batch, length], [])
    table, positions = unsharded(sin), 1 if len(sin) == 4 else 0
    if sin and not position_ids and sin[positions] == length:
        table[positions] = "s"
    if len(sin) == 4 and sin[0] != 1:
        table[0] = "b"
    turned = [f"{rows}hd" if shape else "" for shape in (q, k, v)]
    heads = {shape[2] for shape in (q, k, v) if shape}
    return Description(
        [*turned, table, table, "bs" if position_ids else ""],
        turned,
        whole="d" if "s" in table or (sin and position_ids) else "ds",
        # A shard of q must stay with the heads of k and v that it shares.
        even={"h": gcd(*heads)} if len(heads) > 1 else {},
        shunned="s" if position_ids else (),
    )
