"""An exact, in-place copy of one model into another."""

from collections.abc import Mapping

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._metadata.snapshot import INTEGERS, build_manifest
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._scan.state import State, find_state
from tensor_registry._scan.walk import Node
from tensor_registry._tensors import streams
from tensor_registry._tensors.chunks import copy_bits
from tensor_registry._tensors.memory import has_data
from tensor_registry._transfer.aliasing import conflicts
from tensor_registry._transfer.target import (
    SHARED,
    WRONG_DIGEST,
    Target,
    incomplete_on_error,
    raise_if_any,
)


def copy(source: object, target: object, *, exclude: Patterns = ()) -> None:
    """Make the tensors and floats of `target` equal to those of `source`, in place.

    Every tensor is verified by digest. The target keeps its addresses, strides and aliases.
    Integers, booleans and strings are not copied.

    Args:
        source: The model to read. It may be a module or any other object.
        target: A model with the same structure. Its strides and devices may differ.
        exclude: Patterns for the paths to leave unchanged, as for `scan`.

    Raises:
        RegistryError: Some paths cannot be made equal, and `problems` lists them. The target is
            unchanged, unless the message says that it is incomplete.

    Example:
        ```python
        import torch
        import tensor_registry

        source, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        source.scale, target.scale = torch.ones(1), torch.zeros(1)  # not in state_dict
        tensor_registry.copy(source, target)
        print(target.scale)  # tensor([1.])
        ```
    """
    exclusion = Exclusion(exclude)
    source_state, target_side = find_state(source, exclusion), Target(target, exclusion)
    streams.wait_for(entry.tensor for entry in source_state.entries.values())
    floats = target_side.match(
        build_manifest(source_state),
        {path: node.value for path, node in source_state.floats.items()},
        lambda: {path: node.value for path, node in source_state.scalars(INTEGERS)},
    )
    problems = _shared_floats(source_state, floats)
    pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    for path, (destination, target_readonly, _) in target_side.state.entries.items():
        value, source_readonly, _ = source_state.entries[path]
        if not (destination.numel() and has_data(destination)):
            continue
        if not (target_readonly or source_readonly):
            pairs[path] = destination, value
        elif crc.tensor_crc(destination) != crc.tensor_crc(value):
            problems[path] = f"differs and cannot be written: {target_readonly or source_readonly}"
    untouched = {path: (tensor, tensor) for path, tensor in target_side.excluded().items()}
    raise_if_any(problems | dict.fromkeys(conflicts(pairs | untouched), SHARED))

    with incomplete_on_error("Stop whatever writes to either model, and copy again."):
        _write_and_verify(pairs)
        target_side.commit()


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


def _write_and_verify(pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
    # A tied tensor has several paths, and is written once.
    by_identity = {(id(target), id(source)): path for path, (target, source) in pairs.items()}
    unique_paths = by_identity.values()
    expected = crc.digests({path: pairs[path][1] for path in unique_paths})
    for path in unique_paths:
        try:
            copy_bits(*pairs[path])
        except RuntimeError as error:
            raise RegistryError("a write failed.", {path: str(error)}) from error
    actual = crc.digests({path: pairs[path][0] for path in unique_paths})
    if wrong := [path for path in unique_paths if actual[path] != expected[path]]:
        raise RegistryError("the copy failed.", dict.fromkeys(wrong, WRONG_DIGEST))
