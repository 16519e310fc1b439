"""Reads and writes a plan as JSON. The `msgspec` records below are version 1 of the format."""

import json
import os
from collections.abc import Mapping
from math import isfinite
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from paddle_spmd._graph import Graph, Op, Operand, Value, all_values, map_values
from paddle_spmd._planning.annotations import resolve_annotations
from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._planning.files import write_atomically
from paddle_spmd._planning.results import Collective, Memory
from paddle_spmd._sharding import Mesh, Sharding, Spec

FORMAT, VERSION = "paddle-spmd-plan", 1
MAX_BYTES = 2**30

_Index = Annotated[int, msgspec.Meta(ge=0)]
_Operands = dict[str, _Index | list[_Index] | None]
_Spec = list[str | list[str] | None]


class PlanFields(NamedTuple):
    """The fields of a `Plan`. That class calls this module, so this module does not import it."""

    mesh: Mesh
    collectives: list[Collective]
    outputs: list[Sharding]
    unknown_ops: list[str]
    shardings: Mapping[str, Spec]
    seconds: float
    memory: Memory
    cluster: Cluster
    dynamic: bool
    graph: Graph


class _Op(msgspec.Struct):
    name: str
    operands: _Operands
    attributes: dict[str, Any]
    results: _Operands
    layer: str
    backward: bool
    forward: _Index | None


class _Graph(msgspec.Struct):
    """Values and ops are referred to by their positions."""

    values: list[tuple[list[int], str, int, str, Any]]
    """Each one's shape, dtype, item size, layer and constant."""
    sources: dict[str, _Index]
    inputs: list[str]
    parameters: list[str]
    ops: list[_Op]
    outputs: list[_Index]
    loss: _Index | None
    gradients: list[tuple[_Index, _Index]]


class _Output(msgspec.Struct):
    spec: _Spec
    partial: dict[str, str]


class _File(msgspec.Struct):
    format: str
    version: int
    mesh: list[tuple[str, int]]
    shardings: dict[str, _Spec]
    dynamic: bool
    cluster: Cluster
    seconds: float
    memory: dict[str, int]
    collectives: list[Collective]
    outputs: list[_Output]
    unknown_ops: list[str]
    graph: _Graph


def save(plan: PlanFields, path: str | os.PathLike[str]) -> None:
    record = _File(
        format=FORMAT,
        version=VERSION,
        mesh=list(plan.mesh.items()),
        shardings={name: _spec(Sharding.of(spec)) for name, spec in plan.shardings.items()},
        dynamic=plan.dynamic,
        cluster=plan.cluster,
        seconds=plan.seconds,
        memory=plan.memory._asdict(),
        collectives=plan.collectives,
        outputs=[_Output(_spec(output), dict(sorted(output.partial))) for output in plan.outputs],
        unknown_ops=plan.unknown_ops,
        graph=_graph_record(plan.graph),
    )
    write_atomically(Path(path), msgspec.json.encode(record) + b"\n")


