"""Decides the dtype in which each weight is published."""

from collections.abc import Callable, Collection, Mapping

import torch

from tensor_registry._errors import RegistryError
from tensor_registry._scan.exclusion import NO_MATCH, Exclusion
from tensor_registry._tensors.parts import FLOATS
from tensor_registry._weights import huggingface
from tensor_registry._weights.naming import Weight, Weights

DTypes = torch.dtype | Mapping[str, torch.dtype | None] | Callable[[str], torch.dtype | None] | None


class Casts:
    """The `dtype` argument of `Publisher`. It is consulted once for each name."""

    def __init__(self, dtypes: DTypes, weights: Weights) -> None:
        self._known: dict[str, torch.dtype | None] = {}
        self._choose: Callable[[str], object]
        self._patterns: list[str] = []
        if isinstance(dtypes, Mapping):
            self._patterns = Exclusion(dtypes, "a dict for dtype").patterns
            self._patterns.sort(key=lambda pattern: -len(pattern.replace("*", "")))
            rules = [(Exclusion(pattern), _checked(dtypes[pattern])) for pattern in self._patterns]
            self._choose = lambda name: next((x for r, x in rules if r.matches_within(name)), None)
        elif callable(dtypes):
            self._choose = dtypes
        else:
            dtype = _checked(dtypes)
            needs_float32 = huggingface.needs_float32(weights, dtype)
            self._choose = lambda name: None if needs_float32(name) else dtype

    def dtype_of(self, name: str, weight: Weight) -> torch.dtype:
        if weight.dtype not in FLOATS or weight.is_encoded:
            return weight.dtype
        if name not in self._known:
            self._known[name] = _checked(self._choose(name))
        return self._known[name] or weight.dtype

    def doubts(self, names: Collection[str]) -> dict[str, str]:
        return dict.fromkeys(Exclusion(self._patterns).unmatched(names), NO_MATCH)


def _checked(dtype: object) -> torch.dtype | None:
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in FLOATS):
        return dtype
    raise RegistryError(
        f"dtype takes torch.bfloat16, float16, float32, float64 or None, not {dtype!r:.80}. To "
        "vary it by name, pass a dict from patterns to those, or a function. Quantize elsewhere."
    )
