"""Describes which parts of a full weight each rank holds."""

import copy
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Self

import paddle
from paddle import Tensor

from paddle_comm._communicator import Communicator

Span = tuple[int, int]  # a start and a stop

# Not an attribute of the parameter, since Paddle hands those to a constructor when it copies one.
_layouts: dict[int, tuple[weakref.ref[Tensor], "Layout"]] = {}


class Layout:
    """For each rank, the spans of one axis that make up its shard, in their order there.

    A fused projection has several spans a rank. Ranks that replicate a head list the same span.

    Paddle's checkpoints hold one block of a tensor from each rank, and its converters assume that
    each block of a fused weight has all the parts. Any other weight `is_stored_whole`.
    """

    def __init__(
        self, communicator: Communicator, axis: int, spans: Sequence[Sequence[Span]]
    ) -> None:
        self.communicator, self.axis, self.spans = communicator, axis, spans
        self.own_spans = spans[communicator.rank]
        self._holders = Counter(span for shard in spans for span in shard)
        self.length = max(stop for _, stop in self._holders)
        self.is_stored_whole = len(self.own_spans) > 1
        self.shared_spans = [span for span, count in self._holders.items() if count > 1]

    @classmethod
    def even(cls, communicator: Communicator, axis: int, length: int) -> Self:
        """Give each rank one block."""
        return cls.of_parts(communicator, axis, [(length, communicator.size)])

    @classmethod
    def of_parts(
        cls, communicator: Communicator, axis: int, parts: Sequence[tuple[int, int]]
    ) -> Self:
        """Give each rank one block of every part. A part is its length and its number of blocks."""
        spans: list[list[Span]] = [[] for _ in range(communicator.size)]
        start = 0
        for length, blocks in parts:
            for rank, shard in enumerate(spans):
                i = rank * blocks // communicator.size
                shard.append((start + length * i // blocks, start + length * (i + 1) // blocks))
            start += length
        return cls(communicator, axis, spans)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def on_axis(self, axis: int) -> "Layout":
        moved = copy.copy(self)
        moved.axis = axis
        return moved

    def full_shape(self, shape: Sequence[int]) -> list[int]:
        return self._resized(shape, self.length)

    def shard_shape(self, shape: Sequence[int]) -> list[int]:
        return self._resized(shape, sum(stop - start for start, stop in self.own_spans))

    def take(self, full: Tensor) -> Tensor:
        """Return a copy of this rank's shard."""
        return paddle.concat([self._slice(full, *span) for span in self.own_spans], self.axis)

    def gather(self, shard: Tensor) -> Tensor:
        """Return the full tensor, from shards of one size. Every rank must call this."""
        gathered = self.communicator.all_gather(shard, self.axis)
        pieces = dict(self._pieces(gathered, [span for spans in self.spans for span in spans]))
        return paddle.concat([pieces[span] for span in sorted(pieces)], self.axis)

    def sum_shared(self, gradient: Tensor) -> Tensor:
        """Return the gradient, with each shared span summed over the ranks that hold it."""
        pieces = dict(self._pieces(gradient, self.own_spans))
        terms = [
            pieces[start, stop]
            if (start, stop) in pieces
            else paddle.zeros(self._resized(gradient.shape, stop - start), gradient.dtype)
            for start, stop in self.shared_spans
        ]
        sums = self.communicator.all_reduce(paddle.concat(terms, self.axis))
        pieces.update(self._pieces(sums, self.shared_spans))
        return paddle.concat([pieces[span] for span in self.own_spans], self.axis)

    def shares(self, like: Tensor) -> Tensor:
        """Return 1 / n for each index of the shard that n ranks hold, shaped to broadcast."""
        shares = [
            paddle.full([stop - start], 1 / self._holders[start, stop], like.dtype)
            for start, stop in self.own_spans
        ]
        return paddle.concat(shares).reshape(self._resized([1] * like.ndim, -1))

    def _pieces(self, tensor: Tensor, spans: Sequence[Span]) -> Iterator[tuple[Span, Tensor]]:
        """Split a tensor that holds the spans side by side."""
        offset = 0
        for start, stop in spans:
            yield (start, stop), self._slice(tensor, offset, offset + stop - start)
            offset += stop - start

    def _slice(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        return paddle.slice(tensor, [self.axis], [start], [stop])

    def _resized(self, shape: Sequence[int], length: int) -> list[int]:
        return [length if axis == self.axis else size for axis, size in enumerate(shape)]


def set_layout(parameter: Any, layout: Layout) -> None:
    """Record that a parameter is a shard, also in the attributes that fleet reads."""
    parameter.is_distributed = layout.communicator.size > 1
    if parameter.is_distributed:
        parameter.split_axis, key = layout.axis, id(parameter)
        if isinstance(parameter, Tensor):
            _layouts[key] = weakref.ref(parameter, lambda _: _layouts.pop(key, None)), layout


def layout_of(parameter: object) -> Layout | None:
    """Return the layout of a parameter that is sharded among several ranks."""
    entry = _layouts.get(id(parameter))
    return entry[1] if entry else None


def sharded_parameters() -> list[tuple[Tensor, Layout]]:
    """Return every sharded parameter of this process."""
    pairs = [(reference(), layout) for reference, layout in list(_layouts.values())]
    return [(parameter, layout) for parameter, layout in pairs if parameter is not None]
