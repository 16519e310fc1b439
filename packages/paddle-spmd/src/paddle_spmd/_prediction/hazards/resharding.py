"""Hazards that any op can have, while its operands are resharded."""

from paddle_spmd._prediction.execution import OpExecution, Port
from paddle_spmd._prediction.hazards.registry import (
    CRASH,
    MAKE_EVEN,
    REDUCE_FIRST,
    hazard,
    uneven_dims,
)
from paddle_spmd._prediction.quirks import quirk_of


def _ports_resharded_by(execution: OpExecution, kind: str) -> list[Port]:
    return [port for port, collective in execution.collectives if collective.kind == kind]


@hazard(
    "*",
    CRASH,
    "a dimension is split into so many shards that the last is empty, which Paddle cannot reshard",
    "Leave that dimension unsharded, or use a smaller mesh axis for it.",
)
def _empty_shard(execution: OpExecution) -> bool:
    mesh = execution.mesh
    return any(
        size > 0 and not mesh.span(size, axes, [mesh[axis] - 1 for axis in axes])
        for port in execution.operands
        for sharding in (port.before, port.after)
        for size, axes in zip(port.value.shape, sharding.dims, strict=True)
        if axes
    )


@hazard(
    "*",
    CRASH,
    "two operands shard one dimension by different mesh axes, and the op's rule raises",
    "Use the same mesh axis for both.",
)
def _axis_conflict(execution: OpExecution) -> bool:
    return execution.has_axis_conflict


@hazard("*", CRASH, "Paddle's all-to-all cannot move uneven shards", MAKE_EVEN)
def _uneven_all_to_all(execution: OpExecution) -> bool:
    ports = _ports_resharded_by(execution, "all_to_all")
    return any(
        uneven_dims(execution, port, side) for port in ports for side in (port.before, port.after)
    )


@hazard("*", CRASH, "Paddle cannot turn one kind of partial value into another", REDUCE_FIRST)
def _another_kind(execution: OpExecution) -> bool:
    return any(
        dict(port.after.partial).get(axis, kind) is not kind
        for port in execution.ports
        for axis, kind in port.before.partial
    )


@hazard(
    "cpu",
    CRASH,
    "it needs an all-to-all or a reduce-scatter, which Paddle has for GPUs only",
    "On GPUs or under paddle-comm, name a GPU cluster preset. Otherwise shard the operands alike.",
)
def _no_cpu_collective(execution: OpExecution) -> object:
    return _ports_resharded_by(execution, "all_to_all") or _ports_resharded_by(
        execution, "reduce_scatter"
    )


@hazard(
    "cpu",
    CRASH,
    "it reshards a 16-bit float, which Paddle can do on GPUs only",
    "On GPUs or under paddle-comm, name a GPU cluster preset. Otherwise use float32.",
)
def _no_cpu_half(execution: OpExecution) -> bool:
    return any(p.value.dtype.endswith("float16") and p.before != p.after for p in execution.ports)


@hazard(
    "cpu",
    CRASH,
    "it is a fused kernel that Paddle has for GPUs only",
    "If you run on GPUs, name their cluster preset. Otherwise turn the model's fused kernels off.",
)
def _no_cpu_kernel(execution: OpExecution) -> bool:
    return not execution.op.backward and quirk_of(execution.op.name).is_gpu_only
