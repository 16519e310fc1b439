"""Turns a plan into everything that `shard` will change, without changing anything."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import paddle
from paddle.nn import Layer

from paddle_comm._communicator import Communicator
from paddle_comm._private import is_initialized
from paddle_comm.nn._checks.model import Count
from paddle_comm.nn._layout import Layout
from paddle_comm.nn._parameters import check_divisible, check_one_per_rank
from paddle_comm.nn._planning.pairs import Pair, find_pairs
from paddle_comm.nn._planning.projections import Doubt, plan_lone_projection, plan_projections
from paddle_comm.nn._planning.structure import check_structure
from paddle_comm.nn._planning.styles import COLUMNS, Sublayers, join, match_plan

_SAMPLED_ELEMENTS = 4096


@dataclass
class Changes:
    """It refers to layers by name, so it also applies to a copy of the model."""

    communicator: Communicator
    styles: dict[str, str]
    layouts: dict[str, dict[str, Layout]] = field(default_factory=dict)  # by layer and parameter
    pairs: list[Pair] = field(default_factory=list)
    counts: list[Count] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


def sublayers_of(model: Layer) -> Sublayers:
    return dict(model.named_sublayers(include_self=True, remove_duplicate=False))


def plan_changes(
    model: Layer, plan: Mapping[str, str], communicator: Communicator, *, is_verified: bool
) -> Changes:
    """Every rank must call this. A plan that will be verified is taken as it is written."""
    sublayers = sublayers_of(model)
    changes = Changes(communicator, match_plan(plan, sublayers))
    check_structure(sublayers, changes.styles)
    weights = _plan_pairs(sublayers, changes, is_verified) if communicator.size > 1 else {}
    first_names: dict[int, str] = {}
    for name, layer in sublayers.items():
        if name in changes.styles:
            first = first_names.setdefault(id(layer), name)
            style = changes.styles[name] = changes.styles[first]
            layout = weights.get(first) or _plain_layout(first, layer, style, communicator)
            layout.is_stored_whole |= style == "column_gather"  # It may be fused.
            changes.layouts[name] = {"weight": layout}
            if layout.axis == 1 and layer.bias is not None:
                changes.layouts[name]["bias"] = layout.on_axis(0)
    _check_ranks_agree(model, _describe_parameters(sublayers, changes), communicator)
    return changes


def _plan_pairs(sublayers: Sublayers, changes: Changes, is_verified: bool) -> dict[str, Layout]:
    styles = changes.styles
    weights: dict[str, Layout] = {}
    counts: dict[tuple[str, str], Count] = {}
    for pair in find_pairs(sublayers, styles):
        if all(name in styles for name in (*pair.columns, *pair.late_columns, pair.row)):
            found = plan_projections(pair, sublayers, styles, changes.communicator, is_verified)
            if found.doubt is not None:
                changes.doubts.append(found.doubt)
                styles |= dict.fromkeys(found.columns, "column_gather") | {pair.row: "row_split"}
                # The layer that counts the heads may also hold an attention that is divided.
                counts = {count[:2]: count for count in found.counts} | counts
                continue
            counts |= {count[:2]: count for count in found.counts}
            weights |= found.layouts
            pair = pair._replace(columns=found.columns)
        changes.pairs.append(pair)
    changes.counts = list(counts.values())
    return weights


def _plain_layout(name: str, layer: Layer, style: str, communicator: Communicator) -> Layout:
    rows, columns = layer.weight.shape
    if style in (*COLUMNS, "column_gather"):
        style = style if communicator.size > 1 else "column"
        return plan_lone_projection(name, style, columns, communicator)
    check = check_one_per_rank if style == "vocab" else check_divisible
    check(f"dimension 0 of {name}.weight", rows, communicator)
    return Layout.even(communicator, 0, rows)


def _describe_parameters(sublayers: Sublayers, changes: Changes) -> dict[int, str]:
    """Return each parameter's layout as text, by its `id`, after checking that it has only one."""
    descriptions: dict[int, str] = {}
    first_names: dict[int, str] = {}
    for prefix, sublayer in sublayers.items():
        for name, parameter in sublayer.named_parameters(include_sublayers=False):
            layout = changes.layouts.get(prefix, {}).get(name)
            description = str(layout and (layout.axis, layout.spans))
            first = first_names.setdefault(id(parameter), join(prefix, name))
            if descriptions.setdefault(id(parameter), description) != description:
                raise ValueError(
                    f"{first} and {join(prefix, name)} are one parameter, which the plan would "
                    "shard in two ways. Shard both alike, or neither."
                )
    return descriptions


def _check_ranks_agree(model: Layer, layouts: dict[int, str], communicator: Communicator) -> None:
    """Compare the start of each weight, since shards of different models would silently combine."""
    checksums = {}
    for name, parameter in model.named_parameters():
        if not getattr(parameter, "is_distributed", False):
            sample = b""
            if is_initialized(parameter):
                sample = parameter.detach().reshape([-1])[:_SAMPLED_ELEMENTS].numpy().tobytes()
            checksums[name] = zlib.crc32(sample + layouts[id(parameter)].encode())
    # The leading 0 keeps the tensor from being empty.
    own_row = paddle.to_tensor([[0, *checksums.values()]], "int64")
    by_parameter = communicator.all_gather(own_row).numpy().T[1:]
    for name, column in zip(checksums, by_parameter, strict=True):
        if len(set(column)) > 1:
            raise ValueError(
                f"the ranks differ in the values of {name}, or in its plan. Give them one seed or "
                "one checkpoint, or broadcast the parameters."
            )
