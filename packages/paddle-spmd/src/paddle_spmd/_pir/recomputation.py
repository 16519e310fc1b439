"""Runs the ops of each `recompute` call again in the backward pass, as Paddle does."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from paddle_spmd._graph import Graph, Op, Operand, Value, all_values, map_values


def with_recomputation(graph: Graph, segments: Mapping[Op, int]) -> Graph:
    """Copy each segment to just before its first gradient op, and have those read the copies.

    The first run's results then have no later reader, and so leave the memory at once.
    """
    members: dict[int, list[Op]] = defaultdict(list)
    for op in graph.ops:
        if op in segments:
            members[segments[op]].append(op)
    if not members:
        return graph
    segment_of = {v: n for n, ops in members.items() for op in ops for v in all_values(op.results)}
    # What the rest of the forward pass reads is in memory anyway, for the gradients of its readers.
    exported = {
        value
        for op in graph.ops
        if not op.backward
        for value in all_values(op.operands)
        if segment_of.get(value) != segments.get(op)
    }
    copies: dict[Value, Value] = {}
    copied_ops: dict[Op, Op] = {}
    ops = []

    def operands_of(op: Op, segment: int | None) -> dict[str, Operand]:
        def current(value: Value) -> Value:
            is_kept = value in exported and segment_of.get(value) != segment
            return value if is_kept else copies.get(value, value)

        return {name: map_values(item, current) for name, item in op.operands.items()}

    def run_again(segment: int) -> None:
        for op in members.pop(segment, ()):
            operands = operands_of(op, segment)
            copies.update((value, replace(value)) for value in all_values(op.results))
            results = {name: map_values(item, copies.get) for name, item in op.results.items()}
            copied_ops[op] = replace(op, operands=operands, results=results, backward=True)
            ops.append(copied_ops[op])

    for op in graph.ops:
        if op.backward:
            own = segments.get(op.forward) if op.forward else None
            inner = (segment_of.get(v) for v in all_values(op.operands) if v not in exported)
            for segment in filter(None, [own, *inner]):
                run_again(segment)
            forward = op.forward and copied_ops.get(op.forward, op.forward)
            copied_ops[op] = replace(op, operands=operands_of(op, own), forward=forward)
        ops.append(copied_ops[op] if op.backward else op)
    return replace(graph, ops=tuple(ops))
