"""The registry of hazards by op, and helpers for writing their conditions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from paddle_spmd._prediction.execution import OpExecution, Port
from paddle_spmd._sharding import Reduction, Sharding

WRONG, CRASH, SLOW = "wrong", "crash", "slow"

Condition = Callable[[OpExecution], object]

REDUCE_FIRST = "Reduce it first: add a bias or a residual to it, or reshard it to replicated."
MAKE_EVEN = "Pad that dimension to a multiple of the mesh axis, or leave it unsharded."
ADDITIVE = {Reduction.SUM, Reduction.AVG}


class Fault(NamedTuple):
    """A hazard apart from its place in a model."""

    kind: str
    reason: str
    fix: str


_KNOWN: dict[str, list[tuple[Condition, Fault]]] = {}
_FAILING_WITH_NO_RULE: set[str] = set()


def hazard(
    names: str, kind: str, reason: str, fix: str, *, with_no_rule: bool = False
) -> Callable[[Condition], Condition]:
    """Register the decorated predicate as the condition of a hazard.

    Args:
        names: Ops separated by white space, `*` for any op, or `cpu` for any op on a CPU.
        kind: `WRONG`, `CRASH` or `SLOW`.
        reason: The cause, as a clause about the op.
        fix: What the user can do, as a sentence.
        with_no_rule: Whether a named op has the hazard even when Paddle uses no rule for it.
    """
    if with_no_rule:
        _FAILING_WITH_NO_RULE.update(names.split())

    def register(condition: Condition) -> Condition:
        for name in names.split():
            _KNOWN.setdefault(name, []).append((condition, Fault(kind, reason, fix)))
        return condition

    return register


def find_faults(execution: OpExecution, *, on_cpu: bool) -> Iterator[Fault]:
    """Yield the faults whose conditions hold for this execution."""
    known = list(_KNOWN["*"])
    if on_cpu:
        known += _KNOWN["cpu"]
    if execution.has_rule or execution.op.name in _FAILING_WITH_NO_RULE:
        known += _KNOWN.get(execution.op.name, [])
    return (fault for condition, fault in known if condition(execution))


def uneven_dims(execution: OpExecution, port: Port, sharding: Sharding) -> list[int]:
    """Return the dimensions of a tensor that this sharding splits into unequal shards."""
    pairs = enumerate(zip(port.value.shape, sharding.dims, strict=True))
    return [dim for dim, (size, axes) in pairs if size > 0 and size % execution.mesh.devices(axes)]


def sharding_axes(port: Port, dims: slice = slice(None)) -> set[str]:
    """Return the mesh axes that shard these dimensions of a tensor, as it arrives."""
    return {axis for axes in port.before.dims[dims] for axis in axes}
