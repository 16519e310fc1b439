"""Reads a Paddle model into a graph."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_spmd._graph import Graph
from paddle_spmd._planning.graph_analysis import analysis_of
from paddle_spmd._private import import_paddle, missing_kernel, ordinary_mode

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddle.static import InputSpec


def trace(
    layer: "Layer | str | PathLike[str]",
    input_spec: Sequence["InputSpec | None"] | None = None,
    *,
    training: bool = False,
) -> Graph:
    """Record a model's computation as a graph, leaving the model unchanged.

    No weight is read, so a large model can be built under `paddle.LazyGuard()`.

    Args:
        layer: The model, or the path of one that `paddle.jit.save` wrote. The path is either the
            prefix that it was given, or the `.json` file.
        input_spec: For each positional argument of `forward`, an `InputSpec` with every size given,
            or None. Unnamed inputs are called `input0`, `input1` and so on, by position. A saved
            model needs specs only to fill in its dynamic sizes, and keeps its own names.
        training: Also record a loss, which is the sum of each floating output's mean, and its
            gradient for each trainable parameter. This does not switch between `train()` and
            `eval()`.

    Returns:
        The graph, for `propagate` or `search`.

    Raises:
        ValueError: An input size is dynamic, the model branches on a tensor's value, there is
            nothing to differentiate, Paddle has no kernel for an op, or the file is not a saved
            model.
        FileNotFoundError: There is no saved model at the path.
        ModuleNotFoundError: Paddle is not installed.
        RuntimeError: The installed Paddle lacks an internal function that tracing needs.

    Example:
        ```python
        import paddle
        import paddle_spmd

        with paddle.LazyGuard():  # no memory is allocated for the weights
            model = paddle.nn.Linear(65536, 65536)
        spec = paddle.static.InputSpec([8, 65536], "float32", "x")
        graph = paddle_spmd.trace(model, [spec], training=True)
        print(list(graph.sources))  # ['x', 'weight', 'bias']
        ```
    """
    paddle = import_paddle()
    from paddle_spmd._pir.backward import differentiate
    from paddle_spmd._pir.layers import read_layer
    from paddle_spmd._pir.low_precision import LOW_PRECISION_DTYPES, restore_dtype
    from paddle_spmd._pir.quiet import quiet
    from paddle_spmd._pir.saved import read_saved

    if not isinstance(layer, paddle.nn.Layer | str | PathLike):
        raise ValueError(
            f"trace takes a paddle.nn.Layer or a saved model's path, not {type(layer).__name__}"
        )
    if input_spec is None:
        are_specs_valid = isinstance(layer, str | PathLike)  # a saved model has its own
    else:
        are_specs_valid = isinstance(input_spec, Sequence) and all(
            isinstance(spec, paddle.static.InputSpec | None) for spec in input_spec
        )
    if not are_specs_valid:
        raise ValueError(f"input_spec must be a list of InputSpec, not {input_spec!r}")

    def record(low_precision: str | None) -> Graph:
        try:
            if isinstance(layer, str | PathLike):
                reader = read_saved(
                    Path(layer), input_spec, widen_low_precision=bool(low_precision)
                )
            else:
                reader = read_layer(
                    layer, input_spec or (), widen_low_precision=bool(low_precision)
                )
            graph = differentiate(reader) if training else reader.graph()
        except TypeError as error:
            if (missing := missing_kernel(error)) is None:
                raise
            op, dtype = missing
            if dtype in LOW_PRECISION_DTYPES and not low_precision:
                return record(dtype)
            raise ValueError(
                f"this build of Paddle has no {low_precision or dtype} kernel for {op}, and so "
                "refuses to trace it. Write it with simpler ops, or trace with paddlepaddle-gpu."
            ) from error
        return restore_dtype(graph, low_precision) if low_precision else graph

    with quiet(), ordinary_mode():
        graph = record(None)
    analysis_of(graph)  # computed and cached now, for every plan of this graph
    return graph
