"""A target whose source is elsewhere: in a file, behind a socket, or on another rank."""

from collections.abc import Callable, Collection, Iterable, Mapping

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._metadata.manifest import Manifest, first_path, numbers
from tensor_registry._metadata.pruning import without
from tensor_registry._tensors.chunks import is_plain, write
from tensor_registry._tensors.memory import Layout, View, overlapping
from tensor_registry._transfer.aliasing import Claim, clashes
from tensor_registry._transfer.target import SHARED, WRONG_DIGEST, Target, refuse

Digests = Callable[[Collection[str]], Mapping[str, str]]
"""From first paths of the source to their digests."""


class Receiver:
    """Refuses a source that cannot be copied exactly. Otherwise fill `places`, then `finish`."""

    def __init__(
        self, target: Target, source: Manifest, ask: Digests, *, skip_matching: bool = False
    ) -> None:
        self._target = target
        self._source = source = without(source, target.state.exclusion)
        integers = {path: n for path, n in source.scalars.items() if isinstance(n, int)}
        target.match(source, numbers(source), lambda: integers)
        entries = target.state.entries
        self._tensors = {
            path: entries[path].tensor
            for path, info in source.tensors.items()
            if info.has_data and all(info.shape)
        }
        self._views = {path: View.of(tensor) for path, tensor in self._tensors.items()}
        self._shared: set[str] = set()
        frozen = {path: why for path in self._tensors if (why := entries[path].frozen)}
        matching = self._matching(self._tensors if skip_matching else frozen, ask)
        stuck = {p: f"differs and cannot be written: {frozen[p]}" for p in frozen.keys() - matching}
        refuse(stuck | self._conflicts(ask))

        self._holders: dict[str, dict[View, str]] = {}
        for path, view in self._views.items():
            self._holders.setdefault(first_path(source, path), {}).setdefault(view, path)
        self.places = {
            origin: self._tensors[stale[0]]
            for origin, holders in self._holders.items()
            if (stale := [path for path in holders.values() if path not in matching])
        }
        """By first path in the source, the tensor that its values go into."""
        self.skipped = len(self._holders) - len(self.places)
        self._matched = matching

    @property
    def origins(self) -> Collection[str]:
        """The first paths in the source whose digests `finish` needs."""
        return self._holders.keys()

    def finish(self, expected: Mapping[str, str], arrived: Mapping[str, str]) -> None:
        """Verify the whole target. `arrived` has the digests of the bytes as they were put in."""
        known = {}
        for origin, holders in self._holders.items():
            place = self.places.get(origin)
            for path in holders.values():
                tensor = self._tensors[path]
                if path in self._matched:
                    known[path] = self._matched[path]
                elif tensor is place and is_plain(tensor) and origin in arrived:
                    known[path] = arrived[origin]
                elif place is not None and tensor is not place:  # tied in the source only
                    write(tensor, place)
        # Read back whatever was staged, or may have been overwritten through another path.
        paths = [path for holders in self._holders.values() for path in holders.values()]
        unknown = (path for path in paths if path in self._shared or path not in known)
        known |= crc.digests({path: self._tensors[path] for path in unknown})
        if wrong := [p for p in paths if known[p] != expected[first_path(self._source, p)]]:
            raise RegistryError(
                "the source changed while it was read.", dict.fromkeys(wrong, WRONG_DIGEST)
            )
        self._target.settle()

    def _source_digests(self, paths: Iterable[str], ask: Digests) -> dict[str, str]:
        origins = {path: first_path(self._source, path) for path in paths}
        digests = ask(dict.fromkeys(origins.values())) if origins else {}
        return {path: digests[origin] for path, origin in origins.items()}

    def _matching(self, paths: Collection[str], ask: Digests) -> dict[str, str]:
        """The digests of those that equal the source's already."""
        theirs = self._source_digests(paths, ask)
        ours = crc.digests({path: self._tensors[path] for path in paths})
        return {path: value for path, value in ours.items() if value == theirs[path]}

    def _conflicts(self, ask: Digests) -> dict[str, str]:
        claims = [Claim(path, view, self._origin(path)) for path, view in self._views.items()]
        for path, tensor in self._target.excluded().items():
            claims.append(Claim(path, View.of(tensor), View.of(tensor)))
        pairs: list[tuple[Claim, Claim]] = []
        for group in overlapping(claims, lambda claim: claim.place):
            if len({claim[1:] for claim in group}) > 1:
                self._shared.update(claim.path for claim in group)
            pairs += clashes(group)
        # Tensors that are tied in the target alone are fine if the source's are equal.
        ties = {
            (a.path, b.path)
            for a, b in pairs
            if a is not b and a.place == b.place and {a.path, b.path} <= self._tensors.keys()
        }
        digests = self._source_digests((path for tie in ties for path in tie), ask)
        return {
            claim.path: SHARED
            for a, b in pairs
            if (a.path, b.path) not in ties or digests[a.path] != digests[b.path]
            for claim in (a, b)
        }

    def _origin(self, path: str) -> View:
        """Where the source keeps a tensor, as far as its manifest tells."""
        info = self._source.tensors[path]
        block, start = info.overlap or (repr(first_path(self._source, path)), 0)
        # A manifest has no signs. Should they differ, the read-back in `finish` notices.
        signs = self._views[path].layout.signs
        layout = Layout(info.torch_dtype, info.shape, info.strides, signs)
        return View(f"source {block}", start, start + layout.extent, layout)
