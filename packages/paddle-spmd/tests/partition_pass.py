"""Runs Paddle's own static propagation in one process, as the oracle for `propagate`.

The steps are those of Paddle's `Engine._parallel_pir`. Nothing here uses `paddle_spmd`.
"""

import time
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from math import ceil, prod

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.autograd.ir_backward import append_backward
from paddle.distributed.auto_parallel.static.mix_to_dist_pass import apply_mix2dist_pass
from paddle.distributed.auto_parallel.static.pir_pass import ReshardPasses, apply_partition_pass


@dataclass(frozen=True)
class Layout:
    dims_mapping: tuple[int, ...]
    """For each dimension, the index of the mesh axis that shards it, or -1."""
    partial: tuple[int, ...]
    """The indices of the mesh axes over which it has yet to be reduced."""


@dataclass(frozen=True)
class Reshard:
    shape: tuple[int, ...]
    dtype: str
    source: Layout
    target: Layout


@dataclass(frozen=True)
class DistOp:
    """The layouts that an op's rule chose. Each is a `Layout`, a list of them, or None."""

    name: str
    operands: dict
    results: dict


@dataclass(frozen=True)
class Partition:
    program: paddle.static.Program
    reshards: list[Reshard]
    gradients: dict[str, Layout]
    """The layout of each parameter's gradient after the backward pass, by the parameter's name."""
    seconds: float
    """The time to build the program, which queries the rules, and to run the passes.

    Only the benchmark reads the times.
    """
    pass_seconds: float
    """The time to run the passes."""

    @cached_property
    def ops(self):
        """A `DistOp` for each op that has a sharding."""
        ops = self.program.global_block().ops
        return [_read_op(op) for op in ops if op.name().startswith("pd_op.") and op.dist_attr]


def partition(factory, input_spec, mesh, shardings, *, training=False, optimizer=False, fold=True):
    """Builds a sharded static program, and returns the reshards that Paddle inserts into it.

    Args:
        factory: Returns the layer. It is called in static mode, so no weight is allocated.
        input_spec: A named `InputSpec` for each argument of the layer.
        mesh: The size of each mesh axis, by name.
        shardings: Maps an input's name, or a glob over parameter names, to a spec.
        training: Add the backward pass of the sum of the floating-point outputs' means.
        optimizer: Also add AdamW, whose rule is what reduces a partial gradient.
        fold: Merge equal reshards of one value, as Paddle's next pass does.
    """
    ranks = np.arange(prod(mesh.values())).reshape(list(mesh.values()))
    process_mesh = dist.ProcessMesh(ranks, list(mesh))

    def shard(name, value):
        return dist.shard_tensor(value, process_mesh, _placements(name, mesh, shardings))

    program, startup = paddle.static.Program(), paddle.static.Program()
    gradients = {}
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program, startup):
            layer = factory()
            start = time.perf_counter()
            parameter_names = _shard_parameters(layer, shard)
            inputs = [
                shard(spec.name, paddle.static.data(spec.name, spec.shape, spec.dtype))
                for spec in input_spec
            ]
            outputs = layer(*inputs)
            loss = _sum_of_means(outputs) if training else None
            pass_seconds = _run_pass(apply_mix2dist_pass, program)
            if training:
                pairs = [pair for pair in append_backward(loss) if pair[1] is not None]
                for parameter, gradient in pairs:
                    gradients[parameter_names[parameter.name]] = _layout(gradient.dist_attr())
                if optimizer:
                    paddle.optimizer.AdamW()._apply_optimize(loss, startup, pairs)
                pass_seconds += _run_pass(apply_mix2dist_pass, program)
            pass_seconds += _run_pass(apply_partition_pass, program)
            if fold:
                pass_seconds += _run_pass(ReshardPasses.fold_reshard_pass, program)
            seconds = time.perf_counter() - start
    finally:
        paddle.disable_static()
    ops = program.global_block().ops
    reshards = [_read_reshard(op) for op in ops if op.name() == "dist_op.reshard"]
    return Partition(program, reshards, gradients, seconds=seconds, pass_seconds=pass_seconds)


