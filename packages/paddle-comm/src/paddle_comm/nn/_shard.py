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
from paddle_comm.nn._layers import (
    ColumnParallelLinear,
    GroupLike,
    RowParallelLinear,
    VocabParallelEmbedding,
    check_divisible,
    check_one_per_rank,
    communicator_for,
    set_bias,
    shard_parameter,
)

Model = TypeVar("Model", bound=Layer)

_SAMPLED_ELEMENTS = 4096


class _Style(NamedTuple):
    serial: type[Layer]
    parallel: type[Layer]
    axes: dict[str, int]  # of the parameters that it cuts
    settings: dict[str, Any]


_COLUMN_AXES, _ROW_AXES = {"weight": 1, "bias": 0}, {"weight": 0}
_STYLES = {
    "column": _Style(Linear, ColumnParallelLinear, _COLUMN_AXES, {"gather_output": False}),
    "column_gather": _Style(Linear, ColumnParallelLinear, _COLUMN_AXES, {"gather_output": True}),
    "row": _Style(Linear, RowParallelLinear, _ROW_AXES, {"input_is_parallel": True}),
    "row_split": _Style(Linear, RowParallelLinear, _ROW_AXES, {"input_is_parallel": False}),
    "vocab": _Style(Embedding, VocabParallelEmbedding, _ROW_AXES, {}),
}


def shard(layer: Model, plan: Mapping[str, str], mp_group: GroupLike = None) -> Model:
    """Keep only this rank's shard of the planned sublayers' weights, in place. Returns `layer`.

    Every rank calls this, with the same weights and plan. Any gradients so far are dropped. A
    refusal changes nothing.

    Args:
        plan: From a sublayer's name, or a pattern such as `"layers.*.q_proj"`, to its style:
            "column" (whose output is this rank's features), "row" (whose input is), "column_gather"
            and "row_split" (which take and give whole values), or "vocab" for an embedding.
        mp_group: As for `ColumnParallelLinear`.
    """
    communicator = communicator_for(mp_group)
    sublayers = dict(layer.named_sublayers(include_self=True, remove_duplicate=False))
    styles = _match(plan, sublayers)
    _check_no_graph(sublayers, styles)
    for name, style in styles.items():
        _check_layer(name, sublayers[name], style, communicator)
    axes = _choose_axes(sublayers, styles)
    attentions = _find_attentions(sublayers, styles, communicator)
    _check_ranks_agree(layer, axes, communicator)

    for parameter in layer.parameters():
        parameter.clear_gradient(False)  # which has the whole weight's shape
    for name, style in styles.items():
        _convert(sublayers[name], _STYLES[style], communicator)
    for parameter in layer.parameters():
        if (axis := axes[id(parameter)]) is not None:
            shard_parameter(parameter, axis, communicator)
    for attention in attentions:
        attention.num_heads //= communicator.size
    return layer


def _match(plan: Mapping[str, str], sublayers: dict[str, Layer]) -> dict[str, str]:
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
    """An old graph would run on the shards without any collective."""
    for name, sublayer in sublayers.items():
        holds_a_shard = not name or any(it.startswith(f"{name}.") for it in styles)
        if holds_a_shard and is_traced(sublayer.forward):
            what = repr(name) if name else "the model"
            raise ValueError(f"{what} has already run under to_static. Shard it before that.")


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
    check = check_one_per_rank if serial is Embedding else check_divisible
    check(f"dimension {axis} of {name}.weight", layer.weight.shape[axis], communicator)
    for option in ("max_norm", "scale_grad_by_freq") if serial is Embedding else ():
        if embedding_option(layer, option):
            raise ValueError(f"{name!r} has {option} set, which a sharded embedding cannot honour")


def _choose_axes(sublayers: dict[str, Layer], styles: dict[str, str]) -> dict[int, int | None]:
    """The axis on which to cut each parameter, by its id."""
    axes: dict[int, int | None] = {}
    first_names: dict[int, str] = {}
    for prefix, sublayer in sublayers.items():
        cuts = _STYLES[styles[prefix]].axes if prefix in styles else {}
        for name, parameter in sublayer.named_parameters(include_sublayers=False):
            first = first_names.setdefault(id(parameter), f"{prefix}.{name}")
            if axes.setdefault(id(parameter), cuts.get(name)) != cuts.get(name):
                raise ValueError(
                    f"{first} and {prefix}.{name} are one parameter, which the plan would cut in "
                    "two ways. Shard both alike, or neither."
                )
    return axes


def _find_attentions(
    sublayers: dict[str, Layer], styles: dict[str, str], communicator: Communicator
) -> set[MultiHeadAttention]:
    """Paddle's attention layers that are left with a share of their heads."""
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
    """Shards of different models would join without a sign, so compare the start of each weight."""
    checksums = {}
    for name, parameter in layer.named_parameters():
        if is_initialized(parameter) and not getattr(parameter, "is_distributed", False):
            sample = parameter.detach().reshape([-1])[:_SAMPLED_ELEMENTS].numpy().tobytes()
            checksums[name] = zlib.crc32(sample + str(axes[id(parameter)]).encode())
    rows = communicator.all_gather(paddle.to_tensor([[0, *checksums.values()]], "int64")).numpy()
    for name, column in zip(checksums, rows.T[1:], strict=True):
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
