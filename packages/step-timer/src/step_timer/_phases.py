"""From the marks of one step to the length of its phases."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple


class MissingMarkError(KeyError):
    """A step lacks a mark that its breakdown needs."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the message


class Breakdown(NamedTuple):
    """The seconds of one step, and of each of its phases."""

    seconds: float
    phases: dict[str, float]


def break_down(marks: Mapping[str, float], order: Sequence[str]) -> Breakdown:
    """Split a step that begins at the mark `order[0]`. Each later mark ends the phase it names."""
    if missing := [name for name in order if name not in marks]:
        raise MissingMarkError(
            f"this step has no mark {', '.join(map(repr, missing))}: "
            f"call mark({missing[0]!r}) after reset() and before profile()"
        )
    phases = {later: marks[later] - marks[earlier] for earlier, later in pairwise(order)}
    return Breakdown(marks[order[-1]] - marks[order[0]], phases)
