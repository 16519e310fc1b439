"""Runs each collective of a group on the fastest backend that supports it.

A method first passes its arguments straight to the C++ core. If the core does not support them,
`_run` validates them, and then records the call in a static graph or runs it on another backend.
"""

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
from paddle_comm._backends.base import serves_cpu, transpose_blocks
from paddle_comm._backends.cuda import selection
from paddle_comm._backends.cuda.kernels import MAX_BYTES
from paddle_comm._backends.gloo import GlooBackend
from paddle_comm._backends.nccl import NcclBackend
from paddle_comm._calls import INVALID_OP, OP_CODES, Call
from paddle_comm._errors import CommError
from paddle_comm._private import bump_inplace_version


class Count(NamedTuple):
    """The use of one collective on this rank.

    Attributes:
        calls: The number of completed calls.
        bytes: The total size of this rank's inputs to those calls.
    """

    calls: int
    bytes: int


class Communicator:
    """Runs collectives among the ranks of a group.

    Every rank of the group must create the communicator, and then make the same calls in the same
    order. CPU tensors go through shared memory within a host, and through Paddle's own process
    group between hosts. GPU tensors go to the CUDA kernels if those were built and support the
    call, and otherwise to NCCL. Autograd records none of these calls.

    A communicator is a context manager, which closes it on exit.

    Args:
        group: A group from `paddle.distributed.new_group`. The default is all ranks.
        timeout: Seconds to wait for a stalled rank of this host, on a CPU or in a CUDA kernel.
        shared_memory: If false, use only Paddle's process group. Creating the communicator is then
            not a collective.

    Attributes:
        rank: This process's rank within the group.
        size: The number of ranks in the group.

    Raises:
        CommError: This rank is not in the group, a launched job has not called
            `init_parallel_env`, or the ranks could not reach each other.
        TypeError: `group` is not a Paddle group.
        ValueError: `timeout` is not positive, or a rank has an invalid `PADDLE_COMM_ISA` or
            `PADDLE_COMM_GPU`.

    Warns:
        RuntimeWarning: Shared memory or the CUDA kernels are unusable, so a slower backend runs.

    Example:
        ```python
        import paddle
        import paddle_comm

        paddle.distributed.init_parallel_env()  # on two ranks
        with paddle_comm.Communicator(timeout=60) as communicator:
            x = paddle.full([2], communicator.rank + 1.0)
            print(communicator.all_reduce(x).tolist())  # [3.0, 3.0]
        ```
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
            self._topology = rendezvous.unshared(self.size)
            self._gpu = selection.Selection(reason="shared_memory is false")

        # On every backend, the host's shared memory records that the communicator failed or closed.
        self._local_shm = self._topology.local_shm
        # If all ranks share one host, that memory can run a whole collective.
        self._fast_path = self._local_shm if len(self._topology.hosts) == 1 else None
        self._gloo: GlooBackend | None = None
        self._nccl: NcclBackend | None = None
        if group is not None and self.size > 1:
            self._gloo = GlooBackend(group, self._topology)
            self._nccl = NcclBackend(group)
        self._has_only_gloo = self._gloo is not None and serves_cpu(self._gloo.group)
        self._slow_path_counts = dict.fromkeys(self._local_shm.counts, Count(0, 0))
        self._busy = threading.Lock()

    @property
    def path(self) -> str:
        """A description of the backend for CPU tensors, such as `"shared memory (avx2)"`."""
        if self.size == 1:
            return "one rank"
        host_count = len(self._topology.hosts)
        if host_count == self.size:
            return "Paddle's process group"
        shared_memory = f"shared memory ({self._local_shm.isa})"
        if host_count == 1:
            return shared_memory
        return f"{shared_memory}, and Paddle's process group among {host_count} hosts"

    @property
    def gpu_path(self) -> str:
        """A description of the backend for GPU tensors, with the reason if that is NCCL."""
        if self._gpu.kernels is not None:
            return f"CUDA kernels up to {MAX_BYTES >> 20} MiB, then NCCL through Paddle"
        return "one rank" if self.size == 1 else f"NCCL through Paddle ({self._gpu.reason})"

    @property
    def counts(self) -> dict[str, Count]:
        """For each collective's name, its completed `calls` and the `bytes` of this rank's inputs.

        Example:
            ```python
            import paddle
            import paddle_comm

            communicator = paddle_comm.Communicator()
            communicator.all_reduce(paddle.ones([4], "float32"))
            print(communicator.counts["all_reduce"])  # Count(calls=1, bytes=16)
            ```
        """
        counts = dict(self._slow_path_counts)
        if self._fast_path is not None:
            for name, (calls, nbytes) in self._fast_path.counts.items():
                counts[name] = Count(counts[name].calls + calls, counts[name].bytes + nbytes)
        return counts

    @unified
    def all_reduce(self, tensor: Tensor, op: str | int = "sum") -> Tensor:
        """Reduce a tensor over the ranks, in place.

        On a CPU, every rank gets a bitwise identical result, and 16-bit floats are accumulated in
        float32.

        Args:
            tensor: A tensor of integers, or of floats of 16 bits or more. It may be strided.
            op: `"sum"`, `"avg"`, `"max"` or `"min"`, or the same from
                `paddle.distributed.ReduceOp`. An average needs floats.

        Returns:
            `tensor`, which now holds the result.

        Raises:
            CommError: The ranks made different calls, a rank died or timed out, or the
                communicator is closed or in use by another thread.
            TypeError: `tensor` is not a dense, local Paddle tensor.
            ValueError: `op` or the dtype is unsupported, or the tensor's elements share memory.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            x = paddle.to_tensor([communicator.rank, 5])
            communicator.all_reduce(x, "max")
            print(x.tolist())  # [1, 5]
            ```
        """
        fast_path = self._fast_path
        if fast_path is not None and fast_path.all_reduce(tensor, OP_CODES.get(op, INVALID_OP)):
            bump_inplace_version(tensor)
            return tensor
        return self._run(_calls.all_reduce, tensor, op)

    @unified
    def all_reduce_rms_norm(
        self, tensor: Tensor, residual: Tensor, weight: Tensor, epsilon: float = 1e-6
    ) -> tuple[Tensor, Tensor]:
        """Fuse an all-reduce, a residual addition and an RMS norm, in place. For inference only.

        The sum of `tensor` over the ranks is added to `residual`. `tensor` then becomes
        `residual / sqrt(mean(residual**2, axis=-1) + epsilon) * weight`.

        Args:
            tensor: This rank's partial result, in floats of 16 bits or more.
            residual: A tensor of the same shape, dtype and device.
            weight: The norm's scale, a vector as long as the last dimension of `tensor`.
            epsilon: A non-negative number that is added to the mean square.

        Returns:
            `(tensor, residual)`, which now hold the normalized values and the new residual.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: An operand is not a dense, local Paddle tensor.
            ValueError: The operands do not match or they overlap in memory, `epsilon` is negative,
                or `tensor` or `residual` requires a gradient.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            x, residual, weight = paddle.ones([2]), paddle.full([2], 2.0), paddle.ones([2])
            communicator.all_reduce_rms_norm(x, residual, weight, epsilon=0)
            print(x.tolist(), residual.tolist())  # [1.0, 1.0] [4.0, 4.0]
            ```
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
        """Reduce a tensor over the ranks, and return this rank's shard of the result.

        Args:
            tensor: The input, which is not changed.
            op: The reduction, as for `all_reduce`.
            axis: The dimension to shard. Its size must be a multiple of the number of ranks.

        Returns:
            A new tensor. On rank r, it is block r of the reduced tensor along `axis`.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor, or `axis` is not an integer.
            ValueError: `op` or the dtype is unsupported, or `axis` is out of range or not
                divisible among the ranks.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            print(communicator.reduce_scatter(paddle.ones([4])).tolist())  # [2.0, 2.0]
            ```
        """
        if self._fast_path is not None:
            result = self._fast_path.reduce_scatter(tensor, OP_CODES.get(op, INVALID_OP), axis)
            if result is not None:
                return result
        return self._run(_calls.reduce_scatter, tensor, op, axis)

    @unified
    def all_gather(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Concatenate the ranks' tensors in rank order.

        Args:
            tensor: A tensor of any dtype, with the same shape on every rank.
            axis: The dimension along which to concatenate. 0-D tensors are gathered into a vector.

        Returns:
            A new tensor, which is the same on every rank.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor, or `axis` is not an integer.
            ValueError: `axis` is out of range.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            x = paddle.full([1, 2], communicator.rank, "int64")
            print(communicator.all_gather(x, axis=1).tolist())  # [[0, 0, 1, 1]]
            ```
        """
        if self._fast_path is not None:
            result = self._fast_path.all_gather(tensor, axis)
            if result is not None:
                return result
        return self._run(_calls.all_gather, tensor, axis)

    @unified
    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Split dimension 0 into one block for each rank, and send block r to rank r.

        Args:
            tensor: A tensor of any dtype, whose first dimension is a multiple of the number of
                ranks.

        Returns:
            A new tensor of the same shape, whose block s came from rank s.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor.
            ValueError: The first dimension is missing, or not divisible among the ranks.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            x = paddle.full([4], communicator.rank, "int64")
            print(communicator.all_to_all(x).tolist())  # [0, 0, 1, 1]
            ```
        """
        if self._fast_path is not None:
            result = self._fast_path.all_to_all(tensor)
            if result is not None:
                return result
        return self._run(_calls.all_to_all, tensor)

    @unified
    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        """Overwrite a tensor with the values that it has on one rank.

        Args:
            tensor: A tensor of any dtype, with the same shape on every rank.
            src: The sending rank. This is a rank within the group, not a global rank.

        Returns:
            `tensor`, which now holds the values of rank `src`.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor, or `src` is not an integer.
            ValueError: `src` is out of range, or the tensor's elements share memory.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            x = paddle.to_tensor([communicator.rank])
            print(communicator.broadcast(x, src=1).tolist())  # [1]
            ```
        """
        if self._fast_path is not None and self._fast_path.broadcast(tensor, src):
            bump_inplace_version(tensor)
            return tensor
        return self._run(_calls.broadcast, tensor, src)

    def barrier(self) -> None:
        """Wait until every rank has called this method.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
        """
        if self._fast_path is not None:
            self._fast_path.barrier()
            return
        with self._slow_path("barrier"):
            self._check_same_call("barrier")

    def close(self) -> None:
        """Release the shared memory, without waiting for the other ranks.

        Later collectives raise `CommError`. Closing twice is harmless.

        Raises:
            CommError: Another thread is in a shared-memory collective of this communicator.
        """
        self._local_shm.close()
        if self._gloo is not None:
            self._gloo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, CommError):
            try:
                self._check_kernels()
            except CommError as cause:  # After a kernel traps, Paddle's own error names no rank.
                error.add_note(f"paddle-comm: {cause}")
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a layer must communicate with the same ranks.

    def _all_to_all_transposed(self, matrix: Tensor) -> Tensor:
        """Run an `all_to_all`, and join the received blocks along the columns."""
        kernels = self._gpu.kernels
        if kernels is not None and kernels.supports(Call("all_to_all", matrix)):
            return self._run(_calls.all_to_all_transposed, matrix)
        return transpose_blocks(self.all_to_all(matrix), self.size)

    def _run(self, validate: Callable[..., Call], tensor: Any, *arguments: Any) -> Tensor:
        """Validate a call that the fast path did not run, and then record it or run it."""
        try:
            call = validate(self.size, tensor, *arguments)
            self._check_place(tensor)
        except (TypeError, ValueError) as error:
            # Tell the peers, or one with valid input would pair its call with this rank's next one.
            if paddle.in_dynamic_mode() and not self._goes_to_nccl(tensor):
                with self._slow_path():
                    self._check_same_call(f"{validate.__name__} with bad input ({error})")
            raise
        if not _calls.is_eager(tensor):
            recorded: Tensor = _static.record(self, call)
            return recorded
        with self._slow_path(call.name, prod(tensor.shape) * tensor.element_size()):
            self._check_kernels()
            kernels = self._gpu.kernels
            if kernels is not None and kernels.supports(call):
                result = kernels.run(call)
            else:
                result = self._run_on_backend(call)
        if result is tensor:
            bump_inplace_version(tensor)
        if call.norm is not None:
            bump_inplace_version(call.norm.residual)
        return result

    def _check_place(self, tensor: Tensor) -> None:
        """Raise unless a backend serves the tensor. gloo would read a GPU's address on the host."""
        if self._has_only_gloo and _calls.is_eager(tensor) and not _is_on_cpu(tensor):
            raise ValueError(
                f"the tensor is on {tensor.place}, but the group uses gloo, which serves only the "
                "CPU. Use an NCCL group, or pass tensor.cpu()."
            )

    def _goes_to_nccl(self, tensor: Any) -> bool:
        """Return whether the peers of this call are likely to be in NCCL, which checks nothing."""
        if self._has_only_gloo:
            return False
        if _calls.is_eager(tensor):
            return not _is_on_cpu(tensor)
        return self._nccl is not None

    def _run_on_backend(self, call: Call) -> Tensor:
        """Run a call through gloo or NCCL, neither of which fuses the norm."""
        on_cpu = _is_on_cpu(call.tensor)
        backend = self._gloo if on_cpu else self._nccl
        result: Tensor = call.tensor
        if backend is not None:
            result = backend.run(call)
        elif call.result_shape is not None:  # A single rank's GPU tensor only needs a copy.
            result = result.detach().clone().reshape(call.result_shape)
        if call.norm is not None:
            if on_cpu:  # A single-rank all-reduce does nothing, so this applies only the norm.
                rendezvous.single_rank_shm().all_reduce_rms_norm(result, *call.norm)
            else:
                _static.add_rms_norm(result, *call.norm)
        return result

    def _check_kernels(self) -> None:
        """Raise any fault that a CUDA kernel has recorded."""
        if self._gpu.kernels is not None:
            self._gpu.kernels.endpoint.check()

    def _check_same_call(self, description: str) -> None:
        """Wait for every rank, and raise `CommError` unless all pass the same description."""
        if self._fast_path is None and self._gloo is not None:
            self._gloo.check_same_call(description)
        else:
            self._local_shm.check_same_call(description)

    def _record_fault(self, cause: str) -> None:
        self._local_shm.record_fault(cause)
        if self._gloo is not None:
            self._gloo.record_fault(cause)

    @contextmanager
    def _slow_path(self, name: str | None = None, nbytes: int = 0) -> Iterator[None]:
        """Guard a call as the C++ core guards its own.

        This rejects a second thread and a failed communicator, and records a failure for the peers.
        If `name` is given, a completed call is counted under that name.
        """
        if not self._busy.acquire(blocking=False):
            raise CommError("this communicator is in another call. Give each thread its own.")
        try:
            self._local_shm.check()
            try:
                yield
            except CommError as error:
                self._record_fault(str(error))
                raise
            except BaseException as error:
                cause = f"rank {dist.get_rank()} was stopped in a collective by {error!r}"
                self._record_fault(cause)
                raise
        finally:
            self._busy.release()
        if name is not None:
            count = self._slow_path_counts[name]
            self._slow_path_counts[name] = Count(count.calls + 1, count.bytes + nbytes)


def _needs_gradient(tensor: object, residual: object) -> bool:
    stopped = getattr(tensor, "stop_gradient", True) and getattr(residual, "stop_gradient", True)
    return not stopped and paddle.is_grad_enabled()


def _is_on_cpu(tensor: Tensor) -> bool:
    return bool(tensor.place.is_cpu_place())
