"""Turns an ordinary model into a tensor-parallel one."""

import zlib
from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import paddle
from paddle.nn import Embedding, Layer, Linear, MultiHeadAttention

from paddle_comm._communicator import Communicator
from paddle_comm._private import embedding_option, is_initialized, is_traced
from paddle_comm.nn._layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from paddle_comm.nn._parameters import (
    GroupLike,
    check_divisible,
    check_one_per_rank,
    communicator_for,
    set_bias,
    shard_parameter,
)

Model = TypeVar("Model", bound=Layer)

_SAMPLED_ELEMENTS = 4096


class _Style(NamedTuple):
    """How a style of the plan converts a layer."""

    serial: type[Layer]
    parallel: type[Layer]
    axes: dict[str, int]  # the sharded axis, by parameter name
    settings: dict[str, Any]  # attributes of the parallel layer


_COLUMN_AXES = {"weight": 1, "bias": 0}
_ROW_AXES = {"weight": 0}
_STYLES = {
    "column": _Style(Linear, ColumnParallelLinear, _COLUMN_AXES, {"gather_output": False}),
    "column_gather": _Style(Linear, ColumnParallelLinear, _COLUMN_AXES, {"gather_output": True}),
    "row": _Style(Linear, RowParallelLinear, _ROW_AXES, {"input_is_parallel": True}),
    "row_split": _Style(Linear, RowParallelLinear, _ROW_AXES, {"input_is_parallel": False}),
    "vocab": _Style(Embedding, VocabParallelEmbedding, _ROW_AXES, {}),
}


def shard(layer: Model, plan: Mapping[str, str], mp_group: GroupLike = None) -> Model:
    """Convert a model to tensor parallelism in place, by sharding the sublayers that a plan names.

    Every rank must call this with the same weights and the same plan. Existing gradients are
    dropped. If the plan is rejected, the model is unchanged. Create the optimizer, and call
    `to_static`, afterwards.

    Args:
        layer: The model, with its weights loaded.
        plan: Maps a sublayer's name, or a pattern such as `"layers.*.q_proj"`, to a style. For a
            `Linear`, `"column"` returns this rank's features, and `"row"` takes this rank's
            features. `"column_gather"` and `"row_split"` take and return replicated values.
            `"vocab"` shards the rows of an `Embedding`.
        mp_group: A group or a `Communicator`. The default is fleet's model-parallel group, or else
            all ranks.

    Returns:
        `layer`. Its sublayers and parameters keep their identity.

    Raises:
        CommError: The ranks could not compare their weights.
        ValueError: A pattern matches no sublayer, a style is unknown or does not fit its layer, the
            ranks cannot divide a size, tied weights would be sharded differently, the model has
            run under `to_static`, or the ranks' weights or plans differ.

    Example:
        ```python
        import paddle
        import paddle_comm.nn

        paddle.distributed.init_parallel_env()  # on two ranks
        paddle.seed(0)  # the same weights on every rank
        model = paddle.nn.Sequential(paddle.nn.Linear(4, 16), paddle.nn.Linear(16, 4))
        paddle_comm.nn.shard(model, {"0": "column", "1": "row"})
        print(list(model[0].weight.shape), list(model[1].weight.shape))  # [4, 8] [8, 4]
        ```
    """
    communicator = communicator_for(mp_group)
    sublayers = dict(layer.named_sublayers(include_self=True, remove_duplicate=False))
    styles = _match_plan(plan, sublayers)
    _check_no_graph(sublayers, styles)
    for name, style in styles.items():
        _check_layer(name, sublayers[name], style, communicator)
    axes = _choose_axes(sublayers, styles)
    attentions = _find_attentions(sublayers, styles, communicator)
    _check_ranks_agree(layer, axes, communicator)

    for parameter in layer.parameters():
        parameter.clear_gradient(False)  # Free the gradient, which has the full shape.
    for name, style in styles.items():
        _convert(sublayers[name], _STYLES[style], communicator)
    for parameter in layer.parameters():
        if (axis := axes[id(parameter)]) is not None:
            shard_parameter(parameter, axis, communicator)
    for attention in attentions:
        attention.num_heads //= communicator.size
    return layer


def _match_plan(plan: Mapping[str, str], sublayers: dict[str, Layer]) -> dict[str, str]:
    """Return the style of each sublayer that the plan matches."""
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        if style not in _STYLES:
            raise ValueError(f"{pattern!r} has the style {style!r}. Use {', '.join(_STYLES)}.")
        names = [name for name in sublayers if name == pattern or fnmatchcase(name, pattern)]
        if not names:
            nearest = get_close_matches(pattern, sublayers, cutoff=0.3)
            hint = f" The nearest are {', '.join(map(repr, nearest))}." if nearest else ""
            raise ValueError(f"{pattern!r} matches no sublayer.{hint}")
        for name in names:
            if styles.setdefault(name, style) != style:
                raise ValueError(f"the plan makes {name!r} both {styles[name]!r} and {style!r}")
    first_names: dict[int, str] = {}
    for name, sublayer in sublayers.items():
        first = first_names.setdefault(id(sublayer), name)
        if styles.get(first) != styles.get(name):
            raise ValueError(f"{first!r} and {name!r} are one layer, so give them one style")
    return styles


