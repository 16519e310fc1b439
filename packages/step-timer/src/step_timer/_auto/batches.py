"""Counts the samples and tokens of a batch, without reading a device."""

from collections.abc import Mapping
from typing import Any

from step_timer._clocks import is_on_device

Counts = tuple[Any, int | None, int | None]
"""Real tokens, which may be a tensor on the device; tokens with padding; and samples."""

_TEXT_DTYPES = ("int64", "int32")


def count(batch: Any, tensor_type: type) -> Counts | None:
    """Token ids are `input_ids`, or else a first tensor that is a matrix of wide integers."""
    mask = None
    for _ in range(4):
        if isinstance(batch, tensor_type):
            return _count(batch, mask, tensor_type)
        if isinstance(batch, list | tuple):
            batch = batch[0] if batch else None
        elif isinstance(batch, Mapping):
            mask = batch.get("attention_mask")
            tensors = (value for value in batch.values() if isinstance(value, tensor_type))
            batch = batch["input_ids"] if "input_ids" in batch else next(tensors, None)
        else:
            break
    return None


def _count(first: Any, mask: Any, tensor_type: type) -> Counts | None:
    if getattr(first, "is_nested", False) or not (shape := first.shape):
        return None
    if len(shape) != 2 or not _holds_ids(first.dtype):
        return None, None, shape[0]
    padded = shape[0] * shape[1]
    if not (isinstance(mask, tensor_type) and mask.shape == shape):  # type: ignore[attr-defined]
        return padded, padded, shape[0]
    real = (mask != 0).sum()  # type: ignore[attr-defined]
    return real if is_on_device(real) else int(real), padded, shape[0]


def total(batches: list[Counts]) -> Counts:
    if len(batches) == 1:
        return batches[0]
    known: list[list[Any]] = [[b[i] for b in batches if b[i] is not None] for i in range(3)]
    tokens, padded, samples = (sum(column) if column else None for column in known)
    return tokens, padded, samples


_verdicts: dict[Any, bool] = {}


def _holds_ids(dtype: Any) -> bool:
    if (verdict := _verdicts.get(dtype)) is None:
        verdict = _verdicts[dtype] = str(dtype).lower().endswith(_TEXT_DTYPES)
    return verdict
