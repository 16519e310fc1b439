"""The part of a pull that goes over NIXL."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch

from tensor_registry._checksum import crc
from tensor_registry._checksum.threads import thread_map
from tensor_registry._network import nixl, wire
from tensor_registry._tensors.chunks import as_bytes, bump_version

_READ_BYTES = 4 << 20
_PING_SECONDS = 0.1


class _Move(NamedTuple):
    span: crc.Span
    to: wire.Region
    origin: wire.Region


def read_directly(
    agent: nixl.Agent,
    channel: wire.Channel,
    offer: tuple[bytes, Mapping[str, wire.Region | None]],
    destinations: Mapping[str, torch.Tensor],
    advance: Callable[[int], None],
) -> dict[str, str]:
    """Fill the tensors that are row-major on both sides, and return the digests of what arrived."""
    metadata, regions = offer
    moves = [
        move
        for path, destination in destinations.items()
        for move in _moves(path, destination, regions[path])
    ]
    filled = {move.span.name: destinations[move.span.name] for move in moves}
    for destination in filled.values():
        bump_version(destination)
    batches = [
        batch
        for _, same_devices in groupby(moves, lambda move: (move.to[1], move.origin[1]))
        for batch in crc.batches(list(same_devices), lambda move: move.span.size, _READ_BYTES)
    ]

    def fetch(batch: Sequence[_Move]) -> list[int]:
        read([(move.to, move.origin, move.span.size) for move in batch])
        return [move.span.crc() for move in batch]

    values, last_ping = [], time.monotonic()
    with ExitStack() as stack:
        stack.enter_context(agent.registering(filled.values()))
        read = stack.enter_context(agent.reading_from(metadata, channel.timeout))
        fetched = stack.enter_context(thread_map(fetch, batches, nixl.READERS))
        for batch, crcs in zip(batches, fetched, strict=True):
            values += crcs
            advance(sum(move.span.size for move in batch))
            if time.monotonic() - last_ping > _PING_SECONDS:  # the server cannot see the reads
                channel.send(wire.Alive())
                channel.expect(wire.Alive)
                last_ping = time.monotonic()
    return crc.combine(filled, [move.span for move in moves], values)


def _moves(path: str, destination: torch.Tensor, origin: wire.Region | None) -> Iterator[_Move]:
    to = nixl.region(destination)
    if to is None or origin is None:
        return
    data = as_bytes(destination)
    for start in range(0, len(data), _READ_BYTES):
        chunk = data[start : start + _READ_BYTES]
        span = crc.Span(path, len(chunk), partial(crc.tensor_crc, chunk))
        yield _Move(span, (to[0] + start, to[1]), (origin[0] + start, origin[1]))
