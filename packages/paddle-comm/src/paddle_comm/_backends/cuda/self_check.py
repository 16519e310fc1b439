"""Compares each kernel with NCCL, on the GPUs that are about to use the kernels."""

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

# The fused norm adds its squares in another order, so a 16-bit result may differ in the last place.
_NORM_TOLERANCES = {paddle.float32: 2**-16, paddle.float16: 2**-9, paddle.bfloat16: 2**-6}
# A float32 tensor of this shape needs more than one round.
_LARGE_SHAPE = [1100, 1024]
# Every dtype represents sums of integers this small exactly, so the order of a sum does not matter.
_MAX_VALUE = 15


def compare_with_nccl(kernels: Kernels, nccl: NcclBackend) -> None:
    """Run every kernel. This is a collective.

    Raises:
        CommError: This rank found a difference from NCCL, or a kernel recorded a fault.
    """
    # NCCL runs first, so that all ranks make its calls even if a kernel fails.
    expected = [_nccl_results(nccl, call) for call, _ in _cases(nccl)]
    cases = list(_cases(nccl))
    # The kernels are queued back to back, which tests the reuse of the slots.
    results = [kernels.run(call, shots) for call, shots in cases]

    differences = [
        f"the {shots}-shot {call.describe()} differs from NCCL's"
        for (call, shots), result, reference in zip(cases, results, expected, strict=True)
        if not _matches(call, result, reference)
    ]
    kernels.endpoint.check()  # Reading the results has waited for the stream.
    if differences:
        raise CommError(differences[0])


def _cases(nccl: NcclBackend) -> Iterator[tuple[Call, int]]:
    """Yield each call with its number of shots. Every run yields new tensors of the same values."""
    size = nccl.size
    random = np.random.default_rng(nccl.group.rank)

    def make(shape: list[int], dtype: Any) -> Tensor:
        values = random.integers(-_MAX_VALUE, _MAX_VALUE + 1, shape)
        return paddle.to_tensor(values.astype("float32")).astype(dtype)

    for dtype, shape in product(DTYPES, ([size, 7], [size * 4, 4096])):
        yield _calls.all_to_all_transposed(size, make(shape, dtype)), 1
        for shots in 1, 2:
            yield _calls.all_reduce(size, make(shape, dtype), "sum"), shots
            operands = make(shape, dtype), make(shape, dtype), make(shape[1:], dtype)
            yield _calls.all_reduce_rms_norm(size, *operands, epsilon=1e-6), shots
    for shots in 1, 2:
        yield _calls.all_reduce(size, make(_LARGE_SHAPE, "float32"), "sum"), shots
    # Views depend on how this build of Paddle copies them, writes them back and reports addresses.
    for view in make([7, 5], "float32").T, make([7, 5], "float32")[1:]:
        yield _calls.all_reduce(size, view, "sum"), 1


def _nccl_results(nccl: NcclBackend, call: Call) -> list[Tensor]:
    """Return the call's result through NCCL, followed by the new residual if there is a norm."""
    if call.transposed:
        return [transpose_blocks(nccl.run(_calls.all_to_all(nccl.size, call.tensor)), nccl.size)]
    total = nccl.run(call)
    if call.norm is None:
        return [total]
    add_rms_norm(total, *call.norm)
    return [total, call.norm.residual]


def _matches(call: Call, result: Tensor, expected: list[Tensor]) -> bool:
    if call.norm is None:
        return _is_close(result, expected[0], tolerance=0)
    norm_matches = _is_close(result, expected[0], tolerance=_NORM_TOLERANCES[result.dtype])
    return norm_matches and _is_close(call.norm.residual, expected[1], tolerance=0)


def _is_close(result: Tensor, expected: Tensor, tolerance: float) -> bool:
    actual, reference = (tensor.astype("float32").numpy() for tensor in (result, expected))
    return bool(np.all(np.abs(actual - reference) <= tolerance * np.abs(reference)))
