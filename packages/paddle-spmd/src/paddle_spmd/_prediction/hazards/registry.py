"""Hazards by op, and the words in which their conditions are written."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from paddle_spmd._prediction.execution import OpExecution, Port
from paddle_spmd._sharding import Reduction, Sharding

WRONG, CRASH = "wrong", "crash"

Condition = Callable[[OpExecution], object]

REDUCE_FIRST = "Reduce it first: add a bias or a residual to it, or reshard it to replicated."
MAKE_EVEN = "Pad that dimension to a multiple of the mesh axis, or leave it whole."
ADDITIVE = {Reduction.SUM, Reduction.AVG}


class Fault(NamedTuple):
    kind: str
    reason: str
    fix: str


_KNOWN: dict[str, list[tuple[Condition, Fault]]] = {}
_FAILING_WITH_NO_RULE: set[str] = set()


def hazard(
    names: str, kind: str, reason: str, fix: str, *, with_no_rule: bool = False
) -> Callable[[Condition], Condition]:
    """`names` are ops, or `*` for any op, or `cpu` for any op on a CPU.

    A named op's hazards are its rule's, unless they arise even `with_no_rule`.
    """
    if with_no_rule:
        _FAILING_WITH_NO_RULE.update(names.split())

    def register(condition: Condition) -> Condition:
        for name in names.split():
            _KNOWN.setdefault(name, []).append((condition, Fault(kind, reason, fix)))
        return condition

    return register


def find_faults(execution: OpExecution, *, on_cpu: bool) -> Iterator[Fault]:
    known = _KNOWN["*"] + _KNOWN["cpu"] * on_cpu
    if execution.has_rule or execution.op.name in _FAILING_WITH_NO_RULE:
        known += _KNOWN.get(execution.op.name, [])
    return (fault for condition, fault in known if condition(execution))


def uneven_dims(execution: OpExecution, port: Port, sharding: Sharding) -> list[int]:
    pairs = enumerate(zip(port.value.shape, sharding.dims, strict=True))
    return [dim for dim, (size, axes) in pairs if size > 0 and size % execution.mesh.devices(axes)]


def sharding_axes(port: Port, dims: slice = slice(None)) -> set[str]:
    """The mesh axes that cut these dimensions, as the tensor arrives."""
    return {axis for axes in port.before.dims[dims] for axis in axes}
