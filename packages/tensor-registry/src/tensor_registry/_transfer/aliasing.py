"""Finds, before any write, target tensors whose shared memory cannot hold their new values."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from tensor_registry._checksum.crc import tensor_crc
from tensor_registry._tensors.chunks import copy_bits
from tensor_registry._tensors.memory import ALIGNMENT, View, group_overlapping


class Assignment(NamedTuple):
    """After a copy, the elements at `destination` must equal those that are now at `origin`."""

    path: str
    destination: View
    origin: View

    @property
    def views(self) -> tuple[View, View]:
        """The destination and the origin. Two paths with the same views make the same write."""
        return self.destination, self.origin


def clashes(group: list[Assignment]) -> Iterator[tuple[Assignment, Assignment]]:
    """Yield the pairs in one overlapping group that write different elements to the same place."""
    if _are_translated_together(group):
        return
    for column in _split_by_column(group):
        yield from _pairwise_clashes(column)


def _split_by_column(group: list[Assignment]) -> Iterable[list[Assignment]]:
    """Split a group of one matrix's columns, so that they need not be compared in pairs.

    Every column's address range spans the whole matrix. With all rows folded onto the first,
    most ranges no longer overlap.
    """
    layouts = [assignment.destination.layout for assignment in group]
    pitches = {max(layout.strides, default=0) * layout.dtype.itemsize for layout in layouts}
    if len(pitches) > 1 or not (pitch := pitches.pop()):
        return [group]

    def first_row(assignment: Assignment) -> View:
        layout = assignment.destination.layout
        start = (assignment.destination.start - group[0].destination.start) % pitch
        strides = tuple(
            stride if stride * layout.dtype.itemsize < pitch else 0 for stride in layout.strides
        )
        return View("", start, start + layout._replace(strides=strides).extent, layout)

    if any(first_row(assignment).end > pitch for assignment in group):
        return [group]
    return (
        sorted(column, key=lambda assignment: assignment.destination.start)
        for column in group_overlapping(group, first_row)
    )


def _pairwise_clashes(assignments: list[Assignment]) -> Iterator[tuple[Assignment, Assignment]]:
    """Sweep assignments in order of address, comparing each with those that it may overlap."""
    earlier: list[Assignment] = []
    for current in assignments:
        destination = current.destination
        if destination.may_self_overlap() and not _keeps_layout(current):
            yield current, current
        earlier = [other for other in earlier if other.destination.end > destination.start]
        for other in earlier:
            if current.views == other.views or _are_translated_together([current, other]):
                continue
            if destination.may_overlap(other.destination):
                yield other, current
        earlier.append(current)


def _are_translated_together(assignments: list[Assignment]) -> bool:
    """Return whether all move by one offset with unchanged layouts, so that overlaps agree."""
    displacements = {_displacement(assignment) for assignment in assignments}
    return len(displacements) == 1 and all(map(_keeps_layout, assignments))


def _displacement(assignment: Assignment) -> tuple[str, int]:
    return assignment.origin.device, assignment.origin.start - assignment.destination.start


def _keeps_layout(assignment: Assignment) -> bool:
    return assignment.destination.layout == assignment.origin.layout


def dry_run_succeeds(writes: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Make clashing writes in scratch memory, and return whether their values happen to agree."""
    if writes[0][0].is_mkldnn:
        return len({tensor_crc(value) for _, value in writes}) == 1
    base = writes[0][0].data_ptr() // ALIGNMENT * ALIGNMENT
    size = max(View.of(destination).end for destination, _ in writes) - base
    scratch = torch.empty(size + -size % ALIGNMENT, dtype=torch.uint8, device="cpu")
    trials = []
    for destination, value in writes:
        offset = (destination.data_ptr() - base) // destination.element_size()
        trial = scratch.view(destination.dtype).as_strided(
            destination.shape, destination.stride(), offset
        )
        trials.append(trial.conj() if destination.is_conj() else trial)
        copy_bits(trials[-1], value)
    return all(
        tensor_crc(new) == tensor_crc(value) for new, (_, value) in zip(trials, writes, strict=True)
    )
