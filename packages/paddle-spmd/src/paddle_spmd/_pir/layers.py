"""Records a layer's forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import paddle

from paddle_spmd import _private
from paddle_spmd._pir.constant_folding import READS_ONLY_SIZES
from paddle_spmd._pir.low_precision import widen
from paddle_spmd._pir.reader import Handle, Origin, Reader
from paddle_spmd._pir.replay import replay


def read_layer(layer: Any, input_spec: Sequence[Any], *, widen_low_precision: bool) -> Reader:
    """Run `forward` as it is written, or if that is not enough, as `to_static` rewrites it.

    Rewriting takes ten times as long. It is needed for item assignment, for sizes that depend on
    the data, and for Python's built-in functions on tensors.
    """
    specs = _named_specs(layer, input_spec)
    with suppress(Exception):  # an error in the model itself is raised again below
        reader = _read(layer, specs, _run_as_written, widen_low_precision)
        if not reader.has_dynamic_sizes:
            return reader
    reader = _read(layer, specs, _run_rewritten, widen_low_precision)
    if reader.has_dynamic_sizes and any(op.name in READS_ONLY_SIZES for op in reader.ops):
        with suppress(ValueError):  # an op that cannot be built again leaves its sizes unknown
            return replay(reader, {}, widen_low_precision=widen_low_precision)
    return reader


def _named_specs(layer: Any, input_spec: Sequence[Any]) -> list[Any]:
    taken = {name for name, _ in named_tensors(layer)}
    specs: list[Any] = []
    for index, spec in enumerate(input_spec):
        if spec is not None:
            name = spec.name or f"input{index}"
            if -1 in spec.shape:
                shape = list(spec.shape)
                raise ValueError(f"input {name!r} has the shape {shape}: give every size")
            if name in taken:
                raise ValueError(
                    f"another input, or a parameter, is called {name!r}: rename the input"
                )
            taken.add(name)
            spec = paddle.static.InputSpec(spec.shape, spec.dtype, name)
        specs.append(spec)
    return specs


_Run = tuple[Any, Sequence[Handle], Any, tuple[Sequence[Any], Sequence[Handle]]]
"""The program, its arguments, its outputs, and the eager tensors that it uses with their values."""


def _run_as_written(layer: Any, specs: Sequence[Any]) -> _Run:
    program = paddle.static.Program()
    with _private.building(program), _private.capturing_tensors(program) as captured:
        arguments = [
            spec and paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in specs
        ]
        for argument in arguments:
            if argument is not None:
                argument.stop_gradient = False  # as under `to_static`
        outputs = layer(*arguments)
        if _private.has_item_assignments(program):
            raise NotImplementedError
    return program, arguments, outputs, captured.get_params_with_values()


def _run_rewritten(layer: Any, specs: Sequence[Any]) -> _Run:
    def forward(arguments: Any) -> Any:
        return layer(*arguments)

    to_static: Any = paddle.jit.to_static
    traced = to_static(forward, [list(specs)], backend=None, full_graph=True).concrete_program
    return traced.main_program, traced.inputs[0], traced.outputs, traced.parameters


def _read(
    layer: Any, specs: Sequence[Any], run: Callable[..., _Run], widen_low_precision: bool
) -> Reader:
    @paddle.jit.not_to_static
    def start_widening(_: object, arguments: Sequence[Any]) -> None:
        _private.intercept_operands(widen)
        for argument in arguments:
            widen(argument)

    with _private.isolated_tracing(), _tracking_layers(layer) as origins:
        if widen_low_precision:
            layer.register_forward_pre_hook(start_widening)  # `_tracking_layers` removes it
        program, arguments, outputs, (tensors, values) = run(layer, specs)
    outputs = [x for x in paddle.utils.flatten(outputs) if isinstance(x, paddle.pir.Value)]
    if widen_low_precision:
        outputs = list(map(widen, outputs))
    inputs = {spec.name: handle for spec, handle in zip(specs, arguments, strict=True) if spec}
    used = {id(tensor): value for tensor, value in zip(tensors, values, strict=True)}
    owned = {name: tensor for name, tensor in named_tensors(layer) if id(tensor) in used}
    owned_ids = set(map(id, owned.values()))
    external = {tensor.name: tensor for tensor in tensors if id(tensor) not in owned_ids}
    parameter_ids = set(map(id, layer.parameters()))
    reader = Reader(program)
    reader.origins |= origins
    reader.read_forward(
        sources=inputs | {name: used[id(tensor)] for name, tensor in (owned | external).items()},
        inputs=inputs,
        parameters=[name for name, tensor in owned.items() if id(tensor) in parameter_ids],
        outputs=outputs,
    )
    return reader


def named_tensors(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield the parameters and buffers, under every name that they have."""
    for path, layer in root.named_sublayers(include_self=True, remove_duplicate=False):
        for named in layer.named_parameters, layer.named_buffers:
            yield from named(path, include_sublayers=False, remove_duplicate=False)


@contextmanager
def _tracking_layers(root: Any) -> Iterator[dict[int, Origin]]:
    """Yield the layer that ran each op, as in `Reader.origins`. Restore the layers on exit."""
    origins: dict[int, Origin] = {}
    stack = [""]

    def mark() -> None:
        block = paddle.static.default_main_program().global_block()
        if not block.empty():
            origins.setdefault(block.back().id(), Origin(stack[-1]))

    def track(path: str, layer: Any) -> None:
        @paddle.jit.not_to_static
        def enter(*_: object) -> None:
            mark()
            stack.append(path)

        @paddle.jit.not_to_static
        def leave(*_: object) -> None:
            mark()
            stack.pop()

        # Tracing converts `forward` and sets flags, and `forward` may itself store symbolic values.
        for container in vars(layer), *vars(layer).values():
            if isinstance(container, list | dict):
                undo.callback(_refill, container, container.copy())
        if eager := getattr(layer.forward, "dygraph_function", None):  # it was given to `to_static`
            vars(layer)["forward"] = eager
        undo.callback(layer.register_forward_pre_hook(enter).remove)
        undo.callback(layer.register_forward_post_hook(leave).remove)

    with ExitStack() as undo:
        for path, layer in root.named_sublayers(include_self=True):
            track(path, layer)
        yield origins


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
