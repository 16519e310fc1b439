"""Builds a program again with its sizes known, so that Paddle can infer every shape."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import paddle

from paddle_spmd import _private
from paddle_spmd._graph import Op, Operand, Value, all_values, map_values, values_in
from paddle_spmd._pir.builder import append, attribute_operands, unpacked
from paddle_spmd._pir.constant_folding import fold
from paddle_spmd._pir.reader import Handle, Origin, Reader
from paddle_spmd._sharding import Shape


def replay(old: Reader, input_shapes: Mapping[str, Shape]) -> Reader:
    """Rebuild a program. Sizes that it reads from its own tensors become constants."""
    new, state = Reader(paddle.static.Program()), _Replay(old)
    with _private.building(new.program):
        for index, (name, value) in enumerate(old.sources.items()):
            if value not in state.handles:
                shape, dtype = input_shapes.get(name, value.shape), value.dtype
                state.bind(value, paddle.static.data(f"source{index}", shape, dtype))
        for op in old.ops:
            state.run(op)
            new.mark(Origin(op.layer))
    sources = {name: state.handles[value] for name, value in old.sources.items()}
    new.read_forward(sources, old.inputs, old.parameters, map(state.handles.get, old.outputs))
    return new


class _Replay:
    def __init__(self, old: Reader) -> None:
        self.old = old
        self.handles: dict[Value, Handle] = {}
        self.known: dict[Value, Value] = {}
        """Each old value, with its new shape and constant."""

    def bind(self, value: Value, handle: Handle, constant: Any = None) -> None:
        if value in self.old.handles:
            handle.stop_gradient = self.old.handles[value].stop_gradient
        self.handles[value] = handle
        self.known[value] = replace(value, shape=tuple(handle.shape), constant=constant)

    def run(self, op: Op) -> None:
        operands = {name: map_values(item, self.known.get) for name, item in op.operands.items()}
        results = all_values(op.results)
        if op.operands or op.attributes:
            handle = append(op, self._arguments(op, operands))
            for item, result in zip(op.results.values(), handle.results(), strict=True):
                for value, part in zip(values_in(item), unpacked(result), strict=False):
                    self.bind(value, part)
        if len(results) == 1:
            (value,) = results
            constant = value.constant
            if constant is None:
                constant = fold(op.name, operands, op.attributes, self.known[value])
            if constant is not None:
                self._bind_constant(value, constant)

    def _arguments(self, op: Op, operands: Mapping[str, Operand]) -> dict[str, Any]:
        arguments = {name: map_values(item, self.handles.get) for name, item in op.operands.items()}
        settings = {name: operands[name] for name in attribute_operands(op)}
        for name, item in settings.items():
            if isinstance(item, Value) and item.constant is not None:
                is_list = isinstance(item.constant, list) or prod(item.shape) == 1
                arguments[name] = item.constant if is_list else [item.constant] * prod(item.shape)
        arguments |= op.attributes
        # These two record what was unknown when the op was first built.
        if "infer_flags" in arguments and all(v.constant is not None for v in all_values(settings)):
            arguments["infer_flags"] = [1] * len(arguments["infer_flags"])
        if "target_shape" in arguments and isinstance(like := operands.get("y"), Value):
            arguments["target_shape"] = list(like.shape)
        return arguments

    def _bind_constant(self, value: Value, constant: Any) -> None:
        """Use `full` where possible: Paddle's shape inference reads no other op's contents."""
        shape = self.known.get(value, value).shape
        if prod(shape) == 1 and isinstance(constant, list):
            constant = constant[0]
        handle, dtype = self.handles.get(value), _private.data_type(value.dtype)
        if not isinstance(constant, list):
            handle = paddle.full(shape, constant, dtype)
        elif handle is None:
            handle = paddle.to_tensor(constant, dtype)
        self.bind(value, handle, constant)
