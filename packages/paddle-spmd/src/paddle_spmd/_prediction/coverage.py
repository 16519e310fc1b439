"""Which ops have a sharding rule when Paddle runs them. It replicates all others."""

from paddle_spmd._graph import Op
from paddle_spmd._rules import RULES

_REGISTERED_ONLY = """
    amax amin bitwise_xor conj digamma fill floor_divide frobenius_norm gather hardshrink
    hardsigmoid hardswish hardtanh heaviside leaky_relu minimum moe_combine moe_gate_dispatch prod
    relu6 remainder tril unstack
"""
_FORWARD_ONLY = "cumsum fused_gemm_epilogue gather_nd linear_v2 scatter_nd_add squared_l2_norm"
_DYNAMIC_ONLY = "einsum einsum_grad expand tile_grad"
_STATIC_ONLY = "add_n c_embedding c_embedding_grad"
_UNDESCRIBED = """
    check_finite_and_unscale div_scale flashmask_attention moe_combine_auto moe_gate_dispatch_auto
    nansum numel update_loss_scaling view_slice
"""

_REPLICATED = {*_REGISTERED_ONLY.split()}
_REPLICATED |= {f"{name}_grad" for name in (*_REPLICATED, *_FORWARD_ONLY.split())}
_REPLICATED_IF_DYNAMIC = {
    False: _REPLICATED | {*_DYNAMIC_ONLY.split()},
    True: _REPLICATED | {*_STATIC_ONLY.split()},
}


def has_rule(op: Op, *, dynamic: bool) -> bool:
    """Return whether Paddle uses a rule for the op. It is assumed to have any rule of a user's."""
    name = op.name.removesuffix("_grad") if op.forward else op.name
    if name in RULES and not RULES[name].function.__module__.startswith("paddle_spmd."):
        return True
    if op.name == "add_n" and op.backward:  # in dynamic mode it is a chain of `add`
        return True
    is_custom = "out0" in op.results
    described = name in RULES or name in _UNDESCRIBED.split() or is_custom
    return described and op.name not in _REPLICATED_IF_DYNAMIC[dynamic]
