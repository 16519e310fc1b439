"""Chooses the calls that the CUDA kernels take, and runs those on Paddle's tensors."""

from math import prod
from typing import Any

import paddle
from paddle import Tensor

from paddle_comm._backends.cuda.library import DTYPES, Endpoint, Kind, Work
from paddle_comm._calls import SUM, Call
from paddle_comm._private import allocate

MAX_BYTES = 8 << 20
_DTYPE_NAMES = {getattr(paddle, name): name for name in DTYPES}
_COLLECTIVES = frozenset({"all_reduce", "all_reduce_rms_norm", "all_to_all"})


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._place = paddle.CUDAPlace(index)

    def holds(self, tensor: Tensor) -> bool:
        place = tensor.place
        return bool(place.is_gpu_place() and place.gpu_device_id() == self.index)

    def stream(self) -> int:
        """The one that Paddle's ops use now, which is also the one that it captures."""
        stream: Any = paddle.device.current_stream(self._place).stream_base
        return int(stream.cuda_stream)


class Kernels:
    def __init__(self, endpoint: Endpoint, gpu: Gpu) -> None:
        self.endpoint, self._gpu = endpoint, gpu

    def supports(self, call: Call) -> bool:
        """The ranks must decide alike, so strides and addresses have no say."""
        tensor = call.tensor
        return (
            call.name in _COLLECTIVES
            and call.op == SUM
            and tensor.dtype in _DTYPE_NAMES
            and 0 < _bytes(tensor) <= MAX_BYTES
            and self._gpu.holds(tensor)
        )

    def run(self, call: Call, shots: int | None = None) -> Tensor:
        """Queue the call. Gives its result, which is its own tensor if it works in place."""
        if call.result_shape is not None:
            return self._all_to_all(call, call.result_shape)
        written: list[Tensor] = [call.tensor, call.norm[0]] if call.norm else [call.tensor]
        plain = [_contiguous(tensor) for tensor in written]
        tensor = plain[0]
        *outer, columns = tensor.shape or [1]
        work = Work(
            Kind.ALL_REDUCE,
            _DTYPE_NAMES[tensor.dtype],
            prod(outer),
            columns,
            tensor.data_ptr(),
            shots=shots or choose_shots(self.endpoint.size, _bytes(tensor)),
        )
        if call.norm is not None:
            weight = _contiguous(call.norm[1])
            work = work._replace(
                kind=Kind.ALL_REDUCE_RMS_NORM,
                other=plain[1].data_ptr(),
                weight=weight.data_ptr(),
                epsilon=call.norm[2],
            )
        self.endpoint.launch(self._gpu.stream(), work)
        for copy, original in zip(plain, written, strict=True):
            if copy is not original:
                with paddle.no_grad():
                    paddle.assign(copy, original)
        return written[0]

    def _all_to_all(self, call: Call, shape: list[int]) -> Tensor:
        tensor = _contiguous(call.tensor)
        result = allocate(shape, tensor.dtype, tensor.place)
        rows = shape[0] if call.transposed else 1  # one row each is the plain all-to-all
        columns = prod(shape) // (self.endpoint.size * rows)
        dtype, pointers = _DTYPE_NAMES[tensor.dtype], (tensor.data_ptr(), result.data_ptr())
        work = Work(Kind.TRANSPOSE, dtype, rows, columns, *pointers)
        self.endpoint.launch(self._gpu.stream(), work)
        return result


def choose_shots(ranks: int, size: int) -> int:
    """Two shots wait twice, but send `2 / ranks` as many bytes. The limits are not measured."""
    return 1 if ranks == 2 or size <= (512 << 10 if ranks <= 4 else 256 << 10) else 2


def _bytes(tensor: Tensor) -> int:
    return prod(tensor.shape) * tensor.element_size()


def _contiguous(tensor: Tensor) -> Tensor:
    # Paddle reuses a copy's memory in stream order, so the copy may be dropped before it is read.
    # A GPU kernel may give a copy its original's strides.
    return tensor if tensor.is_contiguous() else tensor.detach().clone().contiguous()
