"""The backend for CPU tensors among ranks that do not all share memory.

Each host first reduces its own ranks' tensors. gloo then only moves bytes, and the C++ kernels
reduce the hosts' results in order. gloo's own arithmetic is never used, because it is wrong for
float16 and its order depends on the tensor's size.

Every rank joins every gloo call. Paddle numbers a group's messages by the calls that each rank has
made, so a send between only two ranks would put the whole group out of step.

An NCCL group can take gloo's part. It serves only GPU tensors, so the bytes go through the GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_comm._backends.base import (
    ProcessGroupBackend,
    gather_rows,
    place_for,
    serves_cpu,
    wrap_paddle_errors,
)
from paddle_comm._backends.rendezvous import Topology
from paddle_comm._calls import AVG, SUM, Call
from paddle_comm._errors import CommError
from paddle_comm._private import allocate

# A collective starts with a header of fixed size: the call's description, then any small tensor.
_DESCRIPTION_BYTES = 256
_INLINE_BYTES = 16 << 10
# Up to this much extra traffic, gathering the full tensors costs less than scattering shards first.
_MAX_EXTRA_GATHER_BYTES = 512 << 10
# A description with this prefix is an error message.
_FAULT_PREFIX = "!"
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

    def record_fault(self, cause: str) -> None:
        """Tell the other hosts at once, if that is possible."""
        if self._network is not None:
            self._network.record_fault(cause.encode(errors="replace"))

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
        if nbytes <= _INLINE_BYTES:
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

    def _reduce_scatter(self, call: Call, flat: Tensor) -> Tensor:
        partial = self._reduce_locally(call, flat)
        self._exchange_header(call.describe())
        return self._reduce_shards(call, partial)

    def _all_gather(self, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        return self._gather_rows(data)

    def _all_to_all(self, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        return self._scatter_from(list(range(self.size)), data)

    def _broadcast(self, source: int, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        staged = self._to_group(data)
        dist.stream.broadcast(staged, source, self.group)
        return self._from_group(staged)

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
        rows = self._scatter_from(self._leaders, partial.view(paddle.uint8))
        return self._reduce_rows(call, rows.view(partial.dtype))

    def _reduce_rows(self, call: Call, rows: Tensor) -> Tensor:
        total = self._local_shm.reduce_rows(rows, call.op, self.size)
        return total if total.dtype == call.tensor.dtype else total.astype(call.tensor.dtype)

    def _scatter_from(self, sources: list[int], data: Tensor) -> Tensor:
        """Return a matrix whose rows are this rank's shard of each source's data."""
        data = self._to_group(data)
        shards = [allocate([data.shape[0] // self.size], data.dtype, data.place) for _ in sources]
        for shard, source in zip(shards, sources, strict=True):
            sent = data if source == self.group.rank else None
            dist.stream.scatter(shard, sent, self.group.ranks[source], self.group)
        return self._from_group(paddle.stack(shards))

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
                self._exchange_header(f"{_FAULT_PREFIX}{error}")
            raise

    def _exchange_header(self, description: str, data: Tensor | None = None) -> np.ndarray:
        """Check that all ranks pass the same description. Returns their data, one row for each."""
        header = np.zeros(_DESCRIPTION_BYTES + _INLINE_BYTES, np.uint8)
        encoded = description.encode(errors="replace")[:_DESCRIPTION_BYTES]
        header[: len(encoded)] = np.frombuffer(encoded, np.uint8)
        end = _DESCRIPTION_BYTES
        if data is not None:
            end += data.shape[0]
            header[_DESCRIPTION_BYTES:end] = data.numpy()
        with wrap_paddle_errors("process group", self.group):
            sent = paddle.to_tensor(header, place=place_for(self.group))
            headers = gather_rows(sent, self.group).numpy()

        descriptions = [_description_in(row) for row in headers]
        for text in descriptions:
            if text.startswith(_FAULT_PREFIX):
                raise CommError(text.removeprefix(_FAULT_PREFIX))
        for rank, text in zip(self.group.ranks, descriptions, strict=True):
            if text != descriptions[0]:
                raise CommError(
                    f"the ranks disagree: rank {self.group.ranks[0]} called {descriptions[0]}, and "
                    f"rank {rank} called {text}"
                )
        return headers[:, _DESCRIPTION_BYTES:end]


def _description_in(header: np.ndarray) -> str:
    return header[:_DESCRIPTION_BYTES].tobytes().rstrip(b"\0").decode(errors="replace")


def _to_tensor(array: np.ndarray) -> Tensor:
    return paddle.to_tensor(array, place=_CPU)
