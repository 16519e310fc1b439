"""What a transformers model declares about its own weights."""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from tensor_registry import _private
from tensor_registry._weights.naming import Weights


def pretrained_models(weights: Weights) -> dict[str, Any]:
    """Return the transformers models among the modules, by the prefix of their weights' names."""
    library = sys.modules.get("transformers.modeling_utils")  # it is loaded if there are any
    if library is None:
        return {}
    return {p: m for p, m in weights.modules.items() if isinstance(m, library.PreTrainedModel)}


def needs_float32(weights: Weights, dtype: torch.dtype | None) -> Callable[[str], bool]:
    """Return a test for the names that `from_pretrained(dtype=dtype)` would leave in float32."""
    patterns = [
        f"{re.escape(prefix)}.*{pattern.replace('*', '.*')}"
        for prefix, model in pretrained_models(weights).items()
        for pattern in _private.float32_patterns(model, dtype)
    ]
    return lambda name: any(re.match(pattern, name) for pattern in patterns)
