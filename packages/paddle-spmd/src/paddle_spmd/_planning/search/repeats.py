"""Finds the layers that are copies of one another, such as a decoder's blocks."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from functools import cache

from paddle_spmd._graph import Value
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._sharding import Sharding


class Repeats:
    """Groups numbered sibling layers that have the same forward ops and pins.

    Only blocks with several weights or with sublayers count. A chain of plain `Linear`s does not,
    because its best plan alternates between column and row sharding.
    """

    def __init__(self, schedule: Schedule, pins: Mapping[Value, Sharding]) -> None:
        contents: dict[str, list[Hashable]] = defaultdict(list)
        matrices: Counter[str] = Counter()
        with_sublayers: set[str] = set()
        for name, value in schedule.graph.sources.items():
            owner = name.rpartition(".")[0]
            for block in _numbered(owner):
                contents[block].append((name[len(block) :], value.shape, pins.get(value)))
                if owner != block:
                    with_sublayers.add(block)
                elif len(value.shape) > 1:
                    matrices[block] += 1
        for step in schedule.steps:
            if not step.op.backward:
                for block in _numbered(step.op.layer):
                    contents[block].append((step.op.layer[len(block) :], step.kind))
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for block, content in contents.items():
            if block in with_sublayers or matrices[block] > 1:
                alike[block.rpartition(".")[0], tuple(content)].append(block)
        self._copies = {
            block: group for group in alike.values() if len(group) > 1 for block in group
        }

    def shared_name(self, path: str) -> str:
        """Return a name that is the same for a tensor's copies in every repeat."""
        block = self._block(path)
        return self._copies[block][0] + path[len(block) :] if block else path

    def shared_layer(self, path: str) -> str:
        """Return a name that is the same for a layer's copies, except in the first and last.

        Tensors that enter those two repeats from the rest of the model need not be sharded as they
        are between the others.
        """
        block = self._block(path)
        if not block or block in (self._copies[block][0], self._copies[block][-1]):
            return path
        return self._copies[block][1] + path[len(block) :]

    def _block(self, path: str) -> str:
        return next((block for block in _numbered(path) if block in self._copies), "")


@cache
def _numbered(path: str) -> list[str]:
    """Return the prefixes of a path that end in a digit, outermost first."""
    parts = path.split(".")
    return [".".join(parts[:end]) for end, part in enumerate(parts, 1) if part[-1:].isdigit()]
