"""An exact, in-place copy of one model into another."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from tensor_registry._aliasing import conflicts, write
from tensor_registry._digest import crc
from tensor_registry._errors import RegistryError
from tensor_registry._memory import has_data
from tensor_registry._parts import describe
from tensor_registry._registry import State, find_state, skipper


def copy(source: object, target: object, *, exclude: str | Iterable[str] = ()) -> None:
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
    skip = skipper(exclude)
    theirs, ours = find_state(source, skip), find_state(target, skip)
    assignments, unwritable = _plan_floats(theirs, ours)
    _refuse({**dict(_mismatches(theirs, ours)), **unwritable})

    pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    stuck = {}
    for path, (place, frozen) in ours.entries.items():
        value, source_frozen = theirs.entries[path]
        if not (place.numel() and has_data(place)):
            continue
        if not (frozen or source_frozen):
            pairs[path] = place, value
        elif crc(place) != crc(value):
            stuck[path] = f"differs and cannot be written: {frozen or source_frozen}"
    shared = "shares memory in the target with elements that need other values"
    _refuse({**stuck, **dict.fromkeys(conflicts(pairs), shared)})

    _write_and_verify(pairs)
    for assign in assignments:
        assign()


def _refuse(problems: dict[str, str]) -> None:
    if problems:
        raise RegistryError(
            "the target cannot be made equal to the source, and was not changed. Build both in "
            "the same way, or pass exclude= for scratch state.",
            problems,
        )


def _mismatches(theirs: State, ours: State) -> Iterator[tuple[str, str]]:
    source, target = _outline(theirs), _outline(ours)
    for path in source | target:
        if source.get(path) != target.get(path):
            there, here = source.get(path, "nothing"), target.get(path, "nothing")
            yield path, f"{there} in the source, {here} in the target"
    for path in theirs.opaque + ours.opaque:
        yield path, "keeps its state in C++, where it cannot be read"


def _outline(state: State) -> dict[str, str]:
    tensors = {
        path: describe(tensor) + ("" if has_data(tensor) else " with no data")
        for path, (tensor, _) in state.entries.items()
    }
    return tensors | state.forms


def _plan_floats(theirs: State, ours: State) -> tuple[list[Callable[[], None]], dict[str, str]]:
    """The assignments that would make the floats equal, and the floats that none can."""
    source, target = theirs.floats, ours.floats
    paths = source | target
    if source.keys() != target.keys():  # one side may have written 1 where the other has 0.5
        source = {node.path: node for node in theirs.integers} | source
        target = {node.path: node for node in ours.integers} | target
    assignments: list[Callable[[], None]] = []
    problems = {}
    for path in paths:
        new, old = source.get(path), target.get(path)
        there, here = (repr(node.value) if node else "no number" for node in (new, old))
        cause = f"{there} in the source, {here} in the target"
        if new is None or old is None:
            problems[path] = cause
        elif repr(complex(new.value)) == repr(complex(old.value)):  # also for NaN, and not -0.0
            continue
        elif old.frozen or old.edges is None or old.edges.assign is None:
            problems[path] = f"{cause}; {old.frozen or 'its holder is immutable'}"
        else:
            assignments.append(partial(old.edges.assign, old.edges.holder, old.key, new.value))
    return assignments, problems


def _write_and_verify(pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
    incomplete = "the copy failed, and the target is incomplete"
    # A tied tensor has several paths, and is written once.
    distinct = {(id(place), id(value)): path for path, (place, value) in pairs.items()}.values()
    expected = {}
    for path in distinct:
        place, value = pairs[path]
        expected[path] = crc(value)
        try:
            write(place, value)
        except RuntimeError as error:
            raise RegistryError(f"{incomplete}.", {path: str(error)}) from error
    if wrong := [path for path in distinct if crc(pairs[path][0]) != expected[path]]:
        raise RegistryError(
            f"{incomplete}. Stop whatever writes to either model, and copy again.",
            dict.fromkeys(wrong, "its digest is not the source's"),
        )
