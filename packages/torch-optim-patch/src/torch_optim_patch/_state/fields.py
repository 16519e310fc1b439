"""The kinds of value in a parameter's state, and the stored form of each.

A stored form has the same keys and global shapes at every world size. A *blank* is a placeholder
for state that does not exist yet: every float in it is -0.0, and every integer is 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from math import copysign, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.layout import ceil_div
from torch_optim_patch._sharding.shard import Shard, full_tensor, local_tensor

Entry = dict[str, Any]
BLANK = -0.0


class StatePlacement(NamedTuple):
    """Where and how this rank's optimizer holds a parameter's state."""

    shard: Shard
    device: torch.device
    length: int | None
    """The number of elements in each plain tensor, with padding. None if the state is DTensors."""

    def trim(self, values: Tensor) -> Tensor:
        """Remove the padding from local values, and view them in the shard's shape."""
        return values.reshape(-1)[: prod(self.shard.shape)].view(self.shard.shape)

    def pad(self, values: Tensor, filler: Any = 0) -> Tensor:
        """Pad local values to the length that the optimizer holds, if that is longer."""
        if self.length is None or self.length == values.numel():
            return values
        return torch.cat(
            [values.reshape(-1), values.new_full([self.length - values.numel()], filler)]
        )

    def blank(self, shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.full(tuple(shape), BLANK, dtype=dtype, device=self.device)

    def blank_vector(self, length: int, dtype: torch.dtype) -> Tensor:
        return self.shard.distribute_vector(
            self.blank([len(self.shard.vector_range(length))], dtype), length
        )


class Field(ABC):
    """Converts one named value of a parameter's state to and from a state dict's entry."""

    @abstractmethod
    def blank(self, name: str, placement: StatePlacement) -> Entry:
        """Return the stored form of a value that does not exist yet."""

    @abstractmethod
    def store(self, name: str, value: Any, placement: StatePlacement) -> Entry:
        """Return the stored form of the value, which shares the value's memory where it can."""

    @abstractmethod
    def load(self, name: str, entry: Entry, placement: StatePlacement) -> Any:
        """Return the value for this rank. This may be a collective, so call `check` first."""

    def keys(self, name: str) -> list[str]:
        """Return the keys of the stored form."""
        return [name]

    def fits(self, value: Any, placement: StatePlacement) -> bool:
        """Return whether `value` is of this field's kind, so that a load returns it unchanged."""
        return True

    def zeros(self, placement: StatePlacement) -> Any:
        """Return the value that the optimizer would hold for all zeros."""
        value = self.load("", self.blank("", placement), placement)
        return value.zero_() if isinstance(value, Tensor) else 0

    def check(self, name: str, entry: Entry, placement: StatePlacement) -> None:  # noqa: B027
        """Raise if `load` cannot use the entry."""


@dataclass(frozen=True)
class Replicated(Field):
    """A value that is the same on every rank: a tensor like `example`, or any Python object."""

    example: Tensor | None = None

    def blank(self, name: str, placement: StatePlacement) -> Entry:
        if self.example is None:
            return {name: BLANK}
        return {name: torch.full_like(self.example, BLANK, device=self._device(placement))}

    def store(self, name: str, value: Any, placement: StatePlacement) -> Entry:
        return {name: value}

    def fits(self, value: Any, placement: StatePlacement) -> bool:
        has_dtypes = self.example is not None and isinstance(value, Tensor)
        return not has_dtypes or value.dtype == getattr(self.example, "dtype", None)

    def load(self, name: str, entry: Entry, placement: StatePlacement) -> Any:
        value = entry[name]
        if not isinstance(value, Tensor):
            return value
        if self.example is None:
            return value.to(placement.device) if value.ndim else value
        return full_tensor(value).to(self._device(placement), self.example.dtype)

    def _device(self, placement: StatePlacement) -> torch.device:
        if self.example is None or self.example.is_meta:
            return placement.device
        return self.example.device


@dataclass(frozen=True)
class Elementwise(Field):
    """A tensor with one value for each element of the parameter."""

    dtype: torch.dtype

    def blank(self, name: str, placement: StatePlacement) -> Entry:
        return {
            name: placement.shard.distribute(placement.blank(placement.shard.shape, self.dtype))
        }

    def store(self, name: str, value: Any, placement: StatePlacement) -> Entry:
        if placement.shard.has_same_placement(value) and any(
            split.strided for split in placement.shard.layout.splits
        ):
            # torch 2.7's ops drop a strided placement, so shards would be saved at wrong offsets.
            return {name: placement.shard.distribute(value.to_local())}
        if placement.length is None or isinstance(value, DTensor):
            return {name: value}
        return {name: placement.shard.distribute(placement.trim(value))}

    def fits(self, value: Any, placement: StatePlacement) -> bool:
        if placement.length is not None:  # the adapter vouches for local state
            return True
        wanted = placement.shard.layout.shape, self.dtype
        return isinstance(value, Tensor) and (value.shape, value.dtype) == wanted

    def check(self, name: str, entry: Entry, placement: StatePlacement) -> None:
        check_shape(name, entry[name], placement.shard.layout.shape)

    def load(self, name: str, entry: Entry, placement: StatePlacement) -> Tensor:
        value = entry[name]
        if (
            placement.length is None
            and placement.shard.has_same_placement(value)
            and value.device == placement.device
            and value.dtype == self.dtype
        ):
            return value  # type: ignore[no-any-return]
        values = placement.shard.local_part(value).to(placement.device, self.dtype)
        if placement.length is None:
            return placement.shard.distribute(values)
        return placement.pad(values)


@dataclass(frozen=True)
class Sampled(Field):
    """A vector with a value for every `step`-th element of the flattened parameter.

    A rank holds the values of its own elements, and a 0-D tensor stands for all of them.
    """

    dtype: torch.dtype
    step: int

    def blank(self, name: str, placement: StatePlacement) -> Entry:
        return {name: placement.blank_vector(self._length(placement), self.dtype)}

    def store(self, name: str, value: Any, placement: StatePlacement) -> Entry:
        shard, length = placement.shard, self._length(placement)
        if self._is_local_chunk(placement):
            piece = value.expand(len(shard.vector_range(length))).contiguous()
            return {name: shard.distribute_vector(piece, length)}
        term = value.new_zeros(length)
        term[self._slots(placement)] = value
        return {name: shard.shard_vector(shard.sum_over_shards(term))}

    def check(self, name: str, entry: Entry, placement: StatePlacement) -> None:
        if getattr(entry[name], "ndim", None) != 0:
            check_shape(name, entry[name], (self._length(placement),))

    def load(self, name: str, entry: Entry, placement: StatePlacement) -> Tensor:
        vector = entry[name]
        if vector.ndim == 0:
            vector = full_tensor(vector).expand(self._length(placement))
        if self._is_local_chunk(placement):
            values = placement.shard.local_vector(vector)
        else:
            values = full_tensor(vector)[self._slots(placement).to(vector.device)]
        return values.to(placement.device, self.dtype).contiguous()

    def _length(self, placement: StatePlacement) -> int:
        return ceil_div(prod(placement.shard.layout.shape), self.step)

    def _is_local_chunk(self, placement: StatePlacement) -> bool:
        return not placement.shard.layout.splits or placement.shard.layout.matches_flat_chunks(
            self.step
        )

    def _slots(self, placement: StatePlacement) -> Tensor:
        shard = placement.shard
        return shard.sample(shard.flat_indices(placement.device), self.step) // self.step


def is_blank(value: Any) -> bool:
    """Return whether this rank's part of a stored value is blank."""
    if not isinstance(value, Tensor):
        return isinstance(value, float) and value == 0 and copysign(1, value) < 0
    part = local_tensor(value)
    if part.is_meta or part.numel() == 0:
        return True
    # The first element of real state is nearly always nonzero, which saves a full scan.
    if type(part) is not Tensor or part.is_sparse or part[(0,) * part.ndim].item() != 0:
        return False
    real = part.real if part.is_complex() else part
    return not part.any() and (not real.is_floating_point() or bool(real.signbit().all()))


def can_be_blank(value: Any) -> bool:
    """Return whether a blank of this kind can be told from real state, as floats' can."""
    if not isinstance(value, Tensor):
        return isinstance(value, float)
    return value.is_floating_point() and value.numel() > 0 and not value.is_meta


def check_shape(name: str, value: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise OptimizerStateError(f"its {name!r} is a {type(value).__name__}, not a tensor.")
    if value.shape != shape:
        raise OptimizerStateError(f"its {name!r} has shape {tuple(value.shape)}, not {shape}.")


def keys_of_field(name: str, entry: Mapping[str, Any]) -> list[str]:
    """Return the entry's keys that hold the field `name`."""
    return [key for key in entry if key == name or key.startswith(f"{name}::")]
