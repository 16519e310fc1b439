"""CPU tensors among ranks that do not all share memory.

Each host reduces its own ranks' tensors. gloo then only moves bytes, and our kernels reduce the
hosts' results in order. So none of gloo's arithmetic is used, which is wrong for float16 and whose
order depends on the size.

Every rank joins every gloo call. Paddle numbers a group's messages by the calls that each rank has
made, so a send between two ranks alone would put the whole group out of step.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_comm._backends.base import ProcessGroupBackend, gather_rows, wrap_paddle_errors
from paddle_comm._calls import AVG, SUM, Call
from paddle_comm._errors import CommError
from paddle_comm._native import SharedMemory
from paddle_comm._private import allocate

# A collective opens with a message of fixed size: the call in words, and a small tensor.
_TEXT_BYTES, _INLINE_BYTES = 256, 16 << 10
# Up to this much extra traffic, gathering everything costs less than scattering shares first.
_GATHER_BYTES = 512 << 10
_FAULT = "!"
_CPU = paddle.CPUPlace()


class GlooBackend(ProcessGroupBackend):
    def __init__(self, group: Group, hosts: list[list[int]], memory: SharedMemory) -> None:
        """`hosts` lists the ranks within the group by host, and `memory` joins those of ours."""
        super().__init__(group)
        self._local_shm = memory
        self._leaders = [ranks[0] for ranks in hosts]

    def check_same_call(self, text: str) -> None:
        with self._local_phase(text):
            pass
        self._exchange_header(text)

    def _all_reduce(self, call: Call, flat: Tensor) -> Tensor:
        partial = self._reduce_locally(call, flat)
        data = partial.view(paddle.uint8)
        if data.shape[0] <= _INLINE_BYTES:
            rows = self._exchange_header(call.describe(), data)[self._leaders]
            return self._reduce_rows(call, _to_tensor(rows).view(partial.dtype))
        self._exchange_header(call.describe())
        if data.shape[0] * (self.size - 2) <= _GATHER_BYTES:
            gathered = gather_rows(data, self.group)
            if len(self._leaders) < self.size:
                gathered = paddle.stack([gathered[rank] for rank in self._leaders])
            return self._reduce_rows(call, gathered.view(partial.dtype))
        if padding := -flat.shape[0] % self.size * partial.element_size():
            partial = paddle.concat([data, _to_tensor(np.zeros(padding, "u1"))]).view(partial.dtype)
        share = self._reduce_shards(call, partial).view(paddle.uint8)
        return gather_rows(share, self.group).reshape([-1]).view(flat.dtype)[: flat.shape[0]]

    def _reduce_scatter(self, call: Call, flat: Tensor) -> Tensor:
        partial = self._reduce_locally(call, flat)
        self._exchange_header(call.describe())
        return self._reduce_shards(call, partial)

    def _all_gather(self, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        return gather_rows(data, self.group)

    def _all_to_all(self, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        return self._scatter_from(list(range(self.size)), data)

    def _broadcast(self, source: int, call: Call, data: Tensor) -> Tensor:
        self.check_same_call(call.describe())
        dist.stream.broadcast(data, source, self.group)
        return data

    def _reduce_locally(self, call: Call, flat: Tensor) -> Tensor:
        if len(self._leaders) == self.size:
            return flat
        is_narrow = flat.dtype in (paddle.float16, paddle.bfloat16)
        partial = flat.astype(paddle.float32) if is_narrow else flat.clone()
        with self._local_phase(call.describe()):
            self._local_shm.all_reduce(partial, SUM if call.op == AVG else call.op)
        return partial

    def _reduce_shards(self, call: Call, partial: Tensor) -> Tensor:
        rows = self._scatter_from(self._leaders, partial.view(paddle.uint8))
        return self._reduce_rows(call, rows.view(partial.dtype))

    def _reduce_rows(self, call: Call, rows: Tensor) -> Tensor:
        total = self._local_shm.reduce_rows(rows, call.op, self.size)
        return total if total.dtype == call.tensor.dtype else total.astype(call.tensor.dtype)

    def _scatter_from(self, sources: list[int], data: Tensor) -> Tensor:
        """A matrix with this rank's share of each source's data."""
        shares = [allocate([data.shape[0] // self.size], data.dtype, _CPU) for _ in sources]
        for share, source in zip(shares, sources, strict=True):
            sent = data if source == self.group.rank else None
            dist.stream.scatter(share, sent, self.group.ranks[source], self.group)
        return paddle.stack(shares)

    @contextmanager
    def _local_phase(self, text: str) -> Iterator[None]:
        """Work among this host's ranks, after a check that they agree. Others hear of a failure."""
        try:
            self._local_shm.check_same_call(text)
            yield
        except CommError as error:
            with suppress(CommError):
                self._exchange_header(f"{_FAULT}{error}")
            raise

    def _exchange_header(self, text: str, data: Tensor | None = None) -> np.ndarray:
        """Check that all ranks give the same text. Gives their data, a row each."""
        end = _TEXT_BYTES + (0 if data is None else data.shape[0])
        message = np.zeros(_TEXT_BYTES + _INLINE_BYTES, "u1")
        encoded = text.encode(errors="replace")[:_TEXT_BYTES]
        message[: len(encoded)] = np.frombuffer(encoded, "u1")
        if data is not None:
            message[_TEXT_BYTES:end] = data.numpy()
        with wrap_paddle_errors("process group", self.group):
            rows = gather_rows(_to_tensor(message), self.group).numpy()

        texts = [row[:_TEXT_BYTES].tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]
        if fault := next((text for text in texts if text.startswith(_FAULT)), None):
            raise CommError(fault.removeprefix(_FAULT))
        for rank, other in zip(self.group.ranks, texts, strict=True):
            if other != texts[0]:
                raise CommError(
                    f"the ranks disagree: rank {self.group.ranks[0]} called {texts[0]}, and "
                    f"rank {rank} called {other}"
                )
        return rows[:, _TEXT_BYTES:end]


def _to_tensor(array: np.ndarray) -> Tensor:
    return paddle.to_tensor(array, place=_CPU)
