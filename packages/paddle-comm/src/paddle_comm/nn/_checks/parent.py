"""A reference from a layer to one that contains it."""

import weakref
from typing import Any

from paddle.nn import Layer


class Parent:
    """It is weak, so that deleting a model frees its weights at once, and it follows `deepcopy`."""

    def __init__(self, layer: Layer | None) -> None:
        self._reference = None if layer is None else weakref.ref(layer)

    def get(self) -> Layer | None:
        return None if self._reference is None else self._reference()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parent":
        return Parent(memo.get(id(self.get())))  # A copy of the sublayer alone has no parent.
