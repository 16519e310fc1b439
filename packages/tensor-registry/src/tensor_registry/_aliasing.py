"""Finds, before any write, the target tensors whose shared memory cannot hold their new values."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from tensor_registry._digest import crc
from tensor_registry._memory import View, may_overlap_itself
from tensor_registry._parts import as_bits

_ALIGNMENT = 16  # of the widest element


class _Claim(NamedTuple):
    """After the copy, the memory of `place` must read as `value` does now."""

    view: View
    place: torch.Tensor
    value: torch.Tensor
    path: str


def write(place: torch.Tensor, value: torch.Tensor) -> None:
    """Copy the values bit for bit, touching only `place`'s own elements."""
    value = value.to_dense() if value.is_mkldnn else value
    with torch.inference_mode() if place.is_inference() else torch.no_grad():
        if place.is_mkldnn:
            place.copy_(value.to_mkldnn())
            return
        for dim, stride in enumerate(place.stride()):
            if stride == 0 and place.shape[dim] > 1:
                place, value = place.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
        bits = as_bits(place), as_bits(value)
        place, value = bits if bits[0].dtype == bits[1].dtype else (place, value)
        place.copy_(value)


def conflicts(pairs: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> Iterator[str]:
    """The paths that a copy would leave wrong. Each pair is a target tensor and its source."""
    claims = []
    for path, (target, source) in pairs.items():
        # The source claims its own memory, in case the target shares it.
        for place in target, source:
            if not place.is_mkldnn:
                claims.append(_Claim(View.of(place), place, source, path))
    for group in _overlapping(claims):
        if not _is_plainly_consistent(group):
            yield from _rehearse(group)


def _overlapping(claims: list[_Claim]) -> Iterator[list[_Claim]]:
    group: list[_Claim] = []
    reach = "", 0
    for claim in sorted(claims, key=lambda claim: claim.view[:2]):
        if group and claim.view[:2] >= reach:
            yield group
            group = []
        group.append(claim)
        reach = max(reach, (claim.view.device, claim.view.end))
    if group:
        yield group


def _is_plainly_consistent(group: list[_Claim]) -> bool:
    """True for a tensor on its own, and for tensors that share memory just as their values do."""
    if len(group) == 1 and not may_overlap_itself(group[0].place):
        return True
    if any(claim.value.is_mkldnn for claim in group):
        return False
    views = [(claim.view, View.of(claim.value)) for claim in group]
    shifts = {(value.device, value.start - place.start) for place, value in views}
    return len(shifts) == 1 and all(place.pattern == value.pattern for place, value in views)


def _rehearse(group: list[_Claim]) -> Iterator[str]:
    """Make the writes in scratch memory, and see whether they all survive."""
    base = group[0].view.start // _ALIGNMENT * _ALIGNMENT
    size = max(claim.view.end for claim in group) - base
    scratch = torch.empty(size + -size % _ALIGNMENT, dtype=torch.uint8)
    stand_ins = []
    for view, place, value, _ in group:
        offset = (view.start - base) // place.element_size()
        stand_in = scratch.view(place.dtype).as_strided(place.shape, place.stride(), offset)
        stand_ins.append(stand_in.conj() if place.is_conj() else stand_in)
        write(stand_ins[-1], value)
    if any(crc(new) != crc(claim.value) for new, claim in zip(stand_ins, group, strict=True)):
        yield from (claim.path for claim in group)