def is_plan(path: Path) -> bool:
    """Return whether a file begins as a plan does, and not as a saved model does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(1024).replace(b"\0", b"")


def load(path: str | os.PathLike[str]) -> PlanFields:
    if Path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than a plan can be, which is {MAX_BYTES >> 30} GiB")
    try:
        content = json.loads(Path(path).read_bytes())  # in any encoding that an editor saves
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a saved plan, since it is not JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a saved plan. Give a file that Plan.save wrote.")
    if content.get("version") != VERSION:
        raise ValueError(
            f"{path} is a plan of version {content.get('version')}, and this release reads "
            f"version {VERSION}. Upgrade paddle-spmd."
        )
    try:
        return _plan_fields(msgspec.convert(content, _File))
    except (ValueError, TypeError, IndexError, KeyError) as error:
        raise ValueError(f"{path} is damaged ({error}). Save the plan again.") from None


def _plan_fields(record: _File) -> PlanFields:
    mesh, graph = Mesh(**dict(record.mesh)), _graph(record.graph)
    resolve_annotations(graph, mesh, record.shardings)  # it raises if they do not fit the graph
    return PlanFields(
        mesh=mesh,
        collectives=record.collectives,
        outputs=[Sharding.of(output.spec, output.partial) for output in record.outputs],
        unknown_ops=record.unknown_ops,
        shardings={name: Sharding.of(spec).spec for name, spec in record.shardings.items()},
        seconds=record.seconds,
        memory=Memory(**record.memory),
        cluster=record.cluster,
        dynamic=record.dynamic,
        graph=graph,
    )


def _spec(sharding: Sharding) -> _Spec:
    return [list(entry) if isinstance(entry, tuple) else entry for entry in sharding.spec]


def _graph_record(graph: Graph) -> _Graph:
    used = (
        value
        for op in graph.ops
        for side in (op.operands, op.results)
        for value in all_values(side)
    )
    distinct = dict.fromkeys([*graph.sources.values(), *used, *graph.outputs])
    values = {value: position for position, value in enumerate(distinct)}
    ops = {op: position for position, op in enumerate(graph.ops)}

    def indices(named: Mapping[str, Operand]) -> _Operands:
        return {name: map_values(item, values.__getitem__) for name, item in named.items()}

    return _Graph(
        values=[
            (list(v.shape), v.dtype, v.itemsize, v.layer, _encode_numbers(v.constant))
            for v in values
        ],
        sources={name: values[value] for name, value in graph.sources.items()},
        inputs=list(graph.inputs),
        parameters=list(graph.parameters),
        ops=[
            _Op(
                name=op.name,
                operands=indices(op.operands),
                attributes={name: _encode_numbers(item) for name, item in op.attributes.items()},
                results=indices(op.results),
                layer=op.layer,
                backward=op.backward,
                forward=ops[op.forward] if op.forward else None,
            )
            for op in graph.ops
        ],
        outputs=[values[value] for value in graph.outputs],
        loss=values[graph.loss] if graph.loss else None,
        gradients=[(values[value], values[grad]) for value, grad in graph.gradients.items()],
    )


def _graph(record: _Graph) -> Graph:
    values = [
        Value(tuple(shape), dtype, itemsize, layer, _decode_numbers(constant))
        for shape, dtype, itemsize, layer, constant in record.values
    ]

    def operand(position: int | list[int] | None) -> Operand:
        if isinstance(position, list):
            return tuple(values[index] for index in position)
        return None if position is None else values[position]

    def operands(named: _Operands) -> dict[str, Operand]:
        return {name: operand(position) for name, position in named.items()}

    ops: list[Op] = []
    for op in record.ops:
        attributes = {name: _decode_numbers(item) for name, item in op.attributes.items()}
        forward = None if op.forward is None else ops[op.forward]
        ops.append(
            Op(
                name=op.name,
                operands=operands(op.operands),
                attributes=attributes,
                results=operands(op.results),
                layer=op.layer,
                backward=op.backward,
                forward=forward,
            )
        )
    sources = {name: values[position] for name, position in record.sources.items()}
    if missing := {*record.inputs, *record.parameters} - sources.keys():
        raise ValueError(f"its graph lacks {min(missing)!r}")
    return Graph(
        sources=sources,
        ops=tuple(ops),
        outputs=tuple(values[position] for position in record.outputs),
        inputs=tuple(record.inputs),
        parameters=tuple(record.parameters),
        loss=None if record.loss is None else values[record.loss],
        gradients={values[value]: values[gradient] for value, gradient in record.gradients},
    )


def _encode_numbers(item: Any) -> Any:
    """Write the numbers that JSON lacks as text: NaN, infinities (in masks) and complex ones."""
    if isinstance(item, list | tuple):
        return list(map(_encode_numbers, item))
    if isinstance(item, complex) or (isinstance(item, float) and not isfinite(item)):
        return {"number": repr(item)}
    return item


def _decode_numbers(item: Any) -> Any:
    if isinstance(item, dict):
        return (complex if "j" in item["number"] else float)(item["number"])
    return list(map(_decode_numbers, item)) if isinstance(item, list) else item
