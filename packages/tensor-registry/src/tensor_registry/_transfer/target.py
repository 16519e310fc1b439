"""What every way of copying does to its target, apart from moving the tensors' bytes."""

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
    if problems:
        raise RegistryError(
            "the target cannot be made equal to the source, and was not changed. "
            + (remedy or "Build both in the same way, or pass exclude= for scratch state."),
            problems,
        )


def _wrapper_remedy(source: Manifest, target: Manifest) -> str | None:
    """The remedy where one side is inside a wrapper, such as DDP's or torch.compile's."""
    for side, outer, inner in ("source", source, target), ("target", target, source):
        first, wrapped = (next(iter(manifest.tensors), "") for manifest in (inner, outer))
        if first and wrapped.endswith(f".{first}"):
            prefix = wrapped.removesuffix(f".{first}")
            if all(f"{prefix}.{path}" in outer.tensors for path in inner.tensors):
                return f"The {side} is wrapped: pass its {prefix} in its place."
    return None


@contextmanager
def incomplete_on_error(remedy: str) -> Iterator[None]:
    """Whatever goes wrong in here leaves the target incomplete, and says so."""
    try:
        yield
    except RegistryError as error:
        summary = f"{error.summary} The target is incomplete. {remedy}"
        raise RegistryError(summary, error.problems) from error.__cause__
    except BaseException as error:
        error.add_note(f"The target is incomplete. {remedy}")
        raise


class Target:
    def __init__(self, model: object, exclusion: Exclusion) -> None:
        self._model = model
        self.state = find_state(model, exclusion)
        self.manifest = build_manifest(self.state)
        self._floats: dict[str, tuple[Node, Any]] = {}
        streams.wait_for(entry.tensor for entry in self.state.entries.values())

    def match(
        self, source: Manifest, floats: Mapping[str, Any], integers: Callable[[], Mapping[str, Any]]
    ) -> dict[str, Node]:
        """Refuse a source of another structure. Gives the floats that `settle` will assign."""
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
        """The tensors that must keep their values."""
        if not self.state.excluded:
            return {}
        first = self.state.first
        seen = {key for key, node in first.items() if not safe_isinstance(node.value, ARRAYS)}

        def is_borrowed(node: Node) -> bool:
            """An optimizer only refers to the model's parameters, where a tied layer owns them."""
            is_included = id(node.value) in first and safe_isinstance(node.value, torch.Tensor)
            is_owned = node.parent is None or safe_isinstance(node.parent.value, torch.nn.Module)
            return is_included and not is_owned and isinstance(node.value, torch.nn.Parameter)

        return {
            f"{root.path}.{path}".rstrip(".") + " (excluded)": tensor
            for root in self.state.excluded
            for found in [collect(walk(root.value, seen, skip=is_borrowed))]
            for path, (tensor, *_) in found.entries.items()
            if tensor.numel() and has_data(tensor)
        }

    def commit(self) -> None:
        """Once the tensors are right: assign the floats, and hand back what handlers gave out."""
        for node, value in self._floats.values():
            assert node.edges is not None
            assert node.edges.assign is not None
            node.edges.assign(node.edges.holder, node.key, value)
        handled = [(node, e.commit) for node, e in self.state.references if e.commit]
        if not handled:
            return
        wanted = _handler_state(
            self.state, {path: value for path, (_, value) in self._floats.items()}
        )
        for node, commit in reversed(handled):  # inner objects first
            with node.reporting_errors("its handler could not write it"):
                commit()
        got = _handler_state(find_state(self._model, self.state.exclusion), {})
        if wrong := [path for path in wanted if got.get(path) != wanted[path]]:
            cause = "its handler gave a copy, and did not write it back. Register one with write="
            raise RegistryError("some state did not land.", dict.fromkeys(wrong, cause))


def _handler_state(state: State, assigned: Mapping[str, Any]) -> dict[str, str]:
    """The digests and floats of what handlers gave out."""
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
