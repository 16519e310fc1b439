"""Runs the calls that shared memory alone cannot: in a graph, between hosts, or on a GPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_comm import _calls, _groups, _static
from paddle_comm._backends import rendezvous
from paddle_comm._backends.base import serves_cpu
from paddle_comm._backends.cuda import selection
from paddle_comm._backends.gloo import GlooBackend
from paddle_comm._backends.nccl import NcclBackend
from paddle_comm._calls import Call
from paddle_comm._errors import CommError
from paddle_comm._private import bump_inplace_version


class Dispatcher:
    """The part of a `Communicator` that holds its backends, and chooses among them."""

    def __init__(self, group: Group | None, timeout: float, shared_memory: bool) -> None:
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
        self._slow_path_counts = dict.fromkeys(self._local_shm.counts, (0, 0))
        self._busy = threading.Lock()

    def _run(
        self, validate: Callable[..., Call], tensor: Any, *arguments: Any, out: Any = None
    ) -> Tensor:
        """Validate a call that the fast path did not run, and then record it or run it."""
        with self._sharing_refusal(validate.__name__, tensor):
            call = validate(self.size, tensor, *arguments)
            if out is not None:
                _calls.check_out(call, out)
            self._check_route(call)
        result: Tensor = (
            self._run_now(call) if _calls.is_eager(tensor) else _static.record(self, call)
        )
        if out is None:
            return result
        with paddle.no_grad():
            paddle.assign(result, out)
        if _calls.is_eager(out):
            bump_inplace_version(out)
        return cast(Tensor, out)

    def _run_now(self, call: Call) -> Tensor:
        with self._slow_path(call.name, call.nbytes):
            self._check_kernels()
            kernels = self._gpu.kernels
            if kernels is not None and kernels.supports(call):
                result = kernels.run(call)
            else:
                result = self._run_on_backend(call)
        if result is call.tensor and not call.only_reads:
            bump_inplace_version(result)
        if call.norm is not None:
            bump_inplace_version(call.norm.residual)
        return result

    @contextmanager
    def _sharing_refusal(self, name: str, tensor: Any) -> Iterator[None]:
        """Tell the peers of bad input, or one would pair its call with this rank's next one."""
        try:
            yield
        except (TypeError, ValueError) as error:
            is_collective = name not in ("send", "recv")
            if is_collective and paddle.in_dynamic_mode() and not self._goes_to_nccl(tensor):
                with self._slow_path():
                    self._check_same_call(f"{name} with bad input ({error})")
            raise

    def _check_route(self, call: Call) -> None:
        """Raise unless a backend can run the call."""
        tensor = call.tensor
        if not _calls.is_eager(tensor):
            return
        if self._has_only_gloo and not _is_on_cpu(tensor):  # gloo would read the GPU's address.
            raise ValueError(
                f"the tensor is on {tensor.place}, but the group uses gloo, which serves only the "
                "CPU. Use an NCCL group, or pass tensor.cpu()."
            )
        peer = call.root
        if call.is_message and self._gloo and peer is not None and not self._gloo.reaches(peer):
            raise ValueError(
                f"cannot {call.name} through Paddle's own gloo group of more than two ranks. Call "
                "paddle_comm.enable() first, or use a group of the two ranks."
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
            calls, total = self._slow_path_counts[name]
            self._slow_path_counts[name] = calls + 1, total + nbytes


def _is_on_cpu(tensor: Tensor) -> bool:
    return bool(tensor.place.is_cpu_place())
