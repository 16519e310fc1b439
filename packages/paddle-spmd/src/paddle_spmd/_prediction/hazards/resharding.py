"""What any op can meet, as its operands are resharded."""

from paddle_spmd._prediction.execution import Port, Site
from paddle_spmd._prediction.hazards.registry import (
    CRASH,
    MAKE_EVEN,
    REDUCE_FIRST,
    hazard,
    uneven,
)


def _moves(site: Site, kind: str) -> list[Port]:
    return [port for port, move in site.moves if move.kind == kind]


@hazard(
    "*",
    CRASH,
    "a dimension is cut into so many shards that the last is empty, which Paddle cannot reshard",
    "Leave that dimension whole, or use a smaller mesh axis for it.",
)
def _empty_shard(site: Site) -> bool:
    mesh = site.mesh
    return any(
        size > 0 and not mesh.span(size, axes, [mesh[axis] - 1 for axis in axes])
        for port in site.operands
        for sharding in (port.before, port.after)
        for size, axes in zip(port.value.shape, sharding.dims, strict=True)
        if axes
    )


@hazard(
    "*",
    CRASH,
    "two operands cut one dimension by different mesh axes, and the op's rule raises",
    "Use the same mesh axis for both.",
)
def _disputed(site: Site) -> bool:
    return site.disputed


@hazard("*", CRASH, "Paddle's all-to-all cannot move uneven shards", MAKE_EVEN)
def _uneven_transposition(site: Site) -> bool:
    ports = _moves(site, "all_to_all")
    return any(uneven(site, port, side) for port in ports for side in (port.before, port.after))


@hazard("*", CRASH, "Paddle cannot turn one kind of partial value into another", REDUCE_FIRST)
def _another_kind(site: Site) -> bool:
    return any(
        dict(port.after.partial).get(axis, kind) is not kind
        for port in site.ports
        for axis, kind in port.before.partial
    )


@hazard(
    "cpu",
    CRASH,
    "it needs an all-to-all or a reduce-scatter, which Paddle has for GPUs only",
    "If you run on GPUs, name their cluster preset. Otherwise shard the operands alike.",
)
def _no_cpu_collective(site: Site) -> object:
    return _moves(site, "all_to_all") or _moves(site, "reduce_scatter")


@hazard(
    "cpu",
    CRASH,
    "it reshards a 16-bit float, which Paddle can do on GPUs only",
    "If you run on GPUs, name their cluster preset. Otherwise use float32.",
)
def _no_cpu_half(site: Site) -> bool:
    return any(p.value.dtype.endswith("float16") and p.before != p.after for p in site.ports)
