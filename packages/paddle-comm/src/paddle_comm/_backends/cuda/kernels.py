"""Decides which calls the CUDA kernels support, and runs those calls on Paddle's tensors."""

from math import prod
from typing import Any

import paddle
from paddle import Tensor

from paddle_comm._backends.cuda.library import DTYPES, Endpoint, Kind, Work
from paddle_comm._calls import SUM, Call
from paddle_comm._private import allocate

MAX_BYTES = 8 << 20
# The largest one-shot all-reduces. These limits are estimates, and have not been measured.
_ONE_SHOT_BYTES_UP_TO_4_RANKS = 512 << 10
_ONE_SHOT_BYTES_ABOVE_4_RANKS = 256 << 10
_DTYPE_NAMES = {getattr(paddle, name): name for name in DTYPES}
_COLLECTIVES = frozenset({"all_reduce", "all_reduce_rms_norm", "all_to_all"})


class Gpu:
    """The GPU that a communicator's kernels run on."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._place = paddle.CUDAPlace(index)

    def holds(self, tensor: Tensor) -> bool:
        place = tensor.place
        return bool(place.is_gpu_place() and place.gpu_device_id() == self.index)

    def stream(self) -> int:
        """Return Paddle's current stream, which is also the stream that Paddle captures."""
        stream: Any = paddle.device.current_stream(self._place).stream_base
        return int(stream.cuda_stream)


class Kernels:
    """Launches the CUDA kernels for one rank."""

    def __init__(self, endpoint: Endpoint, gpu: Gpu) -> None:
        self.endpoint = endpoint
        self._gpu = gpu

    def supports(self, call: Call) -> bool:
        """Return whether a kernel can run the call.

        All ranks must reach the same answer, so it does not depend on strides or addresses.
        """
        tensor = call.tensor
        return (
            call.name in _COLLECTIVES
            and call.op == SUM
            and call.splits is None
            and tensor.dtype in _DTYPE_NAMES
            and 0 < _nbytes(tensor) <= MAX_BYTES
            and self._gpu.holds(tensor)
        )

    def run(self, call: Call, shots: int | None = None) -> Tensor:
        """Queue the call and return its result. An in-place call returns its own tensor."""
        if call.result_shape is not None:
            return self._all_to_all(call, call.result_shape)
        outputs: list[Tensor] = [call.tensor]
        if call.norm is not None:
            outputs.append(call.norm.residual)
        buffers = [_contiguous(output) for output in outputs]
        tensor = buffers[0]
        *outer, columns = tensor.shape or [1]
        work = Work(
            kind=Kind.ALL_REDUCE,
            dtype=_DTYPE_NAMES[tensor.dtype],
            rows=prod(outer),
            columns=columns,
            tensor=tensor.data_ptr(),
            shots=shots or choose_shots(self.endpoint.size, _nbytes(tensor)),
        )
        if call.norm is not None:
            weight = _contiguous(call.norm.weight)
            work = work._replace(
                kind=Kind.ALL_REDUCE_RMS_NORM,
                other=buffers[1].data_ptr(),
                weight=weight.data_ptr(),
                epsilon=call.norm.epsilon,
            )
        self.endpoint.launch(self._gpu.stream(), work)
        for buffer, output in zip(buffers, outputs, strict=True):
            if buffer is not output:
                with paddle.no_grad():
                    paddle.assign(buffer, output)
        return outputs[0]

    def _all_to_all(self, call: Call, shape: list[int]) -> Tensor:
        tensor = _contiguous(call.tensor)
        result = allocate(shape, tensor.dtype, tensor.place)
        # A plain all-to-all is a transpose with one row for each rank.
        rows = shape[0] if call.transposed else 1
        work = Work(
            kind=Kind.TRANSPOSE,
            dtype=_DTYPE_NAMES[tensor.dtype],
            rows=rows,
            columns=prod(shape) // (self.endpoint.size * rows),
            tensor=tensor.data_ptr(),
            other=result.data_ptr(),
        )
        self.endpoint.launch(self._gpu.stream(), work)
        return result


def choose_shots(ranks: int, nbytes: int) -> int:
    """Return 1 or 2. A two-shot all-reduce waits twice, but sends `2 / ranks` as many bytes."""
    if ranks == 2:
        return 1
    limit = _ONE_SHOT_BYTES_UP_TO_4_RANKS if ranks <= 4 else _ONE_SHOT_BYTES_ABOVE_4_RANKS
    return 1 if nbytes <= limit else 2


def _nbytes(tensor: Tensor) -> int:
    return prod(tensor.shape) * tensor.element_size()


def _contiguous(tensor: Tensor) -> Tensor:
    # Paddle reuses memory in stream order, so the copy may be dropped before the kernel reads it.
    # On a GPU, a clone may keep the original's strides.
    return tensor if tensor.is_contiguous() else tensor.detach().clone().contiguous()
