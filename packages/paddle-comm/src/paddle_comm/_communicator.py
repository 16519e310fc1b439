"""Collectives for one group of ranks, each on the fastest path that can take it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple, Self

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group
from paddle.jit.marker import unified

from paddle_comm import _calls, _groups, _static
from paddle_comm._backends import rendezvous
from paddle_comm._backends.base import transpose_blocks
from paddle_comm._backends.cuda import selection
from paddle_comm._backends.cuda.kernels import MAX_BYTES
from paddle_comm._backends.gloo import GlooBackend
from paddle_comm._backends.nccl import NcclBackend
from paddle_comm._calls import OP_CODES, Call
from paddle_comm._errors import CommError
from paddle_comm._private import bump_inplace_version


class Count(NamedTuple):
    """A collective's completed calls, and the bytes of the tensors that this rank gave them."""

    calls: int
    bytes: int


class Communicator:
    """Collectives among the ranks of `group`, which must all create it and make the same calls.

    CPU tensors go through shared memory within a host, and through Paddle's own process group
    between hosts. GPU tensors go to the CUDA kernels, if those were built and suit the call, and
    otherwise to NCCL. Autograd records none of these calls.

    Args:
        group: By default, all ranks.
        timeout: Seconds to wait for a stalled rank of this host, on a CPU or in a CUDA kernel.
        shared_memory: If false, use Paddle's group alone. Creating it is then not a collective.
    """

    def __init__(
        self, group: Group | None = None, timeout: float = 600.0, *, shared_memory: bool = True
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        group = _groups.world_group() if group is None else group
        self.size = _groups.size_of(group)
        self.rank = _groups.rank_in(group)
        if group is not None and self.size > 1 and shared_memory:
            self._topology = rendezvous.connect(group, timeout)
            self._gpu = selection.select(group, len(self._topology.hosts), timeout)
        else:
            hosts = [[rank] for rank in range(self.size)]
            self._topology = rendezvous.Topology(hosts, rendezvous.single_rank_shm(), [])
            self._gpu = selection.Selection(reason="shared_memory is false")

        # The host's memory also holds the state of being failed or closed, on every path.
        self._local_shm = self._topology.memory
        self._fast_path = self._local_shm if len(self._topology.hosts) == 1 else None
        self._gloo = self._nccl = None
        if group is not None and self.size > 1:
            self._gloo, self._nccl = (
                GlooBackend(group, self._topology.hosts, self._local_shm),
                NcclBackend(group),
            )
        self._slow_path_counts = dict.fromkeys(self._local_shm.counts, Count(0, 0))
        self._busy = threading.Lock()

    @property
    def path(self) -> str:
        """What carries CPU tensors, in words."""
        hosts, memory = len(self._topology.hosts), f"shared memory ({self._local_shm.isa})"
        if hosts == self.size:
            return "one rank" if hosts == 1 else "Paddle's process group"
        return memory if hosts == 1 else f"{memory}, and Paddle's process group among {hosts} hosts"

    @property
    def gpu_path(self) -> str:
        """What carries GPU tensors, in words."""
        if self._gpu.kernels is not None:
            return f"CUDA kernels up to {MAX_BYTES >> 20} MiB, then NCCL through Paddle"
        return "one rank" if self.size == 1 else f"NCCL through Paddle ({self._gpu.reason})"

    @property
    def counts(self) -> dict[str, Count]:
        """The calls and bytes so far, by the name of the collective."""
        counts = dict(self._slow_path_counts)
        for name, (calls, total) in self._fast_path.counts.items() if self._fast_path else ():
            counts[name] = Count(counts[name].calls + calls, counts[name].bytes + total)
        return counts

    @unified
    def all_reduce(self, tensor: Tensor, op: str | int = "sum") -> Tensor:
        """Reduce over the ranks, in place, and return `tensor`.

        Args:
            op: "sum", "avg", "max" or "min", or the same from `paddle.distributed.ReduceOp`.
        """
        if self._fast_path is not None and self._fast_path.all_reduce(tensor, OP_CODES.get(op, -1)):
            bump_inplace_version(tensor)
            return tensor
        return self._run(_calls.all_reduce, tensor, op)

    @unified
    def all_reduce_rms_norm(
        self, tensor: Tensor, residual: Tensor, weight: Tensor, epsilon: float = 1e-6
    ) -> tuple[Tensor, Tensor]:
        """Sum `tensor` over the ranks, add it to `residual`, and normalize that. For inference.

        Works in place, and returns `(tensor, residual)`. `tensor` becomes
        `residual / sqrt(mean(residual**2, axis=-1) + epsilon) * weight`.
        """
        if (
            self._fast_path is not None
            and not _needs_gradient(tensor, residual)
            and self._fast_path.all_reduce_rms_norm(tensor, residual, weight, epsilon)
        ):
            bump_inplace_version(tensor)
            bump_inplace_version(residual)
        else:
            self._run(_calls.all_reduce_rms_norm, tensor, residual, weight, epsilon)
        return tensor, residual

    @unified
    def reduce_scatter(self, tensor: Tensor, op: str | int = "sum", axis: int = 0) -> Tensor:
        """Reduce over the ranks, cut `axis` into a block for each, and give this rank's block."""
        code = OP_CODES.get(op, -1)
        result = self._fast_path.reduce_scatter(tensor, code, axis) if self._fast_path else None
        return self._run(_calls.reduce_scatter, tensor, op, axis) if result is None else result

    @unified
    def all_gather(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Join the ranks' tensors along `axis`, in rank order. 0-D tensors make a vector."""
        result = self._fast_path.all_gather(tensor, axis) if self._fast_path else None
        return self._run(_calls.all_gather, tensor, axis) if result is None else result

    @unified
    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Cut dimension 0 into a block for each rank. Block s of the result comes from rank s."""
        result = self._fast_path.all_to_all(tensor) if self._fast_path else None
        return self._run(_calls.all_to_all, tensor) if result is None else result

    @unified
    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        """Overwrite `tensor` with that of the communicator's rank `src`, and return it."""
        if self._fast_path is not None and self._fast_path.broadcast(tensor, src):
            bump_inplace_version(tensor)
            return tensor
        return self._run(_calls.broadcast, tensor, src)

    def barrier(self) -> None:
        """Wait until every rank is here."""
        if self._fast_path is not None:
            return self._fast_path.barrier()
        with self._slow_path("barrier", 0):
            return self._check_same_call("barrier")

    def close(self) -> None:
        """Release the shared memory. This does not wait for the other ranks."""
        self._local_shm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, CommError):
            try:
                self._check_kernels()
            except CommError as cause:  # after a trap, Paddle's own error names no rank
                error.add_note(f"paddle-comm: {cause}")
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # so that a copy of a layer talks to the same ranks

    def _all_to_all_transposed(self, matrix: Tensor) -> Tensor:
        """`all_to_all`, with the blocks of the result side by side. It counts as that."""
        kernels = self._gpu.kernels
        if kernels is not None and kernels.supports(Call("all_to_all", matrix)):
            return self._run(_calls.all_to_all_transposed, matrix)
        return transpose_blocks(self.all_to_all(matrix), self.size)

    def _run(self, check: Callable[..., Call], tensor: Any, *arguments: Any) -> Tensor:
        """Refuse, record or run a call that shared memory could not take by itself."""
        try:
            call = check(self.size, tensor, *arguments)
        except (TypeError, ValueError) as error:
            # The peers must hear of it, or one with good input would pair it with our next call.
            if paddle.in_dynamic_mode() and not _is_on_gpu(tensor):
                with self._slow_path():
                    self._check_same_call(f"{check.__name__} with bad input ({error})")
            raise
        if not _calls.is_eager(tensor):
            recorded: Tensor = _static.record(self, call)
            return recorded
        with self._slow_path(call.name, prod(tensor.shape) * tensor.element_size()):
            self._check_kernels()
            if (kernels := self._gpu.kernels) is not None and kernels.supports(call):
                result = kernels.run(call)
            else:
                result = self._run_on_backend(call)
        if result is tensor:
            bump_inplace_version(tensor)
        if call.norm is not None:
            bump_inplace_version(call.norm[0])
        return result

    def _run_on_backend(self, call: Call) -> Tensor:
        on_cpu = call.tensor.place.is_cpu_place()
        result: Tensor = call.tensor
        if path := self._gloo if on_cpu else self._nccl:
            result = path.run(call)
        elif call.result_shape is not None:  # one rank, on a device
            result = result.detach().clone().reshape(call.result_shape)
        if call.norm is not None:
            if on_cpu:
                rendezvous.single_rank_shm().all_reduce_rms_norm(result, *call.norm)
            else:
                _static.add_rms_norm(result, *call.norm)
        return result

    def _check_kernels(self) -> None:
        if self._gpu.kernels is not None:
            self._gpu.kernels.endpoint.check()

    def _check_same_call(self, text: str) -> None:
        if self._fast_path is None and self._gloo is not None:
            self._gloo.check_same_call(text)
        else:
            self._local_shm.check_same_call(text)

    @contextmanager
    def _slow_path(self, name: str | None = None, size: int = 0) -> Iterator[None]:
        """Do what the core does around its own calls: refuse, record a failure, and count."""
        if not self._busy.acquire(blocking=False):
            raise CommError("this communicator is in another call. Give each thread its own.")
        try:
            self._local_shm.check()
            try:
                yield
            except BaseException as error:
                stopped = f"rank {dist.get_rank()} was stopped in a collective by {error!r}"
                self._local_shm.record_fault(
                    str(error) if isinstance(error, CommError) else stopped
                )
                raise
        finally:
            self._busy.release()
        if name is not None:
            calls, total = self._slow_path_counts[name]
            self._slow_path_counts[name] = Count(calls + 1, total + size)


def _needs_gradient(tensor: object, residual: object) -> bool:
    stopped = getattr(tensor, "stop_gradient", True) and getattr(residual, "stop_gradient", True)
    return not stopped and paddle.is_grad_enabled()


def _is_on_gpu(tensor: Any) -> bool:
    return _calls.is_eager(tensor) and tensor.place.is_gpu_place()
