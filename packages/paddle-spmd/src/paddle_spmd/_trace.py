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
    """Record a model's computation, leaving the model unchanged.

    No weight is read, so a layer may be built under `paddle.LazyGuard()`.

    Args:
        layer: The model, or the path of one saved by `paddle.jit.save`: the prefix that was given
            to it, or the `.json` file.
        input_spec: An `InputSpec` with every size given, or None, for each positional argument of
            `forward`. One with no name is called `input0`, `input1` and so on, by its position.
            A saved model needs it only to fill in dynamic sizes, and keeps its own names.
        training: Also record a loss, the sum of each floating output's mean, and its gradient for
            each trainable parameter. This does not switch between `train()` and `eval()`.

    Raises:
        ValueError: A size is dynamic, the model branches on a tensor's value, there is nothing to
            differentiate, or the file is not a saved model.
        FileNotFoundError: There is no such file.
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
    is_saved = isinstance(layer, str | PathLike)
    if not (is_saved and input_spec is None) and not (
        isinstance(input_spec, Sequence)
        and all(isinstance(spec, paddle.static.InputSpec | None) for spec in input_spec)
    ):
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
    analysis_of(graph)
    return graph
