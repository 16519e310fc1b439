"""A target whose source is remote: in a file, behind a socket, or on another rank."""

from collections.abc import Callable, Collection, Iterable, Mapping

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._metadata.manifest import Manifest, first_path, parse_floats
from tensor_registry._metadata.pruning import apply_exclusion
from tensor_registry._tensors.chunks import copy_bits, is_cpu_row_major
from tensor_registry._tensors.memory import Layout, View, group_overlapping
from tensor_registry._transfer.aliasing import Assignment, clashes
from tensor_registry._transfer.target import SHARED, WRONG_DIGEST, Target, raise_if_any

Digests = Callable[[Collection[str]], Mapping[str, str]]
"""Takes first paths in the source, and returns their digests."""


class Receiver:
    """Plans a copy from a manifest. The caller fills `destinations`, and then calls `finish`.

    The constructor raises, before any write, if the source cannot be copied exactly.
    """

    def __init__(
        self, target: Target, source: Manifest, get_digests: Digests, *, skip_matching: bool = False
    ) -> None:
        self._target = target
        self._source = source = apply_exclusion(source, target.state.exclusion)
        integers = {path: n for path, n in source.scalars.items() if isinstance(n, int)}
        target.match(source, parse_floats(source), lambda: integers)
        entries = target.state.entries
        self._tensors = {
            path: entries[path].tensor
            for path, info in source.tensors.items()
            if info.has_data and all(info.shape)
        }
        self._views = {path: View.of(tensor) for path, tensor in self._tensors.items()}
        self._shared: set[str] = set()
        readonly = {
            path: reason for path in self._tensors if (reason := entries[path].readonly_reason)
        }
        matching = self._matching(self._tensors if skip_matching else readonly, get_digests)
        unwritable = {
            p: f"differs and cannot be written: {readonly[p]}" for p in readonly.keys() - matching
        }
        raise_if_any(unwritable | self._conflicts(get_digests))

        self._holders: dict[str, dict[View, str]] = {}
        for path, view in self._views.items():
            self._holders.setdefault(first_path(source, path), {}).setdefault(view, path)
        self.destinations = {
            origin: self._tensors[stale[0]]
            for origin, holders in self._holders.items()
            if (stale := [path for path in holders.values() if path not in matching])
        }
        """The tensor that receives each source tensor's values, by first path in the source."""
        self.skipped = len(self._holders) - len(self.destinations)
        self._matched = matching

    @property
    def origins(self) -> Collection[str]:
        """The first paths in the source whose digests `finish` needs."""
        return self._holders.keys()

    def finish(self, expected: Mapping[str, str], arrived: Mapping[str, str]) -> None:
        """Verify the whole target. `arrived` has the digests of the bytes as they were received."""
        known = {}
        for origin, holders in self._holders.items():
            destination = self.destinations.get(origin)
            for path in holders.values():
                tensor = self._tensors[path]
                if path in self._matched:
                    known[path] = self._matched[path]
                elif tensor is destination and is_cpu_row_major(tensor) and origin in arrived:
                    known[path] = arrived[origin]
                elif destination is not None and tensor is not destination:
                    # The two are tied only in the source, so their values arrived once.
                    copy_bits(tensor, destination)
        # Read back whatever was staged, or may have been overwritten through another path.
        paths = [path for holders in self._holders.values() for path in holders.values()]
        unknown = (path for path in paths if path in self._shared or path not in known)
        known |= crc.digests({path: self._tensors[path] for path in unknown})
        if wrong := [p for p in paths if known[p] != expected[first_path(self._source, p)]]:
            raise RegistryError(
                "the source changed while it was read.", dict.fromkeys(wrong, WRONG_DIGEST)
            )
        self._target.commit()

    def _source_digests(self, paths: Iterable[str], get_digests: Digests) -> dict[str, str]:
        origins = {path: first_path(self._source, path) for path in paths}
        digests = get_digests(dict.fromkeys(origins.values())) if origins else {}
        return {path: digests[origin] for path, origin in origins.items()}

    def _matching(self, paths: Collection[str], get_digests: Digests) -> dict[str, str]:
        """Return the digests of the target's tensors that already equal the source's."""
        source_digests = self._source_digests(paths, get_digests)
        target_digests = crc.digests({path: self._tensors[path] for path in paths})
        return {
            path: value for path, value in target_digests.items() if value == source_digests[path]
        }

    def _conflicts(self, get_digests: Digests) -> dict[str, str]:
        """Return the paths whose shared memory cannot hold the source's values."""
        assignments = [
            Assignment(path, view, self._origin(path)) for path, view in self._views.items()
        ]
        for path, tensor in self._target.excluded().items():
            assignments.append(Assignment(path, View.of(tensor), View.of(tensor)))
        pairs: list[tuple[Assignment, Assignment]] = []
        for group in group_overlapping(assignments, lambda assignment: assignment.destination):
            if len({assignment.views for assignment in group}) > 1:
                self._shared.update(assignment.path for assignment in group)
            pairs += clashes(group)
        # Tensors that are tied only in the target are allowed if their source values are equal.
        ties = {
            (a.path, b.path)
            for a, b in pairs
            if a is not b
            and a.destination == b.destination
            and {a.path, b.path} <= self._tensors.keys()
        }
        digests = self._source_digests((path for tie in ties for path in tie), get_digests)
        return {
            assignment.path: SHARED
            for a, b in pairs
            if (a.path, b.path) not in ties or digests[a.path] != digests[b.path]
            for assignment in (a, b)
        }

    def _origin(self, path: str) -> View:
        """Return where the source keeps a tensor, as far as its manifest says."""
        info = self._source.tensors[path]
        block, start = info.overlap or (repr(first_path(self._source, path)), 0)
        # A manifest has no conjugate or negative bits. If those differ, `finish` detects it.
        signs = self._views[path].layout.signs
        layout = Layout(info.torch_dtype, info.shape, info.strides, signs)
        return View(f"source {block}", start, start + layout.extent, layout)
