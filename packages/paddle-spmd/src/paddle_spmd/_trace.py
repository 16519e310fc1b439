"""Reads a Paddle model into a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_spmd._graph import Graph
from paddle_spmd._planning.check import needs_gpus
from paddle_spmd._planning.graph_analysis import analysis_of
from paddle_spmd._prediction.quirks import warn_of_other_version
from paddle_spmd._private import import_paddle, ordinary_mode

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddle.static import InputSpec


def trace(
    layer: "Layer | str | PathLike[str]",
    input_spec: Sequence["InputSpec | None"] | Mapping[str, Any] | None = None,
    *,
    training: bool = False,
) -> Graph:
    """Record a model's computation as a graph, leaving the model unchanged.

    No weight is read, so a large model can be built under `paddle.LazyGuard()`. The graph is the
    program that a GPU runs, with its fused kernels, even if Paddle was built for CPUs. It keeps the
    model's own placements and reshards, its `recompute` calls, and an enclosing `auto_cast`.

    A condition or a size that depends on the data takes the value that it has for ordinary data and
    balanced routing. The graph's `assumptions` list each such place.

    Args:
        layer: The model, or the path of one that `paddle.jit.save` wrote. The path is either the
            prefix that it was given, or the `.json` file.
        input_spec: For each positional argument of `forward`, an `InputSpec` with every size given,
            or None. Unnamed inputs are called `input0`, `input1` and so on, by position. Or a
            dict of keyword arguments, whose other values, such as flags, are passed as they are. A
            saved model needs specs only to fill in its dynamic sizes, and keeps its own names.
        training: Also record a loss, and its gradient for each trainable parameter. The loss is the
            output called `loss`, or a scalar first output if an input is called `labels`. Otherwise
            it is the sum of each floating output's mean. This does not switch between `train()` and
            `eval()`.

    Returns:
        The graph, for `propagate` or `search`.

    Raises:
        ValueError: An input size is dynamic, a line of the model cannot be traced, there is
            nothing to differentiate, or the file is not a saved model. An `if` that ordinary data
            sends either way cannot be traced. The message names the line.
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
    from paddle_spmd._pir.gpu_kernels import with_gpu_kernels
    from paddle_spmd._pir.layers import read_layer
    from paddle_spmd._pir.quiet import quiet
    from paddle_spmd._pir.saved import read_saved

    if not isinstance(layer, paddle.nn.Layer | str | PathLike):
        raise ValueError(
            f"trace takes a paddle.nn.Layer or a saved model's path, not {type(layer).__name__}"
        )
    if input_spec is None:
        are_specs_valid = isinstance(layer, str | PathLike)  # a saved model has its own
    elif isinstance(input_spec, Mapping):
        are_specs_valid = all(
            isinstance(key, str) and not isinstance(item, paddle.Tensor)
            for key, item in input_spec.items()
        )
    else:
        are_specs_valid = isinstance(input_spec, Sequence) and all(
            isinstance(spec, paddle.static.InputSpec | None) for spec in input_spec
        )
    if not are_specs_valid:
        raise ValueError(
            f"input_spec must be a list of InputSpec, or a dict of them, not {input_spec!r}"
        )
    warn_of_other_version(paddle.__version__)

    def record(has_flash: bool = True) -> Graph:
        if not isinstance(layer, str | PathLike):
            return read_layer(layer, input_spec or (), training=training, has_flash=has_flash)
        specs = input_spec
        if isinstance(specs, Mapping):
            specs = [
                x and paddle.static.InputSpec(x.shape, x.dtype, key) for key, x in specs.items()
            ]
        reader = read_saved(Path(layer), specs)
        return differentiate(reader) if training else reader.graph()

    with quiet(), ordinary_mode():
        graph = with_gpu_kernels(record)
        has_flash = any(op.name == "flash_attn" for op in graph.ops)
        if has_flash and not needs_gpus(graph, but="flash_attn"):
            on_cpu = with_gpu_kernels(partial(record, has_flash=False))
            if not needs_gpus(on_cpu) and on_cpu.sources.keys() == graph.sources.keys():
                graph = replace(graph, on_cpu=on_cpu)
    analysis_of(graph)  # computed and cached now, for every plan of this graph
    return graph
