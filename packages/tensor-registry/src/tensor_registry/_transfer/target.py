"""The target of a copy: its structure checks, its floats and its handlers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._introspect import safe_isinstance
from tensor_registry._metadata.manifest import Manifest, is_same_number, structure_mismatches
from tensor_registry._metadata.snapshot import INTEGERS, build_manifest
from tensor_registry._scan.exclusion import Exclusion
from tensor_registry._scan.state import ARRAYS, State, collect, find_state
from tensor_registry._scan.walk import Node, walk
from tensor_registry._tensors import streams
from tensor_registry._tensors.memory import has_data

OPAQUE = "keeps its state in C++, where it cannot be read. Exclude it, or use register_handler"
SHARED = "shares memory in the target with elements that need other values"
WRONG_DIGEST = "its digest is not the source's"


def raise_if_any(problems: Mapping[str, str], remedy: str | None = None) -> None:
    """Raise an error that lists the problems and says that the target was not changed."""
    if problems:
        raise RegistryError(
            "the target cannot be made equal to the source, and was not changed. "
            + (remedy or "Build both in the same way, or pass exclude= for scratch state."),
            problems,
        )


def _wrapper_remedy(source: Manifest, target: Manifest) -> str | None:
    """Return advice if only one side is inside a wrapper, such as DDP's or torch.compile's."""
    for side, outer, inner in ("source", source, target), ("target", target, source):
        first, wrapped = (next(iter(manifest.tensors), "") for manifest in (inner, outer))
        if first and wrapped.endswith(f".{first}"):
            prefix = wrapped.removesuffix(f".{first}")
            if all(f"{prefix}.{path}" in outer.tensors for path in inner.tensors):
                return f"The {side} is wrapped: pass its {prefix} in its place."
    return None


@contextmanager
def incomplete_on_error(remedy: str) -> Iterator[None]:
    """Add to any exception from the block that the target is now incomplete."""
    try:
        yield
    except RegistryError as error:
        summary = f"{error.summary} The target is incomplete. {remedy}"
        raise RegistryError(summary, error.problems) from error.__cause__
    except BaseException as error:
        error.add_note(f"The target is incomplete. {remedy}")
        raise


class Target:
    """A scanned model that is about to be written. Call `match`, write tensors, then `commit`."""

    def __init__(self, model: object, exclusion: Exclusion) -> None:
        self._model = model
        self.state = find_state(model, exclusion)
        self.manifest = build_manifest(self.state)
        self._floats: dict[str, tuple[Node, Any]] = {}
        streams.wait_for(entry.tensor for entry in self.state.entries.values())

    def match(
        self, source: Manifest, floats: Mapping[str, Any], integers: Callable[[], Mapping[str, Any]]
    ) -> dict[str, Node]:
        """Raise if the source has another structure. Return the floats that `commit` assigns."""
        problems = {
            path: f"{there} in the source, {here} in the target"
            for path, there, here in structure_mismatches(source, self.manifest)
        }
        for path in source.opaque + self.manifest.opaque:
            problems[path] = OPAQUE
        if problems := problems | dict(self._plan_floats(floats, integers)):
            raise_if_any(problems, _wrapper_remedy(source, self.manifest))
        return {path: node for path, (node, _) in self._floats.items()}

    def _plan_floats(
        self, source: Mapping[str, Any], integers: Callable[[], Mapping[str, Any]]
    ) -> Iterator[tuple[str, str]]:
        """Record the floats to assign, and yield the path and cause of each that cannot be."""
        target = self.state.floats
        paths = {**source, **target}
        if source.keys() != target.keys():  # one side may have written 1 where the other has 0.5
            source = {**integers(), **source}
            target = dict(self.state.scalars(INTEGERS)) | target
        wanted: dict[tuple[int, int], str] = {}  # two closures may capture one variable
        for path in paths:
            new, old = source.get(path), target.get(path)
            there = "no number" if new is None else repr(new)
            cause = (
                f"{there} in the source, {repr(old.value) if old else 'no number'} in the target"
            )
            if new is None or old is None:
                yield path, cause
                continue
            if old.edges and old.edges.assign:
                other = wanted.setdefault((id(old.edges.holder), id(old.key)), path)
                if not is_same_number(new, source[other]):
                    yield path, f"is one variable with {other} in the target, and not in the source"
            if is_same_number(new, old.value):
                continue
            if old.readonly_reason or old.edges is None or old.edges.assign is None:
                yield path, f"{cause}; {old.readonly_reason or 'its holder is immutable'}"
            else:
                self._floats[path] = old, new

    def excluded(self) -> dict[str, torch.Tensor]:
        """Return the excluded tensors, which must keep their values."""
        if not self.state.excluded:
            return {}
        first = self.state.first
        seen = {key for key, node in first.items() if not safe_isinstance(node.value, ARRAYS)}

        def is_borrowed(node: Node) -> bool:
            """Return whether this only refers to an included parameter, as an optimizer does."""
            is_included = id(node.value) in first and safe_isinstance(node.value, torch.Tensor)
            is_owned = node.parent is None or safe_isinstance(node.parent.value, torch.nn.Module)
            return is_included and not is_owned and isinstance(node.value, torch.nn.Parameter)

        tensors = {}
        for root in self.state.excluded:
            found = collect(walk(root.value, seen, skip=is_borrowed))
            for path, entry in found.entries.items():
                if entry.tensor.numel() and has_data(entry.tensor):
                    tensors[f"{root.path}.{path}".rstrip(".") + " (excluded)"] = entry.tensor
        return tensors

    def commit(self) -> None:
        """Assign the floats and call the handlers' `write`. The tensors must already be right."""
        for node, value in self._floats.values():
            assert node.edges is not None
            assert node.edges.assign is not None
            node.edges.assign(node.edges.holder, node.key, value)
        handled = [(node, edges.commit) for node, edges in self.state.references if edges.commit]
        if not handled:
            return
        assigned = {path: value for path, (_, value) in self._floats.items()}
        expected = _handler_state(self.state, assigned)
        for node, write_back in reversed(handled):  # inner objects come first
            with node.reporting_errors("its handler could not write it"):
                write_back()
        actual = _handler_state(find_state(self._model, self.state.exclusion), {})
        if wrong := [path for path in expected if actual.get(path) != expected[path]]:
            cause = "its handler gave a copy, and did not write it back. Register one with write="
            raise RegistryError("some state was not written.", dict.fromkeys(wrong, cause))


def _handler_state(state: State, assigned: Mapping[str, Any]) -> dict[str, str]:
    """Return the digests and floats of the state that handlers have read."""
    tensors = {
        path: tensor
        for path, (tensor, _, node) in state.entries.items()
        if node.is_handled and has_data(tensor)
    }
    return crc.digests(tensors) | {
        path: repr(complex(assigned.get(path, node.value)))
        for path, node in state.floats.items()
        if node.is_handled
    }
