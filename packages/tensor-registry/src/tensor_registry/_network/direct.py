"""The part of a transfer that goes over NIXL."""

import selectors
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from ssl import SSLSocket
from typing import NamedTuple

import torch

from tensor_registry._checksum import crc
from tensor_registry._checksum.threads import thread_map
from tensor_registry._errors import RegistryError
from tensor_registry._network import nixl, wire
from tensor_registry._tensors.chunks import as_bytes, as_memoryview, bump_version

_HOST_READ_BYTES = 4 << 20
"""Small enough that what a read brings is still in the CPU's cache when its CRC is computed."""

_GPU_READ_BYTES = 64 << 20
"""Nothing looks at these bytes until all have arrived, so only progress and pings limit a read."""

_PING_SECONDS = 0.1


class _Move(NamedTuple):
    path: str
    chunk: torch.Tensor
    to: wire.Region
    origin: wire.Region


def serving_agent(channel: wire.Channel, *, is_local: bool) -> nixl.Agent:
    if isinstance(channel.connection, SSLSocket):
        raise RegistryError("NIXL would send the weights outside TLS. Use transport='tcp'.")
    return nixl.agent("server", is_local=is_local)


def poll_until_request(agent: nixl.Agent, channel: wire.Channel) -> None:
    """Drive NIXL's progress on the server until the client sends its next request."""
    deadline = time.monotonic() + channel.timeout
    with selectors.DefaultSelector() as selector:
        selector.register(channel.connection, selectors.EVENT_READ)
        while not selector.select(0.001):
            agent.poll()
            if time.monotonic() > deadline:
                raise RegistryError("the transfer stalled.")


def read_directly(
    agent: nixl.Agent,
    channel: wire.Channel,
    offer: tuple[bytes, Mapping[str, wire.Region | None]],
    destinations: Mapping[str, torch.Tensor],
    advance: Callable[[int], None],
) -> tuple[Collection[str], dict[str, str]]:
    """Fill the tensors that are row-major on both sides.

    Return their paths, and the digests of those on the host. A GPU's tensors are digested later
    and together, since each digest there makes the host wait.
    """
    metadata, regions = offer
    moves = [
        move
        for path, destination in destinations.items()
        for move in _moves(path, destination, regions[path])
    ]
    filled = {move.path: destinations[move.path] for move in moves}
    for destination in filled.values():
        bump_version(destination)
    batches = [
        batch
        for (gpu, _), same_devices in groupby(moves, lambda move: (move.to[1], move.origin[1]))
        for batch in crc.batches(
            list(same_devices), lambda move: move.chunk.nbytes, _read_bytes(gpu)
        )
    ]

    def fetch(batch: Sequence[_Move]) -> list[crc.Part]:
        read([(move.to, move.origin, move.chunk.nbytes) for move in batch])
        return [
            (path, chunk.nbytes, crc.buffers_crc([as_memoryview(chunk)]))
            for path, chunk, _, _ in batch
            if chunk.is_cpu
        ]

    parts, last_ping = [], time.monotonic()
    with ExitStack() as stack:
        stack.enter_context(agent.registering(filled.values()))
        read = stack.enter_context(agent.reading_from(metadata, channel.timeout))
        fetched = stack.enter_context(thread_map(fetch, batches, nixl.READERS))
        for batch, crcs in zip(batches, fetched, strict=True):
            parts += crcs
            advance(sum(move.chunk.nbytes for move in batch))
            if time.monotonic() - last_ping > _PING_SECONDS:  # the server cannot see the reads
                channel.send(wire.Alive())
                channel.expect(wire.Alive)
                last_ping = time.monotonic()
    return filled, crc.combine(parts)


def _read_bytes(gpu: int | None) -> int:
    return _HOST_READ_BYTES if gpu is None else _GPU_READ_BYTES


def _moves(path: str, destination: torch.Tensor, origin: wire.Region | None) -> Iterator[_Move]:
    to = nixl.region(destination)
    if to is None or origin is None:
        return
    data, size = as_bytes(destination), _read_bytes(to[1])
    for start in range(0, len(data), size):
        chunk = data[start : start + size]
        yield _Move(path, chunk, (to[0] + start, to[1]), (origin[0] + start, origin[1]))
