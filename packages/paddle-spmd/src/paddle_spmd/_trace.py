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


def trace(layer: "Layer", input_spec: Sequence["InputSpec"]) -> Graph:
    """Record a layer's forward pass, leaving the layer unchanged.

    No weight is read, so the layer may be built under `paddle.LazyGuard()`.

    Args:
        layer: The model.
        input_spec: An `InputSpec` for each argument of `forward`, with every size given. One with
            no name is called `input0`, `input1` and so on, by its position.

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
        isinstance(spec, paddle.static.InputSpec) for spec in input_spec
    ):
        raise ValueError(f"input_spec must be a list of InputSpec, not {input_spec!r}")
    names = [spec.name or f"input{index}" for index, spec in enumerate(input_spec)]
    for name, spec in zip(names, input_spec, strict=True):
        if -1 in spec.shape:
            raise ValueError(f"input {name!r} has the shape {list(spec.shape)}: give every size")
        if names.count(name) > 1:
            raise ValueError(f"two inputs are called {name!r}")

    def forward(arguments: Any) -> Any:
        return layer(*arguments)

    specs: Any = [list(input_spec)]
    with _following_layers(layer) as layer_after:
        static: Any = paddle.jit.to_static(forward, input_spec=specs, full_graph=True)
        traced = static.concrete_program

    reader = _Reader()
    ops = tuple(reader.read(traced.main_program.global_block().ops, layer_after))
    sources = dict(zip(names, map(reader.value, traced.inputs[0]), strict=True))
    used = {tensor.name: value for tensor, value in zip(*traced.parameters, strict=True)}
    for path, sublayer in layer.named_sublayers(include_self=True, remove_duplicate=False):
        own = [
            *sublayer.named_parameters(path, include_sublayers=False, remove_duplicate=False),
            *sublayer.named_buffers(path, include_sublayers=False, remove_duplicate=False),
        ]
        sources |= {name: reader.value(used[t.name]) for name, t in own if t.name in used}
    results = paddle.utils.flatten(traced.outputs)
    outputs = tuple(reader.value(x) for x in results if isinstance(x, paddle.pir.Value))
    return Graph(sources, ops, outputs)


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

        # Tracing converts `forward` and sets flags, on the instance.
        undo.callback(vars(layer).update, dict(vars(layer)))
        undo.callback(vars(layer).clear)
        undo.callback(layer.register_forward_pre_hook(enter).remove)
        undo.callback(layer.register_forward_post_hook(leave).remove)

    with ExitStack() as undo:
        for path, layer in root.named_sublayers(include_self=True):
            follow(path, layer)
        yield layer_after


class _Reader:
    """Converts the ops of Paddle's IR, dissolving those that only pack or unpack lists."""

    def __init__(self) -> None:
        self._known: dict[int, Operand] = {}

    def value(self, source: Any) -> Value:
        (value,) = values_in(self._known[source.hash()])
        return value

    def read(self, ops: Sequence[Any], layer_after: dict[int, str]) -> Iterator[Op]:
        layer = ""
        for op in ops:
            if list(op.blocks()):
                raise ValueError(
                    f"layer {layer!r} branches or loops on a tensor's value, which cannot be "
                    "traced. Trace the layers inside the branch on their own."
                )
            operands = [self._known.get(source.hash()) for source in op.operands_source()]
            dialect, _, name = op.name().partition(".")
            results: Sequence[Operand]
            if op.name() == "builtin.combine":
                results = [tuple(value for item in operands for value in values_in(item))]
            elif op.name() == "builtin.split":
                results = values_in(operands[0])
            elif op.name() == "builtin.slice":
                results = [values_in(operands[0])[op.attrs()["index"]]]
            else:
                attributes = op.attrs()
                constant = attributes["value"] if name in ("full", "full_int_array") else None
                results = [_result(result, layer, constant) for result in op.results()]
                if dialect != "builtin" and name != "data":
                    yield _op(op, name, operands, attributes, results, layer)
            self._known.update(zip((r.hash() for r in op.results()), results, strict=True))
            layer = layer_after.get(op.id(), layer)


def _op(
    op: Any,
    name: str,
    operands: Sequence[Operand],
    attributes: dict[str, Any],
    results: Sequence[Operand],
    layer: str,
) -> Op:
    is_standard = op.name().startswith("pd_op.")
    names = op.get_input_names() if is_standard else map(str, range(len(operands)))
    own = {key: attributes.get(key) for key in op.get_attr_names()} if is_standard else {}
    values = tuple(value for result in results for value in values_in(result))
    return Op(name, dict(zip(names, operands, strict=False)), own, values, layer)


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
