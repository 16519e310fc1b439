"""Compares each kernel with NCCL, on the GPUs that are about to use it."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_comm import _calls
from paddle_comm._backends.base import transpose_blocks
from paddle_comm._backends.cuda.kernels import Kernels
from paddle_comm._backends.cuda.library import DTYPES
from paddle_comm._backends.nccl import NcclBackend
from paddle_comm._calls import Call
from paddle_comm._errors import CommError
from paddle_comm._static import add_rms_norm

# The norm adds its squares in another order, so a 16-bit result may be one place off.
_NORM_TOLERANCES = {paddle.float32: 2**-16, paddle.float16: 2**-9, paddle.bfloat16: 2**-6}
# More than all the lanes take in one round.
_LARGE_SHAPE = [1100, 1024]


def compare_with_nccl(kernels: Kernels, nccl: NcclBackend) -> None:
    """A collective. Raises CommError on a rank that finds a difference or a fault."""
    # NCCL's calls come first, so that all ranks make them whatever becomes of the kernels.
    expected = [_nccl_results(nccl, call) for call, _ in _cases(nccl)]
    cases = list(_cases(nccl))
    # With no pause between them, which tests the reuse of the slots.
    results = [kernels.run(call, shots) for call, shots in cases]

    differences = []
    for (call, shots), result, wanted in zip(cases, results, expected, strict=True):
        is_right = _is_close(result, wanted[0], _NORM_TOLERANCES[result.dtype] if call.norm else 0)
        if not (is_right and (call.norm is None or _is_close(call.norm[0], wanted[1], 0))):
            differences.append(f"the {shots}-shot {call.describe()} differs from NCCL's")
    kernels.endpoint.check()  # reading the results waited for the stream
    if differences:
        raise CommError(differences[0])


def _cases(nccl: NcclBackend) -> Iterator[tuple[Call, int]]:
    """Calls, with their shots. Every dtype holds their sums exactly, in any order."""
    size, random = nccl.size, np.random.default_rng(nccl.group.rank)

    def make(shape: list[int], dtype: Any) -> Tensor:
        return paddle.to_tensor(random.integers(-15, 16, shape).astype("float32")).astype(dtype)

    for dtype, shape in product(DTYPES, ([size, 7], [size * 4, 4096])):
        yield _calls.all_to_all_transposed(size, make(shape, dtype)), 1
        for shots in 1, 2:
            yield _calls.all_reduce(size, make(shape, dtype), "sum"), shots
            operands = make(shape, dtype), make(shape, dtype), make(shape[1:], dtype)
            yield _calls.all_reduce_rms_norm(size, *operands, 1e-6), shots
    for shots in 1, 2:
        yield _calls.all_reduce(size, make(_LARGE_SHAPE, "float32"), "sum"), shots
    # Views rely on how this build of Paddle copies them, writes them back and gives their address.
    for view in make([7, 5], "float32").T, make([7, 5], "float32")[1:]:
        yield _calls.all_reduce(size, view, "sum"), 1


def _nccl_results(nccl: NcclBackend, call: Call) -> list[Tensor]:
    if call.transposed:
        return [transpose_blocks(nccl.run(_calls.all_to_all(nccl.size, call.tensor)), nccl.size)]
    total = nccl.run(call)
    if call.norm is None:
        return [total]
    add_rms_norm(total, *call.norm)
    return [total, call.norm[0]]


def _is_close(result: Tensor, expected: Tensor, tolerance: float) -> bool:
    got, wanted = (tensor.astype("float32").numpy() for tensor in (result, expected))
    return bool(np.all(np.abs(got - wanted) <= tolerance * np.abs(wanted)))
