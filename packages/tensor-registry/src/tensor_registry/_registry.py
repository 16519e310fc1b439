"""Everything that a model holds, by path."""

from collections.abc import Iterator, Mapping

import torch

from tensor_registry._metadata.manifest import Manifest
from tensor_registry._metadata.snapshot import SCALARS, build_manifest, manifest_with_digests
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._scan.state import State, find_state


class Registry(Mapping[str, torch.Tensor]):
    """The result of `scan`: a read-only mapping from each path to a dense tensor.

    The tensors share the model's memory, except the parts of legacy quantized tensors and NumPy
    arrays that torch cannot view, which are copies. A tied tensor appears under each of its paths.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    def __getitem__(self, path: str) -> torch.Tensor:
        return self._state.entries[path].tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.entries)

    def __len__(self) -> int:
        return len(self._state.entries)

    def __repr__(self) -> str:
        return f"<Registry of {len(self)} tensors and {len(self._state.floats)} floats>"

    @property
    def floats(self) -> dict[str, float | complex]:
        """The Python and NumPy floats beside the tensors, as they were at the scan."""
        return {path: node.value for path, node in self._state.floats.items()}

    def digests(self) -> dict[str, str | None]:
        """The `digest` of each tensor as it is now, or None for one that has no data."""
        tensors = manifest_with_digests(build_manifest(self._state), self).tensors
        return {path: info.digest for path, info in tensors.items()}

    def manifest(self) -> Manifest:
        """The layouts and digests as they are now, and the numbers as they were at the scan."""
        return manifest_with_digests(build_manifest(self._state, SCALARS), self)


def scan(model: object, *, exclude: Patterns = ()) -> Registry:
    """Find every tensor that `model` can reach, without changing it or running its code.

    Args:
        model: A module, or any other object.
        exclude: Paths of objects to leave out, by whatever route they are reached. `*` matches any
            text, and every other character stands for itself.
    """
    return Registry(find_state(model, Exclusion(exclude)))
