"""Verifies a whole plan: runs it on simulated devices, and compares with the unsharded model."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from paddle_spmd._graph import Graph, Op, Value, all_values, map_values, values_in
from paddle_spmd._planning.annotations import resolve_annotations
from paddle_spmd._planning.check import Hazard, check, graphs_that_may_run
from paddle_spmd._planning.plan import Plan
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._private import import_paddle
from paddle_spmd._sharding import Device, Mesh
from paddle_spmd._simulator import Array, VerificationError, assemble, distribute

MAX_ELEMENTS = 100_000_000
"""The limit for all of a graph's tensors together, which are held as float64."""
MAX_DEVICES = 64

_TOLERANCE = 1e-6
_KERNEL_ERRORS = ValueError, RuntimeError, IndexError
_WORKSPACES = (
    "inner_cache",
    "reserve_space",
    "saved_mean",
    "saved_variance",
    "seed_offset",
    "softmax_lse",
    "xshape",
)


class Verification(NamedTuple):
    """The result of a `verify` that passed.

    Attributes:
        ops: How many ops ran on shards. The others run replicated on every device.
        error: The largest difference, relative to the largest element of its tensor.
    """

    ops: int
    error: float


def verify(plan: Plan, *, seed: int = 0) -> Verification:
    """Check a plan numerically, on simulated devices in this process.

    Each op runs with Paddle's CPU kernels on every device's shards, and the reassembled result is
    compared with the unsharded op's. The weights and inputs are random, and each partial value is
    split into random terms. Fused ops that only GPUs have are computed from plain ops. Unless the
    cluster is one of GPUs, what a CPU runs in the place of flash attention is verified too.

    Args:
        plan: A plan for a small model.
        seed: The seed of the random data.

    Returns:
        The number of ops that were compared, and the largest error.

    Raises:
        VerificationError: An op's result differs. The message names the first such op. A wrong
            result that `check` knows of raises this too, since some of Paddle's faults do not show
            in a simulation.
        ValueError: The graph's tensors have more than 100 million elements, the mesh has more than
            64 devices, or an op cannot be run even unsharded.
        ModuleNotFoundError: Paddle is not installed.

    Example:
        ```python
        import paddle
        from paddle_spmd import Mesh, propagate, trace, verify

        graph = trace(paddle.nn.Linear(16, 4), [paddle.static.InputSpec([8, 16])])
        plan = propagate(graph, Mesh(mp=2), {"weight": ("mp", None)})
        print(verify(plan).error < 1e-9)  # True
        ```
    """
    wrong = [hazard for hazard in check(plan) if hazard.kind == "wrong"]
    graphs = graphs_that_may_run(plan.graph, plan.cluster)
    for graph in graphs:
        _check_size(graph, plan.mesh)
    import_paddle()
    errors = [error for graph in graphs for error in _errors(plan, graph, wrong, seed)]
    if wrong:
        raise VerificationError(str(wrong[0]))
    return Verification(len(errors), max(errors, default=0.0))


def _errors(plan: Plan, graph: Graph, wrong: Sequence[Hazard], seed: int) -> list[float]:
    """Return the error of each op that runs on shards."""
    schedule = Schedule(graph, plan.mesh)
    rng = np.random.default_rng(seed)
    arrays = {value: _random(value, graph, rng) for value in graph.sources.values()}
    executions, _ = schedule.run(
        resolve_annotations(graph, plan.mesh, plan.shardings), dynamic=plan.dynamic
    )
    errors = []
    for op, execution in zip(
        graph.ops, executions, strict=False
    ):  # the optimizer's steps are not run
        operands = [arrays[value] for value in all_values(op.operands)]
        try:
            expected = _run(op, operands, None)
        except _KERNEL_ERRORS as cause:
            raise ValueError(
                f"{op.name} in layer {op.layer!r} cannot be run alone on random data, so this plan "
                f"cannot be verified: {str(cause).strip()}"
            ) from cause
        expected = list(map(_resized, all_values(op.results), expected))
        arrays.update(zip(all_values(op.results), expected, strict=True))
        try:
            if (error := _simulate(op, execution, operands, expected, rng)) is not None:
                errors.append(error)
        except VerificationError as cause:
            causes = (
                f" {hazard}" for hazard in wrong if (hazard.op, hazard.layer) == (op.name, op.layer)
            )
            raise VerificationError(
                f"{op.name} in layer {op.layer!r}: {cause}.{next(causes, '')}"
            ) from None
    return errors