def _placements(name, mesh, shardings):
    """Converts the last spec whose key matches a tensor's name to Paddle's placements."""
    spec = ()
    for key, candidate in shardings.items():
        if fnmatchcase(name, key):
            spec = candidate
    placements = dict.fromkeys(mesh, dist.Replicate())
    for dim, entry in enumerate(spec):
        if entry is None:
            continue
        axes = [entry] if isinstance(entry, str) else entry
        for axis in axes:
            placements[axis] = dist.Shard(dim)
    return list(placements.values())


def _sum_of_means(outputs):
    values = [item for item in paddle.utils.flatten(outputs) if isinstance(item, paddle.pir.Value)]
    first, *others = [value.mean() for value in values if paddle.is_floating_point(value)]
    return sum(others, first)


def _run_pass(apply_pass, program):
    """Runs a pass, and returns its duration in seconds."""
    start = time.perf_counter()
    apply_pass(program)
    return time.perf_counter() - start


def _shard_parameters(root, shard):
    """Shards the parameters in place, and maps Paddle's name for each to its attribute path."""
    names, sharded = {}, {}
    for path, layer in root.named_sublayers(include_self=True):
        for key, parameter in layer._parameters.items():
            if parameter is None:
                continue
            if parameter.name not in names:
                names[parameter.name] = f"{path}.{key}".lstrip(".")
                sharded[parameter.name] = shard(names[parameter.name], parameter)
            layer._parameters[key] = sharded[parameter.name]
    return names


def _layout(attribute):
    if not attribute:
        return None
    return Layout(tuple(attribute.dims_mapping), tuple(sorted(attribute.partial_dims)))


def _read_reshard(op):
    source, target = op.operand_source(0), op.result(0)
    return Reshard(
        shape=tuple(source.shape),
        dtype=source.dtype.name.lower(),
        source=_layout(source.dist_attr()),
        target=_layout(target.dist_attr()),
    )


def _read_op(op):
    def layouts(attribute):
        if not attribute:
            return None
        if (array := attribute.as_array_attr()) is not None:
            return [layouts(array[index]) for index in range(len(array))]
        return _layout(attribute.as_tensor_dist_attr())

    operands, results = map(layouts, op.dist_attr.operands()), map(layouts, op.dist_attr.results())
    return DistOp(
        name=op.name().removeprefix("pd_op."),
        operands=dict(zip(op.get_input_names(), operands, strict=False)),
        results=dict(zip(op.get_output_names(), results, strict=False)),
    )


def count_collectives(reshards, mesh):
    """Counts each `(kind, axis, bytes)` that Paddle's reshard functions run for some reshards."""
    axis_names, axis_sizes = list(mesh), list(mesh.values())
    counts = Counter()
    for reshard in reshards:
        for kind, axis, dims_mapping in _expand(reshard, is_1d_mesh=len(mesh) == 1):
            local_shape = [
                size if sharded_by == -1 else ceil(size / axis_sizes[sharded_by])
                for size, sharded_by in zip(reshard.shape, dims_mapping, strict=True)
            ]
            size_bytes = prod(local_shape) * np.dtype(reshard.dtype).itemsize
            counts[kind, axis_names[axis], size_bytes] += 1
    return counts


def _expand(reshard, *, is_1d_mesh):
    """Yields the kind, mesh axis and input dims mapping of each collective of one reshard.

    Paddle gathers from the last dimension to the first, then all-reduces, then reduce-scatters.
    """
    current, target = list(reshard.source.dims_mapping), reshard.target.dims_mapping
    for dim in reversed(range(len(current))):
        axis = current[dim]
        if axis not in (-1, target[dim]):
            kind = "all_to_all" if is_1d_mesh and axis in target else "all_gather"
            yield kind, axis, tuple(current)
            current[dim] = -1
    reduced = sorted(set(reshard.source.partial) - set(reshard.target.partial))
    for axis in reduced:
        if axis not in target:
            yield "all_reduce", axis, tuple(current)
    for axis in reduced:
        if axis in target:
            yield "reduce_scatter", axis, tuple(current)
            current[target.index(axis)] = axis
