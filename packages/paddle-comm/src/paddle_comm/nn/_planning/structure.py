"""Refuses a plan that the types and the order of a model's layers show to be wrong."""

from typing import Any

from paddle import DataParallel, nn

from paddle_comm._private import is_traced, layer_option
from paddle_comm.nn._planning.styles import COLUMNS, Sublayers, join


def check_structure(sublayers: Sublayers, styles: dict[str, str]) -> None:
    for name, layer in sublayers.items():
        subject = repr(name) if name else "the model"
        is_traced_layer = is_traced(layer.forward)
        if (is_traced_layer or isinstance(layer, DataParallel)) and _holds_shard(name, styles):
            # A cached graph would run without collectives, and a reducer expects the full shapes.
            state = "has already run under to_static" if is_traced_layer else "is a DataParallel"
            raise ValueError(f"{subject} {state}. Shard it before that.")
    for name, style in styles.items():
        _check_layer(name, sublayers[name], style)
    for name, layer in sublayers.items():
        if isinstance(layer, nn.MultiHeadAttention):
            _check_attention(name, styles)
        elif type(layer).forward is nn.Sequential.forward:
            _check_sequence(name, layer, styles)


def _holds_shard(name: str, styles: dict[str, str]) -> bool:
    return any(not name or planned.startswith(f"{name}.") for planned in styles)


def _check_layer(name: str, layer: Any, style: str) -> None:
    serial = nn.Embedding if style == "vocab" else nn.Linear
    if type(layer).forward is not serial.forward or "forward" in vars(layer):
        raise ValueError(
            f"{style!r} needs a plain {serial.__name__}, and {name!r} is a {type(layer).__name__} "
            "with a forward of its own. If to_static gave it that, shard it first."
        )
    if "weight" not in dict(layer.named_parameters(include_sublayers=False)):
        raise ValueError(f"the weight of {name!r} is computed, as by weight_norm. Remove that.")
    for option in "max_norm", "scale_grad_by_freq":
        if style == "vocab" and layer_option(layer, option):
            raise ValueError(f"{name!r} has {option} set, which a sharded embedding cannot honour")


def _check_attention(name: str, styles: dict[str, str]) -> None:
    parts = [styles.get(join(name, f"{part}_proj")) for part in ("q", "k", "v", "out")]
    if parts != ["column", "column", "column", "row"] and {*COLUMNS, "row"} & set(parts):
        raise ValueError(
            f"to divide the heads of {name!r}, make q_proj, k_proj and v_proj 'column', and "
            "out_proj 'row'"
        )


def _check_sequence(prefix: str, sequence: nn.Layer, styles: dict[str, str]) -> None:
    """Follow the features through Paddle's own layers, whose effect on them is known."""
    source, width = None, 0  # the last `Linear`, if no unknown layer has come since
    for child, layer in sequence.named_children():
        name = join(prefix, child)
        style, is_sharded = styles.get(name), styles.get(source or "") in COLUMNS
        if source and is_sharded and style != "row" and _needs_all_features(layer, width):
            raise ValueError(
                f"{name!r}, a {type(layer).__name__}, needs all {width} features, but {source!r} "
                f"gives it only this rank's. Make {source!r} 'column_gather'."
            )
        if source and not is_sharded and style == "row" and layer.weight.shape[0] == width:
            raise ValueError(
                f"{name!r} is 'row', but {source!r} gives it all {width} features. Make "
                f"{source!r} 'column', or {name!r} 'row_split'."
            )
        if type(layer) is nn.Linear:
            source, width = name, layer.weight.shape[1]
        elif not _keeps_the_feature_axis(layer):
            source = None


def _keeps_the_feature_axis(layer: nn.Layer) -> bool:
    is_paddles = type(layer).__module__.startswith("paddle.nn.")
    return is_paddles and not layer.sublayers() and not isinstance(layer, nn.Unflatten)


def _needs_all_features(layer: Any, width: int) -> bool:
    if isinstance(layer, nn.Softmax | nn.LogSoftmax):
        return bool(layer_option(layer, "axis") == -1)
    if isinstance(layer, nn.LayerNorm):
        return bool(layer_option(layer, "normalized_shape")[-1] == width)
    return type(layer) is nn.Linear and layer.weight.shape[0] == width
