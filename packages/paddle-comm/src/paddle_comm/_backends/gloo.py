"""The backend for CPU tensors among ranks that do not all share memory.

Each host first reduces its own ranks' tensors. gloo then only moves bytes, and the C++ kernels
reduce the hosts' results in order. gloo's own arithmetic is never used, because it is wrong for
float16 and its order depends on the tensor's size.

The bytes go through one of the bridge's groups where there is one. Otherwise they go through
Paddle's own, in which every rank must join every call: it numbers its messages by the calls that
each rank has made, so a send between only two ranks would put the whole group out of step.

An NCCL group can take gloo's part. It serves only GPU tensors, so the bytes go through the GPU.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_comm._backends.base import (
    ProcessGroupBackend,
    bytes_like,
    gather_rows,
    place_for,
    serves_cpu,
    wrap_paddle_errors,
)
from paddle_comm._backends.header import FAULT_PREFIX, HEADER, Identity, read_texts
from paddle_comm._backends.rendezvous import Topology
from paddle_comm._calls import AVG, SUM, Call, describe_tensor
from paddle_comm._errors import CommError
from paddle_comm._private import allocate

# A collective starts with a message of fixed size: the header, then any small tensor. A second
# message costs much less on the bridge's groups than on Paddle's, so there the first is smaller.
_INLINE_BYTES, _BRIDGE_INLINE_BYTES = 16 << 10, 256
# Up to this much extra traffic, gathering the full tensors costs less than scattering shards first.
_MAX_EXTRA_GATHER_BYTES = 512 << 10
_CPU = paddle.CPUPlace()


class GlooBackend(ProcessGroupBackend):
    """Runs collectives through shared memory within each host, and through gloo between hosts.

    Args:
        group: The ranks.
        topology: Their hosts. Its `network`, if it has one, takes the place of `group`. That one
            has the communicator's timeout, and names the rank that died or stalled.
    """

    def __init__(self, group: Group, topology: Topology) -> None:
        super().__init__(topology.network or group)
        self._network: Any = topology.network.process_group if topology.network else None
        self._local_shm = topology.local_shm
        self._serves_cpu = serves_cpu(group)
        self._leaders = [ranks[0] for ranks in topology.hosts]
        self._host = next(ranks for ranks in topology.hosts if group.rank in ranks)
        self._is_bridged = type(self.group.process_group).__module__ == "paddle_comm._bridge"
        self._inline_bytes = _BRIDGE_INLINE_BYTES if self._is_bridged else _INLINE_BYTES
        is_used = len(topology.hosts) > 1
        self._identity = Identity(group, is_shared=is_used and topology.network is None)

    def reaches(self, peer: int) -> bool:
        """Return whether this rank can exchange messages with one peer, without the others."""
        return peer in self._host or self._is_bridged or not self._serves_cpu or self.size == 2

    def run(self, call: Call) -> Tensor:
        if call.is_message:
            return super().run(call)
        with self._identity.lock:
            return super().run(call)

    def record_fault(self, cause: str) -> None:
        """Tell the other hosts at once, if that is possible."""
        if self._network is not None:
            self._network.record_fault(cause.encode(errors="replace"))

    def flush(self) -> None:
        if self._network is not None:
            self._network.flush()

    def close(self) -> None:
        if self._network is not None:
            self._network.close()

    def check_same_call(self, description: str) -> None:
        with self._local_phase(description):
            pass
        self._exchange_header(description)

    def _all_reduce(self, call: Call, flat: Tensor) -> Tensor:
        partial = self._reduce_locally(call, flat)
        data = partial.view(paddle.uint8)
        nbytes = data.shape[0]

        # A small tensor travels in the header.
        if nbytes <= self._inline_bytes:
            rows = self._exchange_header(call.describe(), data)[self._leaders]
            return self._reduce_rows(call, _to_tensor(rows).view(partial.dtype))
        self._exchange_header(call.describe())

        # A medium one is gathered in full.
        if nbytes * (self.size - 2) <= _MAX_EXTRA_GATHER_BYTES:
            gathered = self._gather_rows(data)
            if len(self._leaders) < self.size:
                gathered = paddle.stack([gathered[rank] for rank in self._leaders])
            return self._reduce_rows(call, gathered.view(partial.dtype))

        # A large one is padded to equal shards, reduce-scattered, and then all-gathered.
        count = flat.shape[0]
        if remainder := count % self.size:
            padding = np.zeros((self.size - remainder) * partial.element_size(), np.uint8)
            partial = paddle.concat([data, _to_tensor(padding)]).view(partial.dtype)
        shard = self._reduce_shards(call, partial).view(paddle.uint8)
        return self._gather_rows(shard).reshape([-1]).view(flat.dtype)[:count]

    def _reduce(self, root: int, call: Call, flat: Tensor) -> Tensor:
        partial = self._reduce_locally(call, flat)
        self._exchange_header(call.describe())
        rows = self._collect(self._leaders, [root], partial.view(paddle.uint8))
        if self.group.rank != root:
            return flat
        return self._reduce_rows(call, rows.view(partial.dtype).reshape([len(self._leaders), -1]))

    def _reduce_scatter(self, call: Call, flat: Tensor) -> Tensor:
        partial = self._reduce_locally(call, flat)
        self._exchange_header(call.describe())
        return self._reduce_shards(call, partial)

    def _all_gather(self, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        return self._gather_rows(data)

    def _gather(self, root: int, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        return self._collect(range(self.size), [root], data)

    def _scatter(self, root: int, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        sizes = np.zeros((self.size, self.size), np.int64)
        sizes[root] = call.nbytes
        return self._trade(data, sizes)

    def _all_to_all(self, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        return self._collect(range(self.size), range(self.size), data)

    def _all_to_all_unequal(
        self, call: Call, data: Tensor, sent: list[int], received: list[int]
    ) -> Tensor:
        self.check_same_call(call.describe())
        rows = self._gather_rows(_to_tensor(np.array(sent + received, np.int64))).numpy()
        sizes, expected = rows[:, : self.size], rows[:, self.size :].T
        for source, target in np.argwhere(sizes != expected):
            width, dtype = call.tensor.element_size(), call.tensor.dtype.name.lower()
            counts = sizes[source, target] // width, expected[source, target] // width
            raise self._disagreement(source, target, *(f"{n} {dtype} elements" for n in counts))
        return self._trade(data, sizes)

    def _broadcast(self, root: int, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        staged = self._to_group(data)
        dist.stream.broadcast(staged, self.group.ranks[root], self.group)
        return self._from_group(staged)

    def _send(self, peer: int, call: Call, data: Tensor) -> None:
        if peer in self._host:
            self._local_shm.send(call.tensor, self._host.index(peer))
            return
        header = _to_tensor(self._identity.header(describe_tensor(call.tensor)))
        for part in [header, data] if call.nbytes else [header]:
            dist.stream.send(self._to_group(part), self.group.ranks[peer], self.group)

    def _recv(self, peer: int, call: Call, data: Tensor) -> Tensor:
        if peer in self._host:
            received = allocate(call.tensor.shape, call.tensor.dtype, _CPU)
            self._local_shm.recv(received, self._host.index(peer))
            return received

        def receive(buffer: Tensor) -> Tensor:
            staged = self._to_group(buffer)
            dist.stream.recv(staged, self.group.ranks[peer], self.group)
            return self._from_group(staged)

        own = self._identity.header(describe_tensor(call.tensor))
        headers = np.stack([receive(_to_tensor(own)).numpy(), own])
        sent, expected = read_texts(headers, [self.group.ranks[peer], dist.get_rank()])
        if sent != expected:
            raise self._disagreement(peer, self.group.rank, sent, expected)
        return receive(data) if call.nbytes else data

    def _disagreement(self, source: int, target: int, sent: str, expected: str) -> CommError:
        ranks = self.group.ranks
        return CommError(
            f"the ranks disagree: rank {ranks[source]} sent {sent}, and rank {ranks[target]} "
            f"expected {expected}"
        )

    def _reduce_locally(self, call: Call, flat: Tensor) -> Tensor:
        """Return this host's partial result. 16-bit floats stay in float32, to round only once."""
        if len(self._leaders) == self.size:
            return flat
        is_16_bit_float = flat.dtype in (paddle.float16, paddle.bfloat16)
        partial = flat.astype(paddle.float32) if is_16_bit_float else flat.clone()
        with self._local_phase(call.describe()):
            self._local_shm.all_reduce(partial, SUM if call.op == AVG else call.op)
        return partial

    def _reduce_shards(self, call: Call, partial: Tensor) -> Tensor:
        """Return this rank's shard of the reduction of the hosts' partial results."""
        rows = self._collect(self._leaders, range(self.size), partial.view(paddle.uint8))
        return self._reduce_rows(call, rows.view(partial.dtype).reshape([len(self._leaders), -1]))

    def _reduce_rows(self, call: Call, rows: Tensor) -> Tensor:
        total = self._local_shm.reduce_rows(rows, call.op, self.size)
        return total if total.dtype == call.tensor.dtype else total.astype(call.tensor.dtype)

    def _collect(self, sources: Sequence[int], targets: Sequence[int], data: Tensor) -> Tensor:
        """Split each source's data equally among the targets. Return what this rank receives."""
        sizes = np.zeros((self.size, self.size), np.int64)
        sizes[np.ix_(sources, targets)] = data.shape[0] // len(targets)
        return self._trade(data if self.group.rank in sources else bytes_like(data, 0), sizes)

    def _trade(self, data: Tensor, sizes: np.ndarray) -> Tensor:
        """Run an all-to-all in which rank s sends `sizes[s, t]` bytes to rank t."""
        rank = self.group.rank
        if self._is_bridged:
            result = bytes_like(data, int(sizes[:, rank].sum()))
            splits = sizes[:, rank].tolist(), sizes[rank].tolist()
            dist.stream.alltoall_single(result, data, *splits, self.group)
            return result

        # Paddle's gloo has no all-to-all, and scatters only equal blocks.
        padded = self._to_group(_pad_blocks(data, sizes[rank]))
        blocks = []
        for source in np.flatnonzero(sizes.any(axis=1)):
            block = bytes_like(padded, int(sizes[source].max()))
            sent = padded if source == rank else None
            dist.stream.scatter(block, sent, self.group.ranks[source], self.group)
            if count := int(sizes[source, rank]):
                blocks.append(block[:count])
        return self._from_group(paddle.concat(blocks)) if blocks else bytes_like(data, 0)

    def _gather_rows(self, data: Tensor) -> Tensor:
        return self._from_group(gather_rows(self._to_group(data), self.group))

    def _to_group(self, data: Tensor) -> Tensor:
        return data if self._serves_cpu else paddle.to_tensor(data, place=place_for(self.group))

    def _from_group(self, data: Tensor) -> Tensor:
        return data if self._serves_cpu else data.cpu()  # This waits, which `to_tensor` does not.

    @contextmanager
    def _local_phase(self, description: str) -> Iterator[None]:
        """Check that this host's ranks make the same call, and tell other hosts of any failure."""
        try:
            self._local_shm.check_same_call(description)
            yield
        except CommError as error:
            self.record_fault(str(error))
            with suppress(CommError):
                self._exchange_header(f"{FAULT_PREFIX}{error}")
            raise

    def _exchange_header(self, description: str, data: Tensor | None = None) -> np.ndarray:
        """Check that all ranks pass the same description. Returns their data, one row for each."""
        message = np.zeros(HEADER.itemsize + self._inline_bytes, np.uint8)
        message[: HEADER.itemsize] = self._identity.header(description)
        end = HEADER.itemsize
        if data is not None:
            end += data.shape[0]
            message[HEADER.itemsize : end] = data.numpy()
        with wrap_paddle_errors("process group", self.group), self._identity.lock:
            sent = paddle.to_tensor(message, place=place_for(self.group))
            messages = gather_rows(sent, self.group).numpy()

        descriptions = read_texts(messages[:, : HEADER.itemsize], self.group.ranks)
        for rank, text in zip(self.group.ranks, descriptions, strict=True):
            if text != descriptions[0]:
                raise CommError(
                    f"the ranks disagree: rank {self.group.ranks[0]} called {descriptions[0]}, and "
                    f"rank {rank} called {text}"
                )
        return messages[:, HEADER.itemsize : end]


def _pad_blocks(data: Tensor, sizes: np.ndarray) -> Tensor:
    """Pad each of the blocks of `data` to the size of the largest."""
    if sizes.min() == sizes.max():
        return data
    padded = np.zeros((len(sizes), sizes.max()), np.uint8)
    for row, block in zip(padded, np.split(data.numpy(), np.cumsum(sizes)[:-1]), strict=True):
        row[: len(block)] = block
    return _to_tensor(padded.ravel())


def _to_tensor(array: np.ndarray) -> Tensor:
    return paddle.to_tensor(array, place=_CPU)
