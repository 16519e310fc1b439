"""The C++ core, which csrc/binding/ exposes."""

from collections.abc import Callable
from typing import Literal

from paddle import CPUPlace, Tensor

def instruction_sets() -> list[str]:
    """Return the instruction sets that this processor supports, best first."""

def segment_bytes(size: int, /) -> int:
    """Return the bytes of memory that `size` ranks share."""

class PaddleTensors:
    """Reads and allocates Paddle's CPU tensors."""

    def __init__(
        self, kind: type[Tensor], allocate: Callable[..., Tensor], cpu: CPUPlace, /
    ) -> None: ...
    def overlaps_itself(self, tensor: Tensor, /) -> bool:
        """Return whether the strides let elements share memory. This is False for a GPU tensor."""
    def overlap(self, first: Tensor, second: Tensor, /) -> bool:
        """Return whether the tensors share any element's memory. This is False for GPU tensors."""

class SharedMemory:
    """One rank's handle on a host's shared memory.

    Rank 0 creates the memory, and the other ranks open it by rank 0's `pid` and `fd`. For arguments
    that it does not support, a collective does nothing and returns False or None.
    """

    def __init__(
        self,
        tensors: PaddleTensors,
        rank: int,
        ranks: list[int],
        timeout: float,
        isa: str,
        token: int,
        pid: int,
        fd: int,
        /,
    ) -> None: ...
    @property
    def fd(self) -> int: ...
    @property
    def isa(self) -> str: ...
    @property
    def counts(self) -> dict[str, tuple[int, int]]: ...
    def all_reduce(self, tensor: object, op: int, /) -> bool: ...
    def all_reduce_rms_norm(
        self, tensor: object, residual: object, weight: object, epsilon: object, /
    ) -> bool: ...
    def reduce(self, tensor: object, destination: object, op: int, /) -> bool: ...
    def broadcast(self, tensor: object, source: object, /) -> bool: ...
    def send(self, tensor: object, destination: object, /) -> bool: ...
    def recv(self, tensor: object, source: object, /) -> bool: ...
    def reduce_scatter(
        self, tensor: object, op: int, axis: object, out: object, /
    ) -> Tensor | None: ...
    def all_gather(self, tensor: object, axis: object, out: object, /) -> Tensor | None: ...
    def gather(
        self, tensor: object, destination: object, axis: object, out: object, /
    ) -> Tensor | Literal[True] | None:
        """Return the result on the destination, and True on the other ranks."""
    def scatter(
        self, tensor: object, source: object, axis: object, out: object, /
    ) -> Tensor | None: ...
    def all_to_all(self, tensor: object, out: object, /) -> Tensor | None: ...
    def all_to_all_unequal(
        self, tensor: object, rows_sent: object, rows_received: object, out: object, /
    ) -> Tensor | None: ...
    def empty(self, shape: list[int], like: Tensor, /) -> Tensor | None:
        """Allocate shared memory, with the dtype of `like`. Each size must be positive."""
    def barrier(self) -> None: ...
    def check_same_call(self, description: str, /) -> None:
        """Wait for every rank, and raise `CommError` unless all pass the same description."""
    def reduce_rows(self, rows: Tensor, op: int, divisor: int, /) -> Tensor:
        """Reduce a matrix's rows in order, on this rank alone."""
    def check(self) -> None:
        """Raise `CommError` if this handle is closed or busy, or if any rank has failed."""
    def record_fault(self, cause: str, /) -> None: ...
    def flush(self) -> None:
        """Wait until every message that was sent would outlast this process."""
    def close(self) -> None: ...
