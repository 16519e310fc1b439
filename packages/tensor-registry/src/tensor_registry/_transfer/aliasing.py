"""Finds, before any write, the target tensors whose shared memory cannot hold their new values."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from tensor_registry._checksum.crc import crc
from tensor_registry._tensors.chunks import write
from tensor_registry._tensors.memory import ALIGNMENT, View, overlapping


class Claim(NamedTuple):
    """After a copy, the elements at `place` must equal those now at `origin`."""

    path: str
    place: View
    origin: View


def clashes(group: list[Claim]) -> Iterator[tuple[Claim, Claim]]:
    """The claims of one group that put elements from two origins in one place."""
    if len({_shift(claim) for claim in group}) == 1 and all(map(_keeps_layout, group)):
        return
    for column in _columns(group):
        yield from _pairwise(column)


def _columns(group: list[Claim]) -> Iterable[list[Claim]]:
    """Columns of one matrix all span it. Fold its rows together, and most no longer meet."""
    widths = [claim.place.layout.dtype.itemsize for claim in group]
    pitches = {
        max(c.place.layout.strides, default=0) * w for c, w in zip(group, widths, strict=True)
    }
    if len(pitches) > 1 or not (pitch := pitches.pop()):
        return [group]

    def first_row(claim: Claim) -> View:
        layout, start = claim.place.layout, (claim.place.start - group[0].place.start) % pitch
        strides = tuple(
            stride * (stride * layout.dtype.itemsize < pitch) for stride in layout.strides
        )
        return View("", start, start + layout._replace(strides=strides).extent, layout)

    if any(first_row(claim).end > pitch for claim in group):
        return [group]
    return (sorted(c, key=lambda claim: claim.place.start) for c in overlapping(group, first_row))


def _pairwise(claims: list[Claim]) -> Iterator[tuple[Claim, Claim]]:
    earlier: list[Claim] = []
    for claim in claims:
        if claim.place.may_overlap_itself() and not _keeps_layout(claim):
            yield claim, claim
        earlier = [other for other in earlier if other.place.end > claim.place.start]
        for other in earlier:
            is_mirrored = _shift(claim) == _shift(other) and all(map(_keeps_layout, (claim, other)))
            if claim[1:] != other[1:] and not is_mirrored and claim.place.meets(other.place):
                yield other, claim
        earlier.append(claim)


def _shift(claim: Claim) -> tuple[str, int]:
    return claim.origin.device, claim.origin.start - claim.place.start


def _keeps_layout(claim: Claim) -> bool:
    return claim.place.layout == claim.origin.layout


def conflicts(pairs: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> Iterator[str]:
    """The paths that a copy would leave wrong. Each pair is a target tensor and its source."""
    claims = []
    for path, (target, source) in pairs.items():
        origin = View.of(source)
        claims.append((Claim(path, View.of(target), origin), target))
        # The source claims its own memory, in case the target shares it.
        claims.append((Claim(path, origin, origin), source))
    for group in overlapping(claims, lambda item: item[0].place):
        if any(clashes([claim for claim, _ in group])):
            writes = [(place, pairs[claim.path][1]) for claim, place in group]
            if not _survive_rehearsal(writes):
                yield from (claim.path for claim, _ in group)


def _survive_rehearsal(writes: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """The values may happen to agree. Make the writes in scratch memory, and see."""
    if writes[0][0].is_mkldnn:
        return len({crc(value) for _, value in writes}) == 1
    base = writes[0][0].data_ptr() // ALIGNMENT * ALIGNMENT
    size = max(View.of(place).end for place, _ in writes) - base
    scratch = torch.empty(size + -size % ALIGNMENT, dtype=torch.uint8)
    stand_ins = []
    for place, value in writes:
        offset = (place.data_ptr() - base) // place.element_size()
        stand_in = scratch.view(place.dtype).as_strided(place.shape, place.stride(), offset)
        stand_ins.append(stand_in.conj() if place.is_conj() else stand_in)
        write(stand_ins[-1], value)
    return all(crc(new) == crc(value) for new, (_, value) in zip(stand_ins, writes, strict=True))
