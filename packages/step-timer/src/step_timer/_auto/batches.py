"""Counts the samples and tokens of a batch, without reading a device."""

from collections.abc import Mapping
from typing import Any

from step_timer._events.clocks import is_on_device

Counts = tuple[Any, int | None, int | None]
"""The tokens that a mask keeps, perhaps as a device tensor; those with padding; and samples."""


def count(batch: Any, tensor: type) -> Counts | None:
    """Token ids are `input_ids`, or else a first tensor that is a matrix of wide integers."""
    mask: Any = None
    depth = 0
    while type(batch) is not tensor:
        if (depth := depth + 1) > 4:
            return None
        if isinstance(batch, (list, tuple)):
            batch = batch[0] if batch else None
        elif isinstance(batch, (dict, Mapping)):
            mask, first = batch.get("attention_mask"), batch.get("input_ids")
            batch = _first_tensor(batch, tensor) if first is None else first
        elif isinstance(batch, tensor) and "Fake" not in type(batch).__name__:  # not an export's
            break
        else:
            return None
    return _count(batch, mask if type(mask) is tensor else None)


def count_call(args: tuple[Any, ...], kwargs: dict[str, Any], tensor: type) -> Counts | None:
    """From a model's arguments. The first of `args` is the model."""
    if len(args) > 1 and "attention_mask" in kwargs:
        kwargs = {"input_ids": args[1], **kwargs}
    return count(kwargs if "input_ids" in kwargs or len(args) == 1 else args[1:], tensor)


def _first_tensor(batch: Mapping[Any, Any], tensor: type) -> Any:
    return next((value for value in batch.values() if isinstance(value, tensor)), None)


def _count(first: Any, mask: Any) -> Counts | None:
    try:
        shape = first.shape
        rows = shape[0]
    except (RuntimeError, IndexError):  # nested, or a single number
        return None
    if (
        len(shape) != 2
        or not _IS_ID_DTYPE[first.dtype]
        or type(padded := rows * shape[1]) is not int
    ):
        return None, None, rows
    if mask is None or mask.shape != shape:
        return None, padded, rows
    real = mask.count_nonzero()
    return real if is_on_device(real) else int(real), padded, rows


def total(batches: list[Counts]) -> Counts:
    batches = [(b[1], *b[1:]) if b[0] is None else b for b in batches]  # no mask, so no padding
    known: list[list[Any]] = [[b[i] for b in batches if b[i] is not None] for i in range(3)]
    tokens, padded, samples = (sum(column) if column else None for column in known)
    return tokens, padded, samples


class _IsIdDtype(dict[Any, bool]):
    def __missing__(self, dtype: Any) -> bool:
        return self.setdefault(dtype, str(dtype).lower().endswith(("int64", "int32")))


_IS_ID_DTYPE = _IsIdDtype()
