"""An exact, in-place copy of one model into another."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from tensor_registry._aliasing import conflicts, write
from tensor_registry._digest import crc
from tensor_registry._errors import RegistryError
from tensor_registry._memory import has_data
from tensor_registry._parts import describe
from tensor_registry._registry import State, collect, compile_patterns, find_state
from tensor_registry._walk import walk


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
    patterns = compile_patterns(exclude)
    theirs, ours = find_state(source, patterns), find_state(target, patterns)
    assignments, unwritable = _plan_floats(theirs, ours)
    _refuse({**dict(_mismatches(theirs, ours)), **unwritable})

    pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    stuck = {}
    for path, (place, frozen, _) in ours.entries.items():
        value, source_frozen, _ = theirs.entries[path]
        if not (place.numel() and has_data(place)):
            continue
        if not (frozen or source_frozen):
            pairs[path] = place, value
        elif crc(place) != crc(value):
            stuck[path] = f"differs and cannot be written: {frozen or source_frozen}"
    shared = "shares memory in the target with elements that need other values"
    _refuse({**stuck, **dict.fromkeys(conflicts(pairs | _excluded(ours)), shared)})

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
    source, target = theirs.aliases(), ours.aliases()
    for path in source.keys() & target.keys():
        if source[path] != target[path]:
            yield path, f"is {source[path]!r} in the source, and {target[path]!r} in the target"
    for path in theirs.opaque + ours.opaque:
        yield path, "keeps its state in C++, where it cannot be read"


def _excluded(state: State) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """The excluded tensors, each paired with itself: they must keep their values."""
    seen = set(state.first)
    return {
        f"{root.path}.{path}".rstrip(".") + " (excluded)": (tensor, tensor)
        for root in state.excluded
        for path, (tensor, *_) in collect(walk(root.value, seen)).entries.items()
        if tensor.numel() and has_data(tensor)
    }


def _outline(state: State) -> dict[str, str]:
    tensors = {
        path: describe(tensor) + ("" if has_data(tensor) else " with no data")
        for path, (tensor, *_) in state.entries.items()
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
    source_slots = {
        (id(node.edges.holder), node.position) for node in source.values() if node.edges
    }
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
        elif (id(old.edges.holder), old.position) in source_slots:
            problems[path] = f"{cause}; the source holds that same float under another path"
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
