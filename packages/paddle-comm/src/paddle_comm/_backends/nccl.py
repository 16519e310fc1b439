"""The default backend for GPU tensors. It has not run on a GPU."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_comm._backends.base import ProcessGroupBackend, bytes_like, gather_rows
from paddle_comm._calls import AVG, MAX, MIN, PROD, SUM, Call
from paddle_comm._private import allocate

_OPS: dict[int, Any] = {
    SUM: dist.ReduceOp.SUM,
    AVG: dist.ReduceOp.AVG,
    MAX: dist.ReduceOp.MAX,
    MIN: dist.ReduceOp.MIN,
    PROD: dist.ReduceOp.PROD,
}


class NcclBackend(ProcessGroupBackend):
    """Runs collectives through Paddle's NCCL group, on the compute stream."""

    def check_same_call(self, description: str) -> None:
        """Do nothing, since a check would make the CPU wait for the GPU."""

    def _all_reduce(self, call: Call, flat: Tensor) -> Tensor:
        total = _widen(flat)
        dist.stream.all_reduce(total, _OPS[call.op], self.group, use_calc_stream=True)
        return total.astype(flat.dtype)

    def _reduce(self, root: int, call: Call, flat: Tensor) -> Tensor:
        total, dst = _widen(flat), self.group.ranks[root]
        dist.stream.reduce(total, dst, _OPS[call.op], self.group, use_calc_stream=True)
        return total.astype(flat.dtype)

    def _reduce_scatter(self, call: Call, flat: Tensor) -> Tensor:
        wide = _widen(flat)
        shard = allocate([flat.shape[0] // self.size], wide.dtype, flat.place)
        dist.stream.reduce_scatter(shard, wide, _OPS[call.op], self.group, use_calc_stream=True)
        return shard.astype(flat.dtype)

    def _all_gather(self, call: Call, data: Tensor) -> Tensor:
        return gather_rows(data, self.group)

    def _gather(self, root: int, call: Call, data: Tensor) -> Tensor:
        blocks = [] if call.only_reads else [paddle.empty_like(data) for _ in range(self.size)]
        dist.stream.gather(data, blocks, self.group.ranks[root], self.group, use_calc_stream=True)
        return data if call.only_reads else paddle.concat(blocks)

    def _scatter(self, root: int, call: Call, data: Tensor) -> Tensor:
        shard, sent = bytes_like(data, call.nbytes), data if root == self.group.rank else None
        dist.stream.scatter(shard, sent, self.group.ranks[root], self.group, use_calc_stream=True)
        return shard

    def _all_to_all(self, call: Call, data: Tensor) -> Tensor:
        received = paddle.empty_like(data)
        dist.stream.alltoall_single(received, data, group=self.group, use_calc_stream=True)
        return received

    def _all_to_all_unequal(
        self, call: Call, data: Tensor, sent: list[int], received: list[int]
    ) -> Tensor:
        result = bytes_like(data, sum(received))
        dist.stream.alltoall_single(result, data, received, sent, self.group, use_calc_stream=True)
        return result

    def _broadcast(self, root: int, call: Call, data: Tensor) -> Tensor:
        dist.stream.broadcast(data, self.group.ranks[root], self.group, use_calc_stream=True)
        return data

    def _send(self, peer: int, call: Call, data: Tensor) -> None:
        if call.nbytes:
            dist.stream.send(data, self.group.ranks[peer], self.group, use_calc_stream=True)

    def _recv(self, peer: int, call: Call, data: Tensor) -> Tensor:
        if call.nbytes:
            dist.stream.recv(data, self.group.ranks[peer], self.group, use_calc_stream=True)
        return data


def _widen(flat: Tensor) -> Tensor:
    """Cast 16-bit integers, which NCCL lacks, to int32."""
    return flat.astype(paddle.int32) if flat.dtype in (paddle.int16, paddle.uint16) else flat
