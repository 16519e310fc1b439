"""The plan of a copy of a whole model, for `copy`, `load`, `pull` and `broadcast` alike."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import warn
from tensor_registry._metadata.manifest import Manifest, first_path, parse_floats
from tensor_registry._metadata.pruning import align_wrappers, apply_exclusion
from tensor_registry._scan.state import State, gc_paused
from tensor_registry._scan.walk import Node
from tensor_registry._tensors.memory import Layout, View
from tensor_registry._transfer import arguments, settings
from tensor_registry._transfer.target import Target
from tensor_registry._transfer.writes import Digests, Origins, Writes, raise_if_any


class Source(NamedTuple):
    """What a plan knows of the source. Its functions take first paths in the manifest."""

    manifest: Manifest
    digests: Digests
    values: Callable[[str], torch.Tensor] | None = None
    state: State | None = None
    """The scan of a source in this process, which may share memory and objects with the target."""


def report_doubts(doubts: Mapping[str, str], *, strict: bool) -> None:
    """Warn of what may keep the target from computing as the source does, or refuse it."""
    remedy = "Make the two sides agree, or pass exclude= for paths that are meant to differ."
    if strict:
        raise_if_any(doubts, f"strict=True refuses these. {remedy}")
    elif doubts:
        warn(f"the target may not compute as the source does. {remedy}", doubts)


class Plan(Writes):
    """The writes of a whole model. Make it inside `target.reverting()`, since it may allocate."""

    @gc_paused()
    def __init__(
        self, target: Target, source: Source, *, strict: bool, skip_matching: bool = False
    ) -> None:
        self._target, local = target, source.state
        pruned = source.manifest if local else apply_exclusion(source.manifest, target.exclusion)
        target.allocate(align_wrappers(pruned, target.manifest), local)
        manifest = align_wrappers(pruned, target.manifest)
        floats = parse_floats(manifest)
        if local:  # a manifest does not keep a float's subclass
            floats |= {path: local.floats[path].value for path in floats.keys() & local.floats}
        found = settings.compare(manifest, target.manifest, target.state)
        assigned = target.match(manifest, floats, kept=found.kept, problems=found.problems)
        if local:
            raise_if_any(_shared_floats(local, assigned))

        entries = target.state.entries
        of_path = {
            path: first_path(manifest, path)
            for path, info in manifest.tensors.items()
            if info.has_data and all(info.shape)
        }
        tensors = {path: entries[path].tensor for path in of_path}
        readonly = {path: why for path in tensors if (why := entries[path].readonly_reason)}
        untouched = target.excluded()
        if local:
            theirs = {path: local.entries[origin] for path, origin in of_path.items()}
            readonly |= {p: why for p, entry in theirs.items() if (why := entry.readonly_reason)}
            untouched |= {f"{path} (source)": entry.tensor for path, entry in theirs.items()}
            view = partial(_local_view, local, of_path)
        else:
            view = partial(_remote_view, manifest, tensors)
        super().__init__(
            tensors,
            Origins(of_path, source.digests, source.values, view),
            held=crc.digests(
                {path: tensors[path] for path in (tensors if skip_matching else readonly)}
            ),
            readonly=readonly,
            untouched=untouched,
        )
        doubts = dict(arguments.doubts(source.manifest, local, target.state))
        report_doubts(doubts | dict(_untied(of_path, target)) | found.doubts, strict=strict)

    def finish(self, expected: Mapping[str, str], arrived: Mapping[str, str]) -> None:
        super().finish(expected, arrived)
        self._target.commit()


def _local_view(source: State, origins: Mapping[str, str], path: str) -> View:
    return View.of(source.entries[origins[path]].tensor)


def _remote_view(source: Manifest, target: Mapping[str, torch.Tensor], path: str) -> View:
    """Return where the source keeps a tensor, as far as its manifest says."""
    info = source.tensors[path]
    block, start = info.overlap or (repr(first_path(source, path)), 0)
    # A manifest has no conjugate or negative bits. If those differ, `finish` detects it.
    signs = View.of(target[path]).layout.signs
    layout = Layout(info.torch_dtype, info.shape, info.strides, signs)
    return View(f"source {block}", start, start + layout.extent, layout)


def _shared_floats(source: State, assigned: Mapping[str, Node]) -> dict[str, str]:
    """Return the target's floats that cannot be assigned without also changing the source."""
    if not assigned:
        return {}
    holders = {id(edges.holder) for _, edges in source.references}
    return {
        path: "differs, and the source holds that same float under another path"
        for path, node in assigned.items()
        if node.edges and id(node.edges.holder) in holders
    }


def _untied(origins: Mapping[str, str], target: Target) -> Iterator[tuple[str, str]]:
    """Yield the parameters that are tied only in the source. `to_empty` unties them."""
    firsts: dict[str, str] = {}
    for path, origin in origins.items():
        if issubclass(type(target.state.entries[path].node.value), torch.nn.Parameter):
            first = firsts.setdefault(origin, path)
            if first_path(target.manifest, path) != first_path(target.manifest, first):
                yield path, f"is tied to {first} only in the source, so training will part them"
