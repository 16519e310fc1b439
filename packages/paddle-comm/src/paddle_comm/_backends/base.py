"""The base class of the backends that use Paddle's own process group.

`ProcessGroupBackend` turns each collective into one on flat, contiguous tensors. Data that is only
moved travels as bytes, so that every dtype works.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_comm._calls import Call
from paddle_comm._errors import CommError
from paddle_comm._private import allocate


class ProcessGroupBackend(ABC):
    """A backend. Subclasses implement each collective on flat tensors, and ranks in the group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.size = len(group.ranks)

    def run(self, call: Call) -> Tensor:
        """Run the call and return its result. A call that makes no tensor returns its own."""
        tensor: Tensor = call.tensor
        shape = call.result_shape
        with wrap_paddle_errors(call.name, self.group), paddle.no_grad():
            # A rank's tensor may be empty while its peers' are not, if their sizes can differ.
            if 0 in tensor.shape and not call.is_message and call.splits is None:
                self.check_same_call(call.describe())
                flat = tensor
            else:
                flat = self._run_flat(call, _flatten(tensor))

            if 0 in (tensor.shape if shape is None else shape) or call.only_reads:
                return tensor if shape is None else allocate(shape, tensor.dtype, tensor.place)
            result = flat.reshape([-1]).view(tensor.dtype)
            if shape is not None:
                return result.reshape(shape)
            if result.data_ptr() != tensor.data_ptr():
                paddle.assign(result.reshape(tensor.shape), tensor)
            return tensor

    def _run_flat(self, call: Call, flat: Tensor) -> Tensor:
        data = flat.view(paddle.uint8) if flat.shape[0] else bytes_like(flat, 0)
        root = call.root
        # A backend needs each rank's block to be contiguous. For an inner axis, that takes a
        # transpose of the blocks with the `outer` rows before the axis.
        outer = prod(call.tensor.shape[: call.axis])
        match call.name, root:
            case "all_reduce" | "all_reduce_rms_norm", _:
                return self._all_reduce(call, flat)
            case "reduce", int():
                return self._reduce(root, call, flat)
            case "reduce_scatter", _:
                blocks = _transpose_grid(data, outer, self.size).view(flat.dtype)
                return self._reduce_scatter(call, blocks)
            case "all_gather", _:
                return _transpose_grid(self._all_gather(call, data), self.size, outer)
            case "gather", int():
                joined = self._gather(root, call, data)
                return joined if call.only_reads else _transpose_grid(joined, self.size, outer)
            case "scatter", int() if root == self.group.rank:
                return self._scatter(root, call, _transpose_grid(data, outer, self.size))
            case "scatter", int():
                return self._scatter(root, call, bytes_like(data, 0))
            case "all_to_all", _ if call.splits is not None:
                row = prod(call.tensor.shape[1:]) * call.tensor.element_size()
                sent, received = ([rows * row for rows in counts] for counts in call.splits)
                return self._all_to_all_unequal(call, data, sent, received)
            case "all_to_all", _:
                return self._all_to_all(call, data)
            case "broadcast", int():
                return self._broadcast(root, call, data)
            case "send", int():
                self._send(root, call, data)
                return data
            case "recv", int():
                return self._recv(root, call, data)
        raise NotImplementedError(f"{call.name} runs only through shared memory")

    @abstractmethod
    def check_same_call(self, description: str) -> None:
        """Raise `CommError` if the ranks' descriptions differ, and this backend can detect that."""

    @abstractmethod
    def _all_reduce(self, call: Call, flat: Tensor) -> Tensor: ...

    @abstractmethod
    def _reduce(self, root: int, call: Call, flat: Tensor) -> Tensor: ...

    @abstractmethod
    def _reduce_scatter(self, call: Call, flat: Tensor) -> Tensor: ...

    @abstractmethod
    def _all_gather(self, call: Call, data: Tensor) -> Tensor: ...

    @abstractmethod
    def _gather(self, root: int, call: Call, data: Tensor) -> Tensor: ...

    @abstractmethod
    def _scatter(self, root: int, call: Call, data: Tensor) -> Tensor:
        """Return this rank's `call.nbytes` of the root's data. The others' data is empty."""

    @abstractmethod
    def _all_to_all(self, call: Call, data: Tensor) -> Tensor: ...

    @abstractmethod
    def _all_to_all_unequal(
        self, call: Call, data: Tensor, sent: list[int], received: list[int]
    ) -> Tensor: ...

    @abstractmethod
    def _broadcast(self, root: int, call: Call, data: Tensor) -> Tensor: ...

    @abstractmethod
    def _send(self, peer: int, call: Call, data: Tensor) -> None: ...

    @abstractmethod
    def _recv(self, peer: int, call: Call, data: Tensor) -> Tensor: ...


def bytes_like(tensor: Tensor, count: int) -> Tensor:
    """Return `count` uninitialized bytes on the tensor's device."""
    return allocate([count], paddle.uint8, tensor.place)


def serves_cpu(group: Group) -> bool:
    """Return whether the group takes CPU tensors. Otherwise it takes only its own device's."""
    return bool(group.backend.lower() == "gloo")


def place_for(group: Group) -> Any:
    """Return the place of a tensor that this rank may hand to the group. None is the default."""
    if serves_cpu(group):
        return paddle.CPUPlace()
    if paddle.device.get_device() == "cpu" and paddle.is_compiled_with_cuda():
        return paddle.CUDAPlace(dist.ParallelEnv().device_id)  # The GPU that the launcher assigned.
    return None


def gather_rows(flat: Tensor, group: Group) -> Tensor:
    """Return a matrix whose row r is rank r's tensor."""
    size, length = len(group.ranks), flat.shape[0]
    rows = allocate([size * length], flat.dtype, flat.place)
    dist.stream.all_gather(rows, flat, group, use_calc_stream=not flat.place.is_cpu_place())
    return rows.reshape([size, length])


def transpose_blocks(received: Tensor, size: int) -> Tensor:
    """Split a matrix into `size` blocks of rows, and join the blocks along the columns."""
    rows, columns = received.shape[0] // size, received.shape[1]
    if 0 in received.shape:
        return allocate([rows, size * columns], received.dtype, received.place)
    blocks = received.reshape([size, rows, columns]).transpose([1, 0, 2])
    return blocks.contiguous().reshape([rows, size * columns])


@contextmanager
def wrap_paddle_errors(action: str, group: Group) -> Iterator[None]:
    """Raise Paddle's errors, which are of many types, as `CommError`."""
    try:
        yield
    except (CommError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip()
        raise CommError(f"Paddle's {action} failed on ranks {group.ranks}: {cause}") from error


def _flatten(tensor: Tensor) -> Tensor:
    if 0 in tensor.shape:
        return allocate([0], tensor.dtype, tensor.place)
    # `contiguous` would detach a view from its base, and `view(dtype)` misreads an offset.
    is_dense = tensor.is_contiguous() and tensor.offset == 0
    return (tensor.detach() if is_dense else tensor.clone()).reshape([-1])


def _transpose_grid(data: Tensor, rows: int, columns: int) -> Tensor:
    """Transpose flat data that is a `rows` by `columns` grid of equal blocks."""
    if rows != 1 and columns != 1:
        data = data.reshape([rows, columns, -1]).transpose([1, 0, 2]).contiguous()
    return data.reshape([-1])
