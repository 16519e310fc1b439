"""Rewrites a manifest's paths, as if its model had been scanned with `exclude`, or unwrapped."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from tensor_registry._metadata.manifest import Manifest, all_paths, first_path
from tensor_registry._private import CHECKPOINT_WRAPPED
from tensor_registry._scan.exclusion import STEP_START, Exclusion
from tensor_registry._scan.paths import without_wrappers

T = TypeVar("T")


def apply_exclusion(manifest: Manifest, exclusion: Exclusion) -> Manifest:
    """Return the manifest without the excluded objects.

    In the result, `first_path` still returns a tensor's path in the original manifest, even if that
    path was excluded. A receiver needs that path to ask the source for the values.
    """
    if not exclusion:
        return manifest
    routes = _Routes(manifest.aliases, exclusion)
    excluded = {
        first_path(manifest, path) for path in manifest.tensors if exclusion.matches_outermost(path)
    }
    tensors = {
        new: info if new == path else replace(info, alias_of=first_path(manifest, path))
        for path, info in manifest.tensors.items()
        if (new := routes.find(path)) is not None and first_path(manifest, path) not in excluded
    }
    aliases = {path: routes.find(first) for path, first in routes.kept(manifest.aliases).items()}
    return replace(
        manifest,
        tensors=tensors,
        forms=routes.kept(manifest.forms),
        aliases={
            path: first for path, first in aliases.items() if first is not None and first != path
        },
        floats=routes.kept(manifest.floats),
        scalars=routes.kept(manifest.scalars),
        opaque=tuple(routes.kept(dict.fromkeys(manifest.opaque))),
        caches=routes.kept(manifest.caches),
        unportable=routes.kept(manifest.unportable),
    )


def align_wrappers(manifest: Manifest, other: Manifest) -> Manifest:
    """Return the manifest with activation checkpointing's wrappers where `other` has them.

    As after `apply_exclusion`, `first_path` still returns a path in the original manifest.
    """
    ours, theirs = ({p for p in m.tensors if CHECKPOINT_WRAPPED in p} for m in (manifest, other))
    if ours == theirs:
        return manifest
    spellings = {without_wrappers(path): path for path in all_paths(other)}

    def rename(path: str) -> str:
        return spellings.get(without_wrappers(path), without_wrappers(path))

    def renamed(table: Mapping[str, T]) -> dict[str, T]:
        return {rename(path): value for path, value in table.items()}

    tensors = {
        rename(path): replace(info, alias_of=first_path(manifest, path))
        for path, info in manifest.tensors.items()
    }
    floats = renamed(manifest.floats)
    if (len(tensors), len(floats)) != (len(manifest.tensors), len(manifest.floats)):
        return manifest  # a wrapper and its module have state of the same name
    return replace(
        manifest,
        tensors=tensors,
        forms=renamed(manifest.forms),
        aliases={rename(path): rename(first) for path, first in manifest.aliases.items()},
        floats=floats,
        scalars=renamed(manifest.scalars),
        caches=renamed(manifest.caches),
        unportable=renamed(manifest.unportable),
    )


def relink_aliases(manifest: Manifest) -> Manifest:
    """Make the result of `apply_exclusion` self-contained: each alias names a remaining path."""
    firsts: dict[str, str] = {}
    tensors = {}
    for path, info in manifest.tensors.items():
        first = firsts.setdefault(first_path(manifest, path), path)
        tensors[path] = replace(info, alias_of=None if first == path else first)
    return replace(manifest, tensors=tensors)


class _Routes:
    """Maps original paths to those that remain after an exclusion.

    An excluded object is removed by every route. An object that it held stays if another route
    leads to that object, and takes that route's path.
    """

    def __init__(self, aliases: Mapping[str, str], exclusion: Exclusion) -> None:
        self._exclusion = exclusion
        self._excluded = {
            first
            for path, first in aliases.items()
            if first and (exclusion.matches_outermost(path) or exclusion.matches_outermost(first))
        }
        self._moved: dict[str, str] = {}
        for path, first in aliases.items():
            is_cut_off = first not in self._excluded and self.find(first) is None
            if is_cut_off and (route := self.find(path)) is not None:
                self._moved[first] = route

    def find(self, path: str) -> str | None:
        """Return the path that a scan with the exclusion would produce, or None if excluded."""
        if self._excluded or self._moved:
            for prefix in _prefixes(path):
                if prefix in self._excluded:
                    return None
                if prefix in self._moved:
                    path = self._moved[prefix] + path[len(prefix) :]
                    break
        return None if self._exclusion.matches_within(path) else path

    def kept(self, table: Mapping[str, T]) -> dict[str, T]:
        return {new: value for path, value in table.items() if (new := self.find(path)) is not None}


def _prefixes(path: str) -> Iterator[str]:
    """Yield the path itself and then its ancestors, the nearest first."""
    yield path
    for step in reversed(list(STEP_START.finditer(path))):
        yield path[: step.start()]
