"""The public collectives.

A method first passes its arguments straight to the C++ core. If the core does not support them,
`Dispatcher._run` validates them, and then records the call in a graph or runs it on a backend.
"""

import atexit
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import paddle
from paddle import Tensor
from paddle.distributed.communication.group import Group
from paddle.jit.marker import unified

from paddle_comm import _calls
from paddle_comm._backends.base import transpose_blocks
from paddle_comm._backends.cuda.kernels import MAX_BYTES
from paddle_comm._calls import INVALID_OP, OP_CODES, Call
from paddle_comm._dispatch import Dispatcher
from paddle_comm._errors import CommError
from paddle_comm._private import allocate, bump_inplace_version, outside_sot


class Count(NamedTuple):
    """The use of one collective on this rank.

    Attributes:
        calls: The number of completed calls.
        bytes: The total size of this rank's inputs to those calls. For `recv` and `scatter`, it is
            what this rank received.
    """

    calls: int
    bytes: int


class Communicator(Dispatcher):
    """Runs collectives among the ranks of a group.

    Every rank of the group must create the communicator, and then make the same calls in the same
    order. CPU tensors go through shared memory within a host, and through gloo between
    hosts. GPU tensors go to the CUDA kernels if those were built and support the
    call, and otherwise to NCCL. Autograd records none of these calls.

    A communicator is a context manager, which closes it on exit.

    Args:
        group: A group from `paddle.distributed.new_group`. The default is all ranks.
        timeout: Seconds to wait for a stalled rank, on a CPU or in a CUDA kernel.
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
        outside_sot(Dispatcher.__init__, self, group, timeout, shared_memory)
        self._has_sent = False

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
        fast = {} if self._fast_path is None else self._fast_path.counts
        counts = {}
        for name, (calls, nbytes) in self._slow_path_counts.items():
            fast_calls, fast_nbytes = fast.get(name, (0, 0))
            counts[name] = Count(calls + fast_calls, nbytes + fast_nbytes)
        return counts

    @unified
    def all_reduce(self, tensor: Tensor, op: str | int = "sum") -> Tensor:
        """Reduce a tensor over the ranks, in place.

        On a CPU, every rank gets a bitwise identical result, and 16-bit floats are accumulated in
        float32.

        Args:
            tensor: A tensor of integers, or of floats of 16 bits or more. It may be strided.
            op: `"sum"`, `"avg"`, `"max"`, `"min"` or `"prod"`, or the same from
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
    def reduce(self, tensor: Tensor, dst: int = 0, op: str | int = "sum") -> Tensor:
        """Reduce a tensor over the ranks, in place on one of them.

        Args:
            tensor: A tensor, as for `all_reduce`.
            dst: The rank within the group whose tensor gets the result. No other tensor changes.
            op: The reduction, as for `all_reduce`.

        Returns:
            `tensor`.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor, or `dst` is not an integer.
            ValueError: `dst` is out of range, or `op` or the dtype is unsupported.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            x = communicator.reduce(paddle.full([1], 3.0), dst=0, op="prod")
            assert x.item() == (9 if communicator.rank == 0 else 3)
            ```
        """
        fast_path = self._fast_path
        if fast_path is not None and fast_path.reduce(tensor, dst, OP_CODES.get(op, INVALID_OP)):
            bump_inplace_version(tensor)
            return tensor
        return self._run(_calls.reduce, tensor, dst, op)

    @unified
    def reduce_scatter(
        self, tensor: Tensor, op: str | int = "sum", axis: int = 0, *, out: Tensor | None = None
    ) -> Tensor:
        """Reduce a tensor over the ranks, and return this rank's shard of the result.

        Args:
            tensor: The input, which is not changed.
            op: The reduction, as for `all_reduce`.
            axis: The dimension to shard. Its size must be a multiple of the number of ranks.
            out: A tensor for the result, which may be strided. The default is a new one.

        Returns:
            On rank r, block r of the reduced tensor along `axis`.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor, or `axis` is not an integer.
            ValueError: `op` or the dtype is unsupported, `axis` is out of range or not divisible
                among the ranks, or `out` has the wrong shape or dtype.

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
            result = self._fast_path.reduce_scatter(tensor, OP_CODES.get(op, INVALID_OP), axis, out)
            if result is not None:
                if result is out:
                    bump_inplace_version(result)
                return result
        return self._run(_calls.reduce_scatter, tensor, op, axis, out=out)

    @unified
    def all_gather(self, tensor: Tensor, axis: int = 0, *, out: Tensor | None = None) -> Tensor:
        """Concatenate the ranks' tensors in rank order.

        Args:
            tensor: A tensor of any dtype, with the same shape on every rank.
            axis: The dimension along which to concatenate. 0-D tensors are gathered into a vector.
            out: A tensor for the result, which may be strided. The default is a new one.

        Returns:
            The result, which is the same on every rank.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor, or `axis` is not an integer.
            ValueError: `axis` is out of range, or `out` has the wrong shape or dtype.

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
            result = self._fast_path.all_gather(tensor, axis, out)
            if result is not None:
                if result is out:
                    bump_inplace_version(result)
                return result
        return self._run(_calls.all_gather, tensor, axis, out=out)

    @unified
    def gather(
        self, tensor: Tensor, dst: int = 0, axis: int = 0, *, out: Tensor | None = None
    ) -> Tensor | None:
        """Concatenate the ranks' tensors in rank order, on one rank.

        Args:
            tensor: A tensor, as for `all_gather`.
            dst: The rank within the group that gets the result.
            axis: The dimension along which to concatenate.
            out: A tensor for the result. It is ignored on the other ranks.

        Returns:
            The result on rank `dst`, and None on the others.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor, or an index is not an integer.
            ValueError: `dst` or `axis` is out of range, or `out` has the wrong shape or dtype.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            ranks = communicator.gather(paddle.to_tensor([communicator.rank]), dst=1)
            assert ranks is None if communicator.rank == 0 else ranks.tolist() == [0, 1]
            ```
        """
        if self._fast_path is not None:
            result = self._fast_path.gather(tensor, dst, axis, out)
            if result is True:
                return None
            if result is not None:
                if result is out:
                    bump_inplace_version(result)
                return result
        receives = self.rank == dst
        joined = self._run(
            _calls.gather, tensor, dst, axis, self.rank, out=out if receives else None
        )
        return joined if receives else None

    @unified
    def scatter(
        self, tensor: Tensor | None, src: int = 0, axis: int = 0, *, out: Tensor | None = None
    ) -> Tensor:
        """Split one rank's tensor into a shard for each rank.

        Args:
            tensor: On rank `src`, the full tensor, of any dtype. The other ranks pass either None
                and `out`, or a tensor of the same shape and dtype, whose values are not read.
            src: The sending rank, within the group.
            axis: The dimension to shard. Its size must be a multiple of the number of ranks.
            out: A tensor for the result, which may be strided. The default is a new one.

        Returns:
            On rank r, block r of the full tensor along `axis`.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is missing or not a dense, local Paddle tensor, or an index is not
                an integer.
            ValueError: `src` or `axis` is out of range, `axis` is not divisible among the ranks, or
                `out` has the wrong shape or dtype.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            full = paddle.to_tensor([7, 8]) if communicator.rank == 0 else None
            shard = communicator.scatter(full, src=0, out=paddle.empty([1], "int64"))
            assert shard.item() == 7 + communicator.rank
            ```
        """
        if self._fast_path is not None:
            result = self._fast_path.scatter(tensor, src, axis, out)
            if result is not None:
                if result is out:
                    bump_inplace_version(result)
                return result
        only_receives = tensor is None and self.rank != src
        given = out if only_receives else tensor
        return self._run(_calls.scatter, given, src, axis, only_receives, out=out)

    @unified
    def all_to_all(
        self,
        tensor: Tensor,
        in_split_sizes: Sequence[int] | None = None,
        out_split_sizes: Sequence[int] | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Split dimension 0 into one block for each rank, and send block r to rank r.

        Args:
            tensor: A tensor of any dtype.
            in_split_sizes: The number of rows to send to each rank. The default is equal parts.
            out_split_sizes: The number of rows to receive from each rank, which must be what that
                rank sends. The default is equal parts of as many rows as `tensor` has.
            out: A tensor for the result, which may be strided. The default is a new one.

        Returns:
            A tensor whose block s came from rank s.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            TypeError: `tensor` is not a dense, local Paddle tensor.
            ValueError: The first dimension is missing or does not fit the splits, or `out` has the
                wrong shape or dtype.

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
        fast_path, result = self._fast_path, None
        if in_split_sizes is None and out_split_sizes is None:
            if fast_path is not None:
                result = fast_path.all_to_all(tensor, out)
        elif fast_path is not None:
            with self._sharing_refusal("all_to_all", tensor):
                splits = _calls.all_to_all(
                    self.size, tensor, in_split_sizes, out_split_sizes
                ).splits
            assert splits is not None
            result = fast_path.all_to_all_unequal(tensor, *splits, out)
        if result is None:
            return self._run(_calls.all_to_all, tensor, in_split_sizes, out_split_sizes, out=out)
        if result is out:
            bump_inplace_version(result)
        return result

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

    @unified
    def send(self, tensor: Tensor, dst: int) -> None:
        """Send a tensor to one rank, which must `recv` it. The other ranks take no part.

        On a CPU it does not wait for the receiver, and the tensor may be changed once it returns.
        Messages between two ranks arrive in order.

        Args:
            tensor: A tensor of any dtype.
            dst: The receiving rank, within the group.

        Raises:
            CommError: The communicator has failed, is closed, or is in use by another thread.
            TypeError: `tensor` is not a dense, local Paddle tensor, or `dst` is not an integer.
            ValueError: `dst` is out of range or is this rank, or the path cannot send.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            with paddle_comm.Communicator() as communicator:
                peer = 1 - communicator.rank
                communicator.send(paddle.to_tensor([communicator.rank]), peer)
                assert communicator.recv(paddle.empty([1], "int64"), peer).item() == peer
            ```
        """
        if not self._has_sent:  # The exit must not lose a message that has yet to be received.
            self._has_sent = True
            atexit.register(self._flush)
        if self._fast_path is None or not self._fast_path.send(tensor, dst):
            self._run(_calls.send, tensor, dst, self.rank)

    @unified
    def recv(self, tensor: Tensor, src: int) -> Tensor:
        """Overwrite a tensor with the next one that a rank sends to this one.

        Args:
            tensor: A tensor with the shape and dtype of the message.
            src: The sending rank, within the group.

        Returns:
            `tensor`, which now holds the message.

        Raises:
            CommError: The message has another shape or dtype, or the sender died or timed out.
            TypeError: `tensor` is not a dense, local Paddle tensor, or `src` is not an integer.
            ValueError: `src` is out of range or is this rank, or the path cannot send.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            with paddle_comm.Communicator() as communicator:
                if communicator.rank == 0:
                    communicator.send(paddle.ones([2]), dst=1)
                else:
                    assert communicator.recv(paddle.empty([2]), src=0).tolist() == [1, 1]
            ```
        """
        if self._fast_path is not None and self._fast_path.recv(tensor, src):
            bump_inplace_version(tensor)
            return tensor
        return self._run(_calls.recv, tensor, src, self.rank)

    def empty(self, shape: Sequence[int], dtype: Any = None) -> Tensor:
        """Return an uninitialized CPU tensor in shared memory. Every rank must make the same call.

        When every rank passes its tensor from one such call to a collective, or a contiguous view
        of it, the ranks read each other's directly and skip the staging copies. The memory is
        freed with the tensor. Where the ranks do not all share a host, this is `paddle.empty`.

        Args:
            shape: The sizes.
            dtype: As for `paddle.empty`. The default is Paddle's default dtype.

        Returns:
            An ordinary Paddle tensor. Write to it in place, so that it keeps its memory.

        Raises:
            CommError: The collective failed, as for `all_reduce`.
            MemoryError: The host does not have the memory for all of its ranks' tensors.
            TypeError: A size is not an integer, or `dtype` is not a dtype.
            ValueError: A size is negative.

        Example:
            ```python
            import paddle
            import paddle_comm

            paddle.distributed.init_parallel_env()  # on two ranks
            communicator = paddle_comm.Communicator()
            x = communicator.empty([1024, 256], "float32")
            paddle.assign(paddle.ones([1024, 256]), x)
            print(communicator.all_reduce(x).max().item())  # 2.0
            ```
        """
        with self._sharing_refusal("empty", None):
            sizes, dtype = _calls.empty(shape, dtype)
        cpu = paddle.CPUPlace()
        if self._fast_path is not None and self.size > 1 and 0 not in sizes:
            tensor = self._fast_path.empty(sizes, allocate([1], dtype, cpu))
            if tensor is not None:
                return tensor
        with self._slow_path():
            self._check_same_call(f"empty on {dtype.name.lower()}{sizes}")
            return allocate(sizes, dtype, cpu)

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
        """Release the shared memory. It waits only for the receivers of large messages.

        Tensors that it made stay valid. Later collectives raise `CommError`. Closing twice is
        harmless.

        Raises:
            CommError: Another thread is in a shared-memory collective of this communicator, or a
                message could not be delivered.
        """
        try:
            self._flush()
        finally:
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
        if error is not None and self._has_sent:  # Do not wait for receivers that may never come.
            self._has_sent = False
            atexit.unregister(self._flush)
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a layer must communicate with the same ranks.

    def _flush(self) -> None:
        if not self._has_sent:
            return
        self._has_sent = False
        atexit.unregister(self._flush)
        self._local_shm.flush()
        if self._gloo is not None:
            self._gloo.flush()

    def _all_to_all_transposed(self, matrix: Tensor) -> Tensor:
        """Run an `all_to_all`, and join the received blocks along the columns."""
        kernels = self._gpu.kernels
        if kernels is not None and kernels.supports(Call("all_to_all", matrix)):
            return self._run(_calls.all_to_all_transposed, matrix)
        return transpose_blocks(self.all_to_all(matrix), self.size)


def _needs_gradient(tensor: object, residual: object) -> bool:
    stopped = getattr(tensor, "stop_gradient", True) and getattr(residual, "stop_gradient", True)
    return not stopped and paddle.is_grad_enabled()
