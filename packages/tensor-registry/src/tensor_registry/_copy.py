"""An exact, in-place copy of one model into another."""

from collections.abc import Mapping

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._metadata.snapshot import INTEGERS, describe
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._scan.state import State, find_state
from tensor_registry._scan.walk import Node
from tensor_registry._tensors import streams
from tensor_registry._tensors.chunks import write
from tensor_registry._tensors.memory import has_data
from tensor_registry._transfer.aliasing import conflicts
from tensor_registry._transfer.target import SHARED, WRONG_DIGEST, Target, refuse, writing


def copy(source: object, target: object, *, exclude: Patterns = ()) -> None:
    """Make `target`'s tensors and floats equal to `source`'s, in place, and verify them by digest.

    The target keeps its addresses, strides and aliases. Integers, flags and strings are left alone.

    Args:
        source: The model to read.
        target: A model of the same structure.
        exclude: Paths to leave alone, as for `scan`.

    Raises:
        RegistryError: With the paths that cannot be made equal. Nothing has then changed, unless
            the message says that the target is incomplete.
    """
    exclusion = Exclusion(exclude)
    theirs, ours = find_state(source, exclusion), Target(target, exclusion)
    streams.wait_for(entry.tensor for entry in theirs.entries.values())
    floats = ours.match(
        describe(theirs),
        {path: node.value for path, node in theirs.floats.items()},
        lambda: {path: node.value for path, node in theirs.scalars(INTEGERS)},
    )
    problems = _floats_of_both(theirs, floats)
    pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    for path, (place, frozen, _) in ours.state.entries.items():
        value, source_frozen, _ = theirs.entries[path]
        if not (place.numel() and has_data(place)):
            continue
        if not (frozen or source_frozen):
            pairs[path] = place, value
        elif crc.crc(place) != crc.crc(value):
            problems[path] = f"differs and cannot be written: {frozen or source_frozen}"
    untouched = {path: (tensor, tensor) for path, tensor in ours.excluded().items()}
    refuse(problems | dict.fromkeys(conflicts(pairs | untouched), SHARED))

    with writing("Stop whatever writes to either model, and copy again."):
        _write_and_verify(pairs)
        ours.settle()


def _floats_of_both(source: State, assigned: Mapping[str, Node]) -> dict[str, str]:
    """The floats that cannot be assigned without changing the source."""
    if not assigned:
        return {}
    holders = {id(edges.holder) for _, edges in source.references}
    return {
        path: "differs, and the source holds that same float under another path"
        for path, node in assigned.items()
        if node.edges and id(node.edges.holder) in holders
    }


def _write_and_verify(pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
    # A tied tensor has several paths, and is written once.
    distinct = {(id(place), id(value)): path for path, (place, value) in pairs.items()}.values()
    expected = crc.digests({path: pairs[path][1] for path in distinct})
    for path in distinct:
        try:
            write(*pairs[path])
        except RuntimeError as error:
            raise RegistryError("a write failed.", {path: str(error)}) from error
    landed = crc.digests({path: pairs[path][0] for path in distinct})
    if wrong := [path for path in distinct if landed[path] != expected[path]]:
        raise RegistryError("the copy failed.", dict.fromkeys(wrong, WRONG_DIGEST))
