"""The package's exception."""

import re

# Python and torch's GPU allocators have a class for it. The CPU's allocator, the CUDA driver,
# Triton and cuBLAS raise a RuntimeError.
_OUT_OF_MEMORY = re.compile(r"^\w*MemoryError|out of memory|can't allocate memory|_ALLOC_FAILED")


class OptimizerStateError(RuntimeError):
    """An optimizer cannot be stepped, saved or restored correctly.

    The message names the cause and, where there is one, the remedy. When `load_state_dict` rejects
    a parameter's state, every rank raises this error, and the message names the parameter.
    """


def reraise_if_out_of_memory(error: Exception) -> None:
    """Raise the error again if memory ran out, which says nothing about the optimizer."""
    cause: BaseException | None = error
    while cause is not None:
        if _OUT_OF_MEMORY.search(f"{type(cause).__name__}: {cause}"):
            raise error
        cause = cause.__cause__


def needs_gather_error(
    optimizer: object, reason: str, *, owners_suffice: bool = False
) -> OptimizerStateError:
    """Build the error for an optimizer that is only correct on full tensors."""
    if owners_suffice:
        remedy = (
            'Use patch(optimizer, gather="owner") or enable(gather="owner"), with which one rank '
            "steps each full parameter. patch(optimizer, gather=True) is also right, but repeats "
            "the step on every rank."
        )
    else:
        remedy = (
            "Use patch(optimizer, gather=True) or enable(gather=True), which step on full tensors, "
            "or register an adapter."
        )
    name = type(optimizer).__name__
    return OptimizerStateError(f"{name} {reason}, so it could step wrongly on shards. {remedy}")
