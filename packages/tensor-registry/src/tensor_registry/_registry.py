"""`scan`, and the mapping from paths to tensors that it returns."""

from collections.abc import Iterator, Mapping

import torch

from tensor_registry._metadata.manifest import Manifest
from tensor_registry._metadata.snapshot import SCALARS, build_manifest, manifest_with_digests
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._scan.state import State, find_state


class Registry(Mapping[str, torch.Tensor]):
    """A read-only mapping from each path in a model to a dense tensor. `scan` creates it.

    The tensors share the model's memory. The exceptions are the parts of legacy quantized tensors
    and NumPy arrays that torch cannot view, which are copies. A tied tensor appears under each of
    its paths.

    Example:
        ```python
        import torch
        import tensor_registry

        model = torch.nn.Linear(2, 2)
        model.eps = 0.5
        registry = tensor_registry.scan(model)
        print(registry["weight"] is model.weight, registry.floats)  # True {'eps': 0.5}
        ```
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
        """The model's Python and NumPy floats by path, as they were at the time of the scan."""
        return {path: node.value for path, node in self._state.floats.items()}

    def digests(self) -> dict[str, str | None]:
        """Compute the `digest` of every tensor's current values.

        Returns:
            The digests by path. A tensor that has no data maps to None.

        Example:
            ```python
            import torch
            import tensor_registry

            registry = tensor_registry.scan([torch.ones(2), torch.empty(2, device="meta")])
            print(registry.digests())  # {'[0]': '...', '[1]': None}
            ```
        """
        tensors = manifest_with_digests(build_manifest(self._state), self).tensors
        return {path: info.digest for path, info in tensors.items()}

    def manifest(self) -> Manifest:
        """Describe the model's state, for a later comparison or for storage.

        Returns:
            The tensors' current layouts and digests, with the floats and scalars as they were at
            the time of the scan.

        Example:
            ```python
            import torch
            import tensor_registry

            manifest = tensor_registry.scan(torch.nn.Linear(3, 2)).manifest()
            print(manifest.tensors["weight"].shape)  # (2, 3)
            ```
        """
        return manifest_with_digests(build_manifest(self._state, SCALARS), self)


def scan(model: object, *, exclude: Patterns = ()) -> Registry:
    """Find every tensor that a model can reach, without changing the model or running its code.

    The scan follows attributes, containers, closures and tensor subclasses, so it also finds the
    state that `state_dict` misses. Its paths are the same in every process.

    Args:
        model: A module, or any other object.
        exclude: One pattern or several, for the paths of objects to leave out. Such an object is
            left out by every route. `*` matches any text, and every other character is literal.

    Returns:
        A mapping from each path to its tensor.

    Raises:
        RegistryError: A pattern is not a string, or a registered handler raised.

    Example:
        ```python
        import torch
        import tensor_registry

        model = torch.nn.Linear(2, 2)
        model.cache = {"cos": torch.ones(4)}
        print(list(tensor_registry.scan(model)))  # ['weight', 'bias', "cache['cos']"]
        print(list(tensor_registry.scan(model, exclude="cache")))  # ['weight', 'bias']
        ```
    """
    return Registry(find_state(model, Exclusion(exclude)))
