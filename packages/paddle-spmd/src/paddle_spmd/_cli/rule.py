"""Queries one rule, and draws the shards of its answer."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table

from paddle_spmd._cli import parsing, shell
from paddle_spmd._inference.description import ABSENT
from paddle_spmd._inference.reshard import reshard
from paddle_spmd._rules import Rule, find_rule
from paddle_spmd._rules.call import Call
from paddle_spmd._sharding import Mesh, Shape, Sharding

_MAX_DEVICES_DRAWN = 64


def run(
    name: str, arguments: Sequence[str], mesh: Mesh, outputs: Sequence[str], *, list_all: bool
) -> dict[str, Any]:
    rule, arguments = find_rule(name), parsing.rejoined(arguments)
    named = [re.fullmatch(r"\s*([A-Za-z_]\w*)\s*=(.*)", argument) for argument in arguments]
    attributes = {found[1]: _attribute(rule, found[1], found[2]) for found in named if found}
    texts = [text for text, found in zip(arguments, named, strict=True) if not found]
    tensors = [parsing.tensor(text, mesh) for text in texts]
    call = Call(rule, *_nested(rule, [shape for shape, _ in tensors]), **attributes)
    given = [sharding for _, sharding in tensors][: len(call.shapes)]
    answer = call.forward(mesh, given)
    if outputs:
        answer = call.backward(mesh, [parsing.sharding(text, mesh) for text in outputs])
    inputs = zip(call.labels, call.shapes, given, answer.inputs, texts, strict=False)
    results = enumerate(zip(call.output_shapes, answer.outputs, strict=True))
    return {
        "op": name,
        "mesh": dict(mesh),
        "inputs": [
            _tensor(label, shape, required_sharding, mesh)
            | {"given": str(current), "reshard": _steps(shape, mesh, current, required_sharding)}
            for label, shape, current, required_sharding, text in inputs
            if text.lower() != "none"
        ],
        "outputs": [
            _tensor(f"output {index}", *result, mesh)
            for index, result in results
            if call.description.outputs[index] is not ABSENT
        ],
        "strategies": list(map(str, call.strategies(mesh))) if list_all else None,
    }


def _attribute(rule: Rule, name: str, text: str) -> Any:
    if name not in rule.attributes:
        raise ValueError(f"{rule.name}: its rule has no attribute {name!r}. {_usage(rule)}")
    value = parsing.attribute(text)
    return [value] if type(value) is int and rule.annotations[name] == Sequence[int] else value


def _usage(rule: Rule) -> str:
    tensors = [
        f"{name.upper()}..." if name in rule.lists else name.upper() for name in rule.tensors
    ]
    words = " ".join([rule.name, *tensors, *(f"{name}=..." for name in rule.attributes)])
    return f"Write `{words} --mesh dp=2,mp=4`, with a tensor as 8x16:dp,- or none."


def _nested(rule: Rule, shapes: list[Shape]) -> list[Any]:
    """Group the shapes by parameter. The first list takes those that no other parameter needs."""
    spare = len(shapes) - len(rule.tensors)
    if spare < 0 or (spare and not rule.lists):
        raise ValueError(
            f"{rule.name}: expected the tensors {', '.join(rule.tensors)}, and got {len(shapes)}. "
            f"{_usage(rule)}"
        )
    rest, nested = iter(shapes), list[Any]()
    for name in rule.tensors:
        if name in rule.lists:
            nested.append([next(rest) for _ in range(1 + spare)])
            spare = 0
        else:
            nested.append(next(rest))
    return nested


def _steps(
    shape: Shape, mesh: Mesh, current: Sharding, required_sharding: Sharding
) -> list[dict[str, Any]] | None:
    if -1 in shape and current != required_sharding:
        return None
    steps = reshard(shape, mesh, current, required_sharding) if current != required_sharding else []
    return [{"kind": step.kind, "axis": step.axis, "bytes": step.bytes} for step in steps]


def _tensor(name: str, shape: Shape, sharding: Sharding, mesh: Mesh) -> dict[str, Any]:
    return {
        "name": name,
        "shape": shape,
        "sharding": str(sharding),
        "cut": [dim for dim, axes in enumerate(sharding.dims) if axes],
        "partial": bool(sharding.partial),
        "blocks": _blocks(shape, sharding, mesh),
    }


def _blocks(shape: Shape, sharding: Sharding, mesh: Mesh) -> list[dict[str, Any]]:
    """Return each distinct shard's ranges along the sharded dimensions, and its ranks."""
    if mesh.devices(mesh) > _MAX_DEVICES_DRAWN:
        return []
    # A dimension of unknown size is drawn with one element for each device.
    sizes = tuple(
        size if size >= 0 else mesh.devices(axes)
        for size, axes in zip(shape, sharding.dims, strict=True)
    )
    blocks: dict[tuple[str, ...], list[int]] = {}
    for rank, device in enumerate(mesh.positions()):
        spans = zip(shape, sharding.dims, sharding.box(sizes, mesh, device), strict=True)
        ranges = tuple(_range_label(size, span) for size, axes, span in spans if axes)
        blocks.setdefault(ranges, []).append(rank)
    return [{"ranges": ranges, "ranks": ranks} for ranges, ranks in blocks.items()]


def _range_label(size: int, span: range) -> str:
    if size < 0:
        return f"part {span.start + 1}"
    return f"{span.start}:{span.stop}" if span else "empty"


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    yield f"{result['op']} on {Mesh(**result['mesh'])}"
    for tensor in *result["inputs"], *result["outputs"]:
        shape = str(list(tensor["shape"])).replace("-1", "?")
        yield f"\n{tensor['name']} {shape} as {tensor['sharding']}"
        if tensor.get("given", tensor["sharding"]) != tensor["sharding"]:
            steps = [f"{step['kind']} on {step['axis']}" for step in tensor["reshard"] or ()]
            how = f", by {', then '.join(steps)}" if steps else ""
            yield f"  from {tensor['given']}{how}"
        if tensor["blocks"]:
            yield _picture(tensor)
    if result["strategies"]:
        yield shell.table(
            "\nEvery sound strategy", ["inputs -> outputs"], zip(result["strategies"])
        )


def _picture(tensor: dict[str, Any]) -> Table:
    """Draw the shards as a grid, with a row for each range of the other sharded dimensions.

    The last sharded dimension runs across, unless it is the only one and is not the tensor's last.
    """
    sharded = tensor["cut"]
    has_columns = len(sharded) > 1 or sharded == [len(tensor["shape"]) - 1]
    row_dims = len(sharded) - 1 if has_columns else len(sharded)
    rows: dict[str, dict[str, str]] = {}
    for block in tensor["blocks"]:
        row, column = ", ".join(block["ranges"][:row_dims]), ", ".join(block["ranges"][row_dims:])
        words = ["ranks" if len(block["ranks"]) > 1 else "rank", *map(str, block["ranks"])]
        if tensor["partial"]:
            words.insert(0, "terms on")
        rows.setdefault(row, {})[column] = " ".join(words)
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    picture = Table(box=box.SQUARE, show_lines=True, show_header=any(columns))
    if row_dims:
        picture.add_column("", style="dim")
    for column in columns:
        picture.add_column(column, justify="center", overflow="fold")
    for row, cells in rows.items():
        label = [row] if row_dims else []
        picture.add_row(*label, *(cells.get(column, "") for column in columns))
    return picture
