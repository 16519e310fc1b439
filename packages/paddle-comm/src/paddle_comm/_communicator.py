"""Collectives for one group of ranks, each on the fastest path that can take it."""

from typing import Self

import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_comm import _paddle_group, _rendezvous
from paddle_comm._errors import CommError
from paddle_comm._private import note_write


def world_group() -> Group | None:
    """The group of all ranks, or None for a process that runs alone."""
    if dist.is_initialized():
        return dist.get_group(0)
    if dist.get_world_size() > 1:
        raise CommError("call paddle.distributed.init_parallel_env() before any collective")
    return None


def size_of(group: Group | None) -> int:
    if group is None:
        return 1
    # Paddle also gives the rank -1 to the member of a group of one.
    if group.rank < 0 and dist.get_rank() not in group.ranks:
        raise CommError(f"rank {dist.get_rank()} is not in the group of ranks {group.ranks}")
    return len(group.ranks)


class Communicator:
    """Collectives among the ranks of `group`, which must all create it and make the same calls.

    CPU tensors go through shared memory when the ranks share a host. Everything else goes through
    Paddle's own process group. Autograd records none of these calls.

    Args:
        group: By default, all ranks.
        timeout: Seconds to wait for a stalled rank, on shared memory.
    """

    def __init__(self, group: Group | None = None, timeout: float = 600.0) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        group = world_group() if group is None else group
        self.size = size_of(group)
        self._peers = group if self.size > 1 else None
        self.rank: int = 0 if self._peers is None else self._peers.rank
        self._memory = None if self._peers is None else _rendezvous.connect(self._peers, timeout)
        self._closed = False

    @property
    def path(self) -> str:
        """What carries CPU tensors, in words."""
        if self._memory is not None:
            return f"shared memory ({self._memory.isa})"
        return "one rank" if self._open_peers() is None else "Paddle's process group"

    def all_reduce(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Sum over the ranks, in place, and return `tensor`."""
        if self._memory is not None and self._memory.all_reduce(tensor):
            note_write(tensor)
            return tensor
        return self._all_reduce_through_paddle(tensor)

    def all_to_all(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Cut dimension 0 into a block for each rank. Block s of the result comes from rank s."""
        if self._memory is not None:
            output = paddle.empty(tensor.shape, tensor.dtype, device=tensor.place)
            if self._memory.all_to_all(tensor, output):
                return output
        peers = self._open_peers()
        return tensor.detach().clone() if peers is None else _paddle_group.all_to_all(tensor, peers)

    def barrier(self) -> None:
        """Wait until every rank is here."""
        if self._memory is not None:
            self._memory.barrier()
        elif (peers := self._open_peers()) is not None:
            _paddle_group.barrier(peers)

    def close(self) -> None:
        """Release the shared memory. This does not wait for the other ranks."""
        if self._memory is not None:
            self._memory.close()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _all_reduce_through_paddle(self, tensor: paddle.Tensor) -> paddle.Tensor:
        if self._memory is not None:  # or a rank that chose shared memory would wait in vain
            self._memory.announce_all_reduce(tensor)
        if (peers := self._open_peers()) is not None:
            _paddle_group.all_reduce(tensor, peers)
        return tensor

    def _open_peers(self) -> Group | None:
        if self._closed:
            raise CommError("this communicator is closed")
        return self._peers