def _check_size(graph: Graph, mesh: Mesh) -> None:
    values = {*graph.sources.values(), *(v for op in graph.ops for v in all_values(op.results))}
    if (elements := sum(abs(prod(value.shape)) for value in values)) > MAX_ELEMENTS:
        raise ValueError(
            f"the model is too large to verify: its tensors have {elements:,} elements, and the "
            f"limit is {MAX_ELEMENTS:,}. Trace a smaller one, with 2 layers and a smaller width, "
            "vocabulary, batch and length that the mesh axes still divide, and give it the same "
            "shardings."
        )
    if (devices := mesh.devices(mesh)) > MAX_DEVICES:
        raise ValueError(
            f"{mesh} has {devices} devices, and the limit is {MAX_DEVICES}. Verify the same "
            "shardings on smaller mesh axes."
        )


def _random(value: Value, graph: Graph, rng: np.random.Generator) -> Array:
    """Draw a source. Weights keep activations near 1, and vectors are positive, as variances."""
    if not value.is_floating:
        tables = [
            all_values(op.operands)[1].shape[0]
            for op in graph.ops
            if op.name == "embedding" and op.operands["x"] is value
        ]
        return np.asarray(rng.integers(min(tables, default=2), size=value.shape)).astype(
            value.dtype
        )
    if any(graph.sources[name] is value for name in graph.inputs):
        return np.asarray(rng.normal(size=value.shape))
    if len(value.shape) < 2:
        return np.asarray(rng.uniform(0.5, 1.5, value.shape))
    fan_in = prod(value.shape[1:]) if len(value.shape) > 3 else value.shape[-2]
    return np.asarray(rng.normal(size=value.shape) / max(fan_in, 1) ** 0.5)


def _resized(value: Value, array: Array) -> Array:
    """Give a result whose size depends on the data the size that tracing assumed."""
    if array.shape == value.shape or -1 in value.shape or array.ndim != len(value.shape):
        return array
    return np.resize(array, value.shape)


def _run(op: Op, operands: Sequence[Array], shapes: Sequence[Any] | None) -> list[Array]:
    from paddle_spmd._pir.kernels import run

    def named(items: Mapping[str, Any], flat: Sequence[Any]) -> dict[str, Any]:
        rest = iter(flat)
        return {name: map_values(item, lambda _: next(rest)) for name, item in items.items()}

    wanted = {} if shapes is None else named(op.results, shapes)
    results = run(op, named(op.operands, operands), wanted, floats="float64")
    return [
        array
        for name, item in op.results.items()
        for array in (
            results[name] if isinstance(item, tuple) else [results[name]] * len(values_in(item))
        )
    ]


def _simulate(
    op: Op,
    execution: OpExecution,
    operands: Sequence[Array],
    expected: Sequence[Array],
    rng: np.random.Generator,
) -> float | None:
    """Run the op on shards. Return the relative error, or None if the op is fully replicated."""
    mesh = execution.mesh
    required, produced = (
        [p.after for p in execution.operands],
        [p.before for p in execution.results],
    )
    used = {axis for sharding in required + produced for axis in sharding.axes}
    if not used:
        return None
    shards = [
        distribute(array, required_sharding, mesh, rng)
        for array, required_sharding in zip(operands, required, strict=True)
    ]
    results: dict[Device, list[Array]] = {}
    for device in mesh.positions():
        # Devices that differ only along unused axes compute the same, so only the first one runs.
        replica = tuple(
            index if axis in used else 0 for axis, index in zip(mesh, device, strict=True)
        )
        if replica in results:
            results[device] = results[replica]
            continue
        boxes = (
            produced_sharding.box(full.shape, mesh, device)
            for produced_sharding, full in zip(produced, expected, strict=True)
        )
        try:
            results[device] = _run(
                op, [p[device] for p in shards], [tuple(map(len, b)) for b in boxes]
            )
        except _KERNEL_ERRORS as cause:
            raise VerificationError(f"it fails on a shard ({str(cause).strip()})") from None
    worst = 0.0
    for index, (port, full) in enumerate(zip(execution.results, expected, strict=True)):
        if -1 in port.value.shape or port.name in _WORKSPACES:
            continue
        own = {device: arrays[index] for device, arrays in results.items()}
        finite = np.isfinite(full)
        scale = max(np.abs(full[finite].astype(float)).max(initial=0), _TOLERANCE)
        for actual in assemble(own, port.before, full.shape, mesh):
            error = np.abs(actual[finite].astype(float) - full[finite]).max(initial=0) / scale
            if not error <= _TOLERANCE:
                raise VerificationError(
                    f"its {port.name}, as {port.before}, differs from the unsharded one by "
                    f"{error:.2g} of the largest element"
                )
            worst = max(worst, float(error))
    return worst
