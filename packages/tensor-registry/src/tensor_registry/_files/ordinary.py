"""Loads an ordinary checkpoint, which has only the tensors of `state_dict`."""

import torch

from tensor_registry._checksum import crc
from tensor_registry._files.checkpoint import Checkpoint
from tensor_registry._files.matching import Match
from tensor_registry._scan.exclusion import NO_MATCH, Exclusion
from tensor_registry._tensors import boxes, streams
from tensor_registry._tensors.chunks import copy_bits
from tensor_registry._tensors.parts import FLOATS
from tensor_registry._transfer.arguments import THE_MODEL
from tensor_registry._transfer.plan import report_doubts
from tensor_registry._transfer.writes import Origins, Writes, incomplete_on_error, raise_if_any


def load_ordinary(
    model: object, checkpoint: Checkpoint, exclusion: Exclusion, *, strict: bool
) -> None:
    """Fill the part of each weight that this rank holds. It starts no collective."""
    match = Match(model, checkpoint, exclusion)
    weights = match.weights
    problems, doubts = _judge(match)
    raise_if_any(problems, "Build the model as it was saved, or pass exclude=.")
    names = [*weights, *checkpoint.manifest.tensors]
    report_doubts(doubts | dict.fromkeys(exclusion.unmatched(names), NO_MATCH), strict=strict)
    checkpoint.check_saved()
    if not weights.is_sharded:  # each rank would read every other's shards
        checkpoint.check_archives()

    blocks, tensors = {}, {}
    for name in match.stored:
        for box, tensor in weights[name].blocks:
            label = weights[name].label(name, box)
            blocks[label], tensors[label] = (name, box), tensor
    expected = match.digests(blocks)

    def fill(label: str, destination: torch.Tensor) -> torch.Tensor:
        name, box = blocks[label]
        for piece, values in match.stored[name].pieces(box):
            copy_bits(boxes.select(destination, box, piece), values.to(destination.dtype))
        return destination

    def values(label: str) -> torch.Tensor:
        like = tensors[label]
        return fill(label, torch.empty(like.shape, dtype=like.dtype, device="cpu"))

    reasons = {label: weights[name].readonly_reason for label, (name, _) in blocks.items()}
    readonly = {label: reason for label, reason in reasons.items() if reason}
    streams.wait_for(tensors.values())
    writes = Writes(
        tensors,
        Origins({label: label for label in blocks}, lambda _: expected, values),
        held=crc.digests({label: tensors[label] for label in readonly}),
        readonly=readonly,
        untouched=weights.untouched(filter(exclusion.matches_within, weights)),
    )
    with incomplete_on_error("Load it again."):
        for label, destination in writes.destinations.items():
            fill(label, destination)
        writes.finish(expected, {})


def _judge(match: Match) -> tuple[dict[str, str], dict[str, str]]:
    """Return what prevents the load, and what may make it less than was meant."""
    problems, doubts = {}, {}
    for name in match.missing:
        if name in match.hidden:
            doubts[name] = "is outside state_dict, so the checkpoint lacks it"
        else:
            problems[name] = f"nothing in the source, {match.weights[name]} in the target"
    for name, stored in match.stored.items():
        weight, dtype = match.weights[name], stored.info.torch_dtype
        cause = f"{stored.info} in the source, {weight} in the target"
        are_floats = dtype in FLOATS and weight.dtype in FLOATS
        if weight.problem:
            problems[name] = weight.problem
        elif stored.info.shape != weight.shape or not (dtype == weight.dtype or are_floats):
            problems[name] = cause
        elif dtype != weight.dtype and dtype.itemsize >= weight.dtype.itemsize:
            doubts[name] = f"{cause}, so its values are rounded"
    doubts |= {n: f"{info} in the source, nothing in the target" for n, info in match.extra.items()}
    if not match.stored:
        problems.setdefault(THE_MODEL, "has no weight that the checkpoint has")
    return problems, doubts