def _check_no_graph(sublayers: dict[str, Layer], styles: dict[str, str]) -> None:
    """Reject a traced model, whose cached graph would run on the shards without collectives."""
    for name, sublayer in sublayers.items():
        contains_shard = not name or any(planned.startswith(f"{name}.") for planned in styles)
        if contains_shard and is_traced(sublayer.forward):
            subject = repr(name) if name else "the model"
            raise ValueError(f"{subject} has already run under to_static. Shard it before that.")


def _check_layer(name: str, layer: Any, style: str, communicator: Communicator) -> None:
    serial = _STYLES[style].serial
    if type(layer).forward is not serial.forward or "forward" in vars(layer):
        raise ValueError(
            f"{style!r} needs a plain {serial.__name__}, and {name!r} is a {type(layer).__name__} "
            "with a forward of its own. If to_static gave it that, shard it first."
        )
    if "weight" not in dict(layer.named_parameters(include_sublayers=False)):
        raise ValueError(f"the weight of {name!r} is computed, as by weight_norm. Remove that.")
    if not is_initialized(layer.weight):
        raise ValueError(f"{name!r} has no values yet. Initialize or load it first.")
    axis = _STYLES[style].axes["weight"]
    dimension, length = f"dimension {axis} of {name}.weight", layer.weight.shape[axis]
    if serial is not Embedding:
        check_divisible(dimension, length, communicator)
        return
    check_one_per_rank(dimension, length, communicator)
    for option in "max_norm", "scale_grad_by_freq":
        if embedding_option(layer, option):
            raise ValueError(f"{name!r} has {option} set, which a sharded embedding cannot honour")


def _choose_axes(sublayers: dict[str, Layer], styles: dict[str, str]) -> dict[int, int | None]:
    """Return each parameter's sharded axis by its `id`, with None for a replicated one."""
    axes: dict[int, int | None] = {}
    first_names: dict[int, str] = {}
    for prefix, sublayer in sublayers.items():
        style_axes = _STYLES[styles[prefix]].axes if prefix in styles else {}
        for name, parameter in sublayer.named_parameters(include_sublayers=False):
            first = first_names.setdefault(id(parameter), f"{prefix}.{name}")
            if axes.setdefault(id(parameter), style_axes.get(name)) != style_axes.get(name):
                raise ValueError(
                    f"{first} and {prefix}.{name} are one parameter, which the plan would shard in "
                    "two ways. Shard both alike, or neither."
                )
    return axes


def _find_attentions(
    sublayers: dict[str, Layer], styles: dict[str, str], communicator: Communicator
) -> set[MultiHeadAttention]:
    """Return the `MultiHeadAttention` layers whose heads the plan shards."""
    found = set()
    for name, layer in sublayers.items():
        if not isinstance(layer, MultiHeadAttention):
            continue
        parts = [styles.get(f"{name}.{part}_proj".lstrip(".")) for part in ("q", "k", "v", "out")]
        if parts == ["column", "column", "column", "row"]:
            check_divisible(f"{name}.num_heads", layer.num_heads, communicator)
            found.add(layer)
        elif "column" in parts or "row" in parts:
            raise ValueError(
                f"to divide the heads of {name!r}, make q_proj, k_proj and v_proj 'column', and "
                "out_proj 'row'"
            )
    return found


def _check_ranks_agree(
    layer: Layer, axes: dict[int, int | None], communicator: Communicator
) -> None:
    """Compare the start of each weight, since shards of different models would silently combine."""
    checksums = {}
    for name, parameter in layer.named_parameters():
        if is_initialized(parameter) and not getattr(parameter, "is_distributed", False):
            sample = parameter.detach().reshape([-1])[:_SAMPLED_ELEMENTS].numpy().tobytes()
            checksums[name] = zlib.crc32(sample + str(axes[id(parameter)]).encode())
    # The leading 0 keeps the tensor from being empty.
    own_row = paddle.to_tensor([[0, *checksums.values()]], "int64")
    by_parameter = communicator.all_gather(own_row).numpy().T[1:]
    for name, column in zip(checksums, by_parameter, strict=True):
        if len(set(column)) > 1:
            raise ValueError(
                f"the ranks differ in the values of {name}, or in its plan. Give them one seed or "
                "one checkpoint, or broadcast the parameters."
            )


def _convert(layer: Any, style: _Style, communicator: Communicator) -> None:
    """Change the layer's class, so that its hooks, and every reference to it, stay valid."""
    if isinstance(layer, Embedding):
        count, padding = layer.weight.shape[0], embedding_option(layer, "padding_idx")
        vars(layer).update(
            num_embeddings=count, padding_idx=None if padding is None else padding % count
        )
    elif layer.bias is None:
        set_bias(layer, None)
    layer.__class__ = style.parallel
    vars(layer).update(style.settings, communicator=communicator)
