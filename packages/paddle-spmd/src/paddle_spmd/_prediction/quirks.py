"""The ops whose rule at run time differs from the registered one, or is not sound.

These corrections make the predicted collectives the ones that Paddle runs. `hazards` says what then
goes wrong.
"""

from collections.abc import Sequence
from dataclasses import replace

from paddle_spmd._graph import Op
from paddle_spmd._inference.description import WHOLE, Description
from paddle_spmd._inference.operation import Operation, Strategy
from paddle_spmd._inference.policy import EVEN, Policy
from paddle_spmd._rules import RULES
from paddle_spmd._sharding import Mesh, Reduction, Sharding

_POLICIES = {"cast": replace(EVEN, passes=True)}
_POLICIES |= dict.fromkeys(["assign", "share_data"], Policy(stacks=True, passes=True))
_POLICIES |= dict.fromkeys(["full_like", "empty_like"], Policy(stacks=True))
_POLICIES |= dict.fromkeys(["label_smooth"], replace(EVEN, heeds=[0]))


def runtime_policy(op: Op, *, dynamic: bool) -> Policy:
    """Return the policy that Paddle's rule follows at run time."""
    policy = _POLICIES.get(op.name, RULES[op.name].policy)
    # Gradients are accumulated by `add` in dynamic mode.
    if op.name == ("add_n" if dynamic else "multiply"):
        return replace(policy, passes=False)
    return policy


def runtime_description(op: Op, operation: Operation) -> Operation:
    """Return the description that Paddle's rule acts on, which may not be the sound one."""
    registered = operation.description
    if op.name in ("p_norm", "logsumexp", "mean", "mean_all"):  # a mean is relabelled below
        summed = dict.fromkeys([*registered.whole, *registered.reduced], Reduction.SUM)
        runtime = replace(registered, whole=(), reduced=summed)
    elif op.name in ("cast", "assign", "share_data", "multiply"):
        runtime = replace(registered, linear=registered.linear or [[0]], copies=True)
    elif op.name in ("label_smooth", "swiglu"):
        runtime = replace(registered, whole=())
    elif op.name == "embedding":
        runtime = replace(registered, shunned=["v"])
    elif op.name == "cross_entropy_with_softmax":
        runtime = replace(registered, shunned=registered.exchanged)
    elif op.name in ("conv2d", "conv3d") and not op.attributes["data_format"].endswith("C"):
        image, window, out = (
            [*dims[:2], *range(2, len(dims))] for dims in (*registered.inputs, *registered.outputs)
        )
        runtime = replace(
            registered, inputs=[image, window], outputs=[out]
        )  # the window is sharded too
    elif op.name == "batch_norm":  # its scale and bias stay replicated
        affine = [[WHOLE] * len(dims) for dims in registered.inputs[3:]]
        runtime = replace(registered, inputs=[*registered.inputs[:3], *affine])
    elif op.name == "instance_norm":  # its statistics are flat
        runtime = replace(registered, outputs=[registered.outputs[0], [()], [()]])
    else:
        return operation
    return Operation(runtime, operation.shapes)


def runtime_strategy(
    op: Op, operation: Operation, mesh: Mesh, current: Sequence[Sharding], found: Strategy
) -> Strategy:
    """Apply the quirks that no description can express."""
    required, produced = found
    if op.name in ("mean", "mean_all"):
        averaged = frozenset((axis, Reduction.AVG) for axis, _ in produced[0].partial)
        produced = (replace(produced[0], partial=averaged),)
    elif op.name in ("full_like", "empty_like", "expand", "unbind"):  # the terms are not reduced
        required = (replace(required[0], partial=current[0].partial),)
    elif op.name == "concat":
        produced = (replace(produced[0], partial=frozenset()),)
    elif op.name == "add_n" and len({sharding.partial for sharding in current}) > 1:
        required, produced = (tuple(Sharding(s.dims) for s in side) for side in found)
    elif op.name in ("transpose", "softmax", "log_softmax"):  # an uneven result loses its axes
        even = EVEN.forward(_as_unary(operation), mesh, [required[0]]).inputs[0]
        order = zip(operation.description.inputs[0], even.dims, strict=True)
        dims = tuple(map(dict(order).__getitem__, operation.description.outputs[0]))
        produced = (replace(produced[0], dims=dims),)
    return Strategy(required, produced)


def runtime_source_sharding(sharding: Sharding, *, dynamic: bool) -> Sharding:
    """A static program keeps only the last of the mesh axes that a user puts on a dimension."""
    return sharding if dynamic else Sharding(tuple(axes[-1:] for axes in sharding.dims))


def static_strategy(found: Strategy) -> Strategy:
    """A static program keeps only the first of the mesh axes that a rule puts on a dimension."""

    def first(sharding: Sharding) -> Sharding:
        return Sharding(tuple(axes[:1] for axes in sharding.dims), sharding.partial)

    return Strategy(tuple(map(first, found.inputs)), tuple(map(first, found.outputs)))


def _as_unary(operation: Operation) -> Operation:
    dims = operation.description.inputs
    return Operation(Description(dims, dims), operation.shapes)
