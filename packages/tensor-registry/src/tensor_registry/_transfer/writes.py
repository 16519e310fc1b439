"""Plans the writes to a target's tensors, and verifies them. Every kind of transfer uses it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._metadata.snapshot import row_major_strides
from tensor_registry._tensors.chunks import copy_bits, is_cpu_row_major
from tensor_registry._tensors.memory import Layout, View, group_overlapping
from tensor_registry._transfer.aliasing import Assignment, clashes, dry_run_succeeds

SHARED = "shares memory in the target with elements that need other values"
WRONG_DIGEST = "its digest is not the source's"

Digests = Callable[[Collection[str]], Mapping[str, str]]


class Origins(NamedTuple):
    """Where the target's new values come from. An origin names one tensor of the source."""

    of_path: Mapping[str, str]
    """The origin of each path in the target. Tied tensors have the same one."""
    digests: Digests
    """Returns the digests of some origins."""
    values: Callable[[str], torch.Tensor] | None = None
    """Returns an origin's values, if they are at hand. They allow a dry run of clashing writes."""
    view: Callable[[str], View] | None = None
    """Returns where the source keeps a path's tensor. By default, origins share no memory."""


def raise_if_any(problems: Mapping[str, str], remedy: str | None = None) -> None:
    """Raise an error that lists the problems and says that the target was not changed."""
    if problems:
        raise RegistryError(
            "the target cannot be made equal to the source, and was not changed. "
            + (remedy or "Build both in the same way, or pass exclude= for scratch state."),
            problems,
        )


@contextmanager
def incomplete_on_error(remedy: str) -> Iterator[None]:
    """Add to any exception from the block that the target is now incomplete."""
    with adding_to_errors(f"The target is incomplete. {remedy}"):
        yield


@contextmanager
def adding_to_errors(sentence: str) -> Iterator[None]:
    try:
        yield
    except RegistryError as error:
        raise RegistryError(f"{error.summary} {sentence}", error.problems) from error.__cause__
    except GeneratorExit:
        raise
    except BaseException as error:
        error.add_note(sentence)
        raise


class Writes:
    """The caller fills `destinations`, and then calls `finish`.

    The constructor raises, before any write, if the tensors cannot all hold their new values.

    Args:
        tensors: The target's tensors, by path. None of them is empty.
        origins: The source.
        held: The present digests of those tensors that need no write if they already match.
        readonly: Why some of the tensors in `held` cannot be written.
        untouched: Other tensors, which must keep their values.
        digest: Computes some of the tensors' digests, in the form that the source gives them.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        origins: Origins,
        *,
        held: Mapping[str, str] | None = None,
        readonly: Mapping[str, str] | None = None,
        untouched: Mapping[str, torch.Tensor] | None = None,
        digest: Callable[[Mapping[str, torch.Tensor]], dict[str, str]] = crc.digests,
    ) -> None:
        self._digest = digest
        self._tensors, self._origins, self._untouched = tensors, origins, untouched or {}
        self._views = {path: View.of(tensor) for path, tensor in tensors.items()}
        self._shared: set[str] = set()
        wanted = self._source_digests(held or ())
        self._matched = {
            path: value for path, value in (held or {}).items() if value == wanted[path]
        }
        unwritable = {
            path: f"differs and cannot be written: {reason}"
            for path, reason in (readonly or {}).items()
            if path not in self._matched
        }
        raise_if_any(unwritable | dict.fromkeys(self._conflicts(), SHARED))

        self._holders: dict[str, dict[View, str]] = {}
        for path, view in self._views.items():
            self._holders.setdefault(origins.of_path[path], {}).setdefault(view, path)
        self.stale = {
            origin: paths
            for origin, holders in self._holders.items()
            if (paths := [path for path in holders.values() if path not in self._matched])
        }
        """The paths to write, by origin. There are several if they are tied only in the source."""
        self.destinations = {origin: tensors[paths[0]] for origin, paths in self.stale.items()}
        """The tensor that receives each origin's values. `finish` passes them on to the rest."""
        self.skipped = len(self._holders) - len(self.destinations)

    @property
    def origins(self) -> Collection[str]:
        """The origins whose digests `finish` needs."""
        return self._holders.keys()

    def finish(self, expected: Mapping[str, str], arrived: Mapping[str, str]) -> None:
        """Verify the whole target. `arrived` has the digests of the bytes as they were received."""
        known = dict(self._matched)
        for origin, (first, *others) in self.stale.items():
            if origin in arrived and is_cpu_row_major(self._tensors[first]):
                known[first] = arrived[origin]
            for path in others:
                copy_bits(self._tensors[path], self._tensors[first])
        # Read back whatever was staged, or may have been overwritten through another path.
        paths = [path for holders in self._holders.values() for path in holders.values()]
        unknown = (path for path in paths if path in self._shared or path not in known)
        known |= self._digest({path: self._tensors[path] for path in unknown})
        if wrong := [p for p in paths if known[p] != expected[self._origins.of_path[p]]]:
            raise RegistryError(
                "the source or the target changed during the copy.",
                dict.fromkeys(wrong, WRONG_DIGEST),
            )

    def _source_digests(self, paths: Iterable[str]) -> dict[str, str]:
        origins = {path: self._origins.of_path[path] for path in paths}
        digests = self._origins.digests(dict.fromkeys(origins.values())) if origins else {}
        return {path: digests[origin] for path, origin in origins.items()}

    def _conflicts(self) -> Iterator[str]:
        """Yield the paths whose shared memory cannot hold the source's values."""
        views = self._views | {path: View.of(t) for path, t in self._untouched.items()}
        for paths in group_overlapping(views, views.__getitem__):
            if len(paths) == 1 and not views[paths[0]].may_self_overlap():
                continue
            group = [
                Assignment(p, views[p], self._origin_view(p) if p in self._tensors else views[p])
                for p in paths
            ]
            if len({assignment.views for assignment in group}) > 1:
                self._shared.update(paths)
            if not self._can_agree(group):
                yield from paths

    def _can_agree(self, group: list[Assignment]) -> bool:
        """Return whether all the writes to one block of memory leave each other's values intact."""
        for a, b in clashes(group):
            if a is b or a.destination != b.destination or not self._are_written(a, b):
                return self._dry_run_succeeds([assignment.path for assignment in group])
            if len(set(self._source_digests([a.path, b.path]).values())) > 1:
                return False  # they are tied only in the target, and need different values
        return True

    def _are_written(self, *assignments: Assignment) -> bool:
        return all(assignment.path in self._tensors for assignment in assignments)

    def _dry_run_succeeds(self, paths: list[str]) -> bool:
        if (values := self._origins.values) is None:
            return False
        return dry_run_succeeds(
            [
                (self._tensors[path], values(self._origins.of_path[path]))
                if path in self._tensors
                else (self._untouched[path], self._untouched[path])
                for path in paths
            ]
        )

    def _origin_view(self, path: str) -> View:
        if self._origins.view:
            return self._origins.view(path)
        tensor = self._tensors[path]
        layout = Layout(tensor.dtype, tensor.shape, row_major_strides(tensor.shape))
        return View(f"source {self._origins.of_path[path]}", 0, tensor.nbytes, layout)
