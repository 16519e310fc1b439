"""Reads a model saved by `paddle.jit.save`, from its `.json` file alone."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_spmd import _private
from paddle_spmd._pir.reader import Handle, Origin, Reader
from paddle_spmd._pir.replay import replay
from paddle_spmd._sharding import Shape

_SAVE_AGAIN = "Save the model with paddle.jit.save, by this version of Paddle."
_ROLES = {"w_0": "weight", "b_0": "bias"}


def read_saved(path: Path, input_spec: Sequence[Any] | None) -> Reader:
    reader = Reader(_load(path))
    ops = reader.program.global_block().ops
    calls = {op.id(): _call_of(op) for op in ops}
    layers = _layer_paths(calls.values())
    reader.origins |= {key: Origin(layers[call]) for key, call in calls.items()}

    inputs = {op.attrs()["name"]: op.result(0) for op in ops if op.name() == "pd_op.data"}
    sources, parameters = dict(inputs), []
    order = {key: index for index, key in enumerate(calls)}
    stored = [op for op in ops if op.name() == "builtin.parameter"]
    for op in reversed(stored):  # Paddle puts each new parameter first
        tensor, name = op.result(0), op.attrs()["parameter_name"]
        if users := [user.id() for user in tensor.all_used_ops() if user.id() in order]:
            owner = reader.origins[min(users, key=order.__getitem__)].layer
            role = name.rpartition(".")[2].partition("_deepcopy")[0]
            structured = f"{owner}.{_ROLES.get(role, role)}".lstrip(".")
            name = name if structured in sources else structured
            sources[name] = tensor
            if not tensor.stop_gradient or re.fullmatch(r"[wb]_\d+", role):
                parameters.append(name)
    outputs = [op.operand_source(0) for op in ops if op.name() == "pd_op.fetch"]
    shapes = _input_shapes(inputs, input_spec)
    reader.read_forward(sources, inputs, parameters, outputs)
    is_dynamic = reader.has_dynamic_sizes or any(-1 in x.shape for x in inputs.values())
    return replay(reader, shapes) if is_dynamic else reader


def _load(path: Path) -> Any:
    file = Path(f"{path}.json")
    if not file.is_file():
        file = path.with_suffix(".json") if path.suffix in (".pdiparams", ".pdmodel") else path
    if not file.is_file():
        if path.suffix == ".pdmodel" or Path(f"{path}.pdmodel").is_file():
            raise ValueError(f"{path} is in the format of Paddle 2. {_SAVE_AGAIN}")
        raise FileNotFoundError(
            f"there is no saved model at {path}. Give the path that paddle.jit.save was given, or "
            "the .json file that it wrote."
        )
    try:
        with file.open("rb") as stream:  # a file of weights is refused without reading it all
            is_program = stream.peek(1).lstrip().startswith(b"{")
            is_program = is_program and json.load(stream)["base_code"]["magic"] == "pir"
    except (ValueError, KeyError, TypeError):
        is_program = False
    if not is_program:
        raise ValueError(f"{file} is not a saved model's program, or is damaged. {_SAVE_AGAIN}")
    try:
        program = _private.load_program(file)
    except _private.UnsupportedPaddleError:
        raise
    except Exception as error:  # Paddle raises many kinds
        raise ValueError(
            f"Paddle cannot read {file}: {str(error).strip()} {_SAVE_AGAIN}"
        ) from error
    if not all(op.name() for op in program.global_block().ops):
        raise ValueError(
            f"{file} has an op that this Paddle does not know. If it is a custom op, import its "
            f"package first. {_SAVE_AGAIN}"
        )
    return program


def _input_shapes(inputs: Mapping[str, Handle], specs: Sequence[Any] | None) -> dict[str, Shape]:
    shapes = {name: tuple(handle.shape) for name, handle in inputs.items()}
    names = list(shapes)
    if len(specs or ()) > len(names):
        raise ValueError(f"input_spec is too long: the saved model's inputs are {names}")
    for name, spec in zip(names, specs or (), strict=False):
        if spec is None:
            continue
        name = spec.name or name
        if name not in inputs:
            raise ValueError(f"the saved model has no input {name!r}: its inputs are {names}")
        saved = tuple(inputs[name].shape)
        if len(saved) != len(spec.shape) or any(
            size not in (-1, given) for size, given in zip(saved, spec.shape, strict=True)
        ):
            raise ValueError(
                f"input {name!r} was saved with the shape {list(saved)}, not {list(spec.shape)}. "
                "Only a size that was saved as None can be chosen."
            )
        shapes[name] = tuple(spec.shape)
    for name, shape in shapes.items():
        if -1 in shape:
            raise ValueError(
                f"input {name!r} has the shape {list(shape)}: give every size in input_spec"
            )
    return shapes


_Call = tuple[str, ...]
"""The classes of the running layers, outermost first. Later calls of one class are numbered."""


def _call_of(op: Handle) -> _Call:
    path = op.str_attr("struct_name") if op.has_attr("struct_name") else ""
    return tuple(filter(None, path.split("/")))


def _layer_paths(calls: Iterable[_Call]) -> dict[_Call, str]:
    """Name layers by their classes, as `Block.1.Attention.Linear_2`.

    The file does not record the names of attributes. Repeated layers that have sublayers are
    numbered as in a `LayerList`.
    """
    nested = dict.fromkeys(call[:depth] for call in calls for depth in range(1, len(call) + 1))
    parents = {call[:-1] for call in nested}
    alike: dict[tuple[_Call, str], list[_Call]] = defaultdict(list)
    for call in nested:
        alike[call[:-1], re.sub(r"_\d+$", "", call[-1])].append(call)
    paths: dict[_Call, str] = {(): ""}
    for (parent, kind), siblings in alike.items():
        separator = "_" if parents.isdisjoint(siblings) else "."
        for index, call in enumerate(siblings):
            name = f"{kind}{separator}{index}" if len(siblings) > 1 else kind
            paths[call] = f"{paths[parent]}.{name}".lstrip(".")
    return paths
