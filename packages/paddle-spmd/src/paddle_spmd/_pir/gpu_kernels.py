"""Lets a CPU build of Paddle trace the ops and dtypes that only its GPU build can run.

Every build knows each op's shapes and derivative, but adds an op to a program only if some device
has a kernel for it. Declaring the missing kernels lifts that check, and changes nothing that runs.
"""

from collections.abc import Callable

from paddle_spmd import _private
from paddle_spmd._graph import Graph

_16_BIT = "float16", "bfloat16"
_declared: set[tuple[str, str]] = set()


def with_gpu_kernels(record: Callable[[], Graph]) -> Graph:
    """Call `record`, and again after declaring each kernel that it finds missing."""
    while True:
        try:
            return record()
        except Exception as error:
            if (missing := _private.missing_kernel(error)) is None:
                raise
            if not declare(*missing):
                op, dtype = missing
                raise ValueError(
                    f"Paddle has no {dtype} kernel for {op}, so cast its operand: {error}"
                ) from error


def declare(op: str, dtype: str) -> bool:
    """Declare what a GPU would have. Return False if it would lack this kernel too."""
    own = _private.cpu_kernels().get(op.removesuffix("_"))
    if not own:
        dtypes = {dtype, "float32", *_16_BIT}
        wanted = {(name, each) for name in (op, f"{op}_grad") for each in dtypes}
    elif dtype in _16_BIT and "float32" in own:
        wanted = {(_private.kernel_alias(op), dtype)}
    else:
        return False
    new = wanted - _declared
    for name, each in new:
        _private.declare_kernel(name, each)
    _declared.update(new)
    return bool(new)
