"""Reads a Paddle layer into a graph. The only module that uses Paddle."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from paddle_spmd._graph import Graph, Op, Operand, Value, values_in

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddle.static import InputSpec

INSTALL_PADDLE = (
    "Paddle is not installed. For CPU: pip install paddlepaddle. For GPU: install "
    "paddlepaddle-gpu 3.3 or later, by https://www.paddlepaddle.org.cn/en/install/quick"
)
_READS_NO_DATA = ("numel", "shape", "shape64")


def trace(layer: "Layer", input_spec: Sequence["InputSpec | None"]) -> Graph:
    """Record a layer's forward pass, leaving the layer unchanged.

    No weight is read, so the layer may be built under `paddle.LazyGuard()`.

    Args:
        layer: The model.
        input_spec: An `InputSpec` with every size given, or None, for each positional argument of
            `forward`. One with no name is called `input0`, `input1` and so on, by its position.

    Raises:
        ValueError: A size is dynamic, or the model branches on a tensor's value.
    """
    try:
        import paddle
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(INSTALL_PADDLE, name="paddle") from error

    if not isinstance(layer, paddle.nn.Layer):
        raise ValueError(f"trace takes a paddle.nn.Layer, not {type(layer).__name__}")
    if not isinstance(input_spec, Sequence) or not all(
        isinstance(spec, paddle.static.InputSpec | None) for spec in input_spec
    ):
        raise ValueError(f"input_spec must be a list of InputSpec, not {input_spec!r}")
    tensors = dict(_named_tensors(layer))
    positions: dict[str, int] = {}
    for index, spec in enumerate(input_spec):
        if spec is None:
            continue
        name = spec.name or f"input{index}"
        if -1 in spec.shape:
            raise ValueError(f"input {name!r} has the shape {list(spec.shape)}: give every size")
        if name in positions or name in tensors:
            raise ValueError(f"another input, or a parameter, is called {name!r}: rename the input")
        positions[name] = index

    def forward(arguments: Any) -> Any:
        return layer(*arguments)

    specs: Any = [list(input_spec)]
    with _following_layers(layer) as layer_after:
        static: Any = paddle.jit.to_static(forward, input_spec=specs, full_graph=True)
        traced = static.concrete_program

    reader = _Reader()
    ops = tuple(reader.read(traced.main_program.global_block().ops, layer_after))
    used = {tensor.name: value for tensor, value in zip(*traced.parameters, strict=True)}
    roots = {name: traced.inputs[0][index] for name, index in positions.items()}
    roots |= {name: used[tensor.name] for name, tensor in tensors.items() if tensor.name in used}
    sources = {name: reader.defined[root.hash()] for name, root in roots.items()}
    results = [x for x in paddle.utils.flatten(traced.outputs) if isinstance(x, paddle.pir.Value)]
    outputs = tuple(value for x in results for value in values_in(reader.latest[x.hash()]))
    return Graph(sources, ops, outputs)


def _named_tensors(root: Any) -> Iterator[tuple[str, Any]]:
    """Parameters and buffers, under every name that they have."""
    for path, layer in root.named_sublayers(include_self=True, remove_duplicate=False):
        for named in layer.named_parameters, layer.named_buffers:
            yield from named(path, include_sublayers=False, remove_duplicate=False)


@contextmanager
def _following_layers(root: "Layer") -> Iterator[dict[int, str]]:
    """Yield, by op id, the layer that runs after each op at which it changes. Then undo all."""
    import paddle

    layer_after: dict[int, str] = {}
    stack = [""]

    def note() -> None:
        block = paddle.static.default_main_program().global_block()
        layer_after[block.back().id()] = stack[-1]

    def follow(path: str, layer: Any) -> None:
        @paddle.jit.not_to_static
        def enter(*_: object) -> None:
            stack.append(path)
            note()

        @paddle.jit.not_to_static
        def leave(*_: object) -> None:
            stack.pop()
            note()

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
            follow(path, layer)
        yield layer_after


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


class _Reader:
    """Converts the ops of Paddle's IR, dissolving those that only pack or unpack lists."""

    def __init__(self) -> None:
        self.defined: dict[int, Any] = {}
        self.latest: dict[int, Operand] = {}
        """Differs from `defined` for a value that an op has since overwritten."""

    def read(self, ops: Sequence[Any], layer_after: dict[int, str]) -> Iterator[Op]:
        layer = ""
        for op in ops:
            if list(op.blocks()):
                raise ValueError(
                    f"layer {layer!r} branches or loops on a tensor's value, which cannot be "
                    "traced. Trace the layers inside the branch on their own."
                )
            operands = [self.latest.get(source.hash()) for source in op.operands_source()]
            results = _results(op, operands, layer)
            if not op.name().startswith("builtin.") and op.name() != "pd_op.data":
                yield _op(op, operands, results, layer)
            self._bind(op, results)
            layer = layer_after.get(op.id(), layer)

    def _bind(self, op: Any, results: Sequence[Operand]) -> None:
        new = dict(zip((result.hash() for result in op.results()), results, strict=True))
        self.defined |= new
        self.latest |= new
        if op.name().endswith("_") and results:  # Paddle's mark of an op that works in place
            overwritten = op.operand_source(1 if op.name() == "pd_op.assign_out_" else 0)
            self.latest[overwritten.hash()] = results[0]


def _results(op: Any, operands: Sequence[Operand], layer: str) -> Sequence[Operand]:
    if op.name() == "builtin.combine":
        return [tuple(value for item in operands for value in values_in(item))]
    if op.name() == "builtin.split":
        return values_in(operands[0])
    if op.name() == "builtin.slice":
        return [values_in(operands[0])[op.attrs()["index"]]]
    constant = op.attrs()["value"] if op.name() in ("pd_op.full", "pd_op.full_int_array") else None
    return [_result(result, layer, constant) for result in op.results()]


def _op(op: Any, operands: Sequence[Operand], results: Sequence[Operand], layer: str) -> Op:
    dialect, _, name = op.name().partition(".")
    is_standard, attributes = dialect == "pd_op", op.attrs()
    names = op.get_input_names() if is_standard else map(str, range(len(operands)))
    read = {} if name in _READS_NO_DATA else dict(zip(names, operands, strict=False))
    own = {key: attributes.get(key) for key in op.get_attr_names()} if is_standard else {}
    values = tuple(value for result in results for value in values_in(result))
    return Op(name, read, own, values, layer)


def _result(result: Any, layer: str, constant: Any) -> Operand:
    from paddle.base.core import size_of_dtype

    if not result.initialized():  # an optional result that is absent
        return None
    if result.is_combine():
        types = result.type().as_vec_type().as_list()
        return tuple(Value(tuple(item.shape), size_of_dtype(item.dtype), layer) for item in types)
    if isinstance(constant, float) and constant.is_integer():  # axes arrive as floats
        constant = int(constant)
    return Value(tuple(result.shape), size_of_dtype(result.dtype), layer, constant)
