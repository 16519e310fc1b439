from collections.abc import Callable

from paddle import CPUPlace, Tensor

def instruction_sets() -> list[str]:
    """Those that this processor has, best first."""

def segment_bytes(size: int, /) -> int:
    """The memory that `size` ranks share."""

class PaddleTensors:
    def __init__(
        self, kind: type[Tensor], allocate: Callable[..., Tensor], cpu: CPUPlace, /
    ) -> None: ...
    def overlaps_itself(self, tensor: Tensor, /) -> bool:
        """Whether the strides let elements share memory. False for a tensor on a device."""
    def overlap(self, first: Tensor, second: Tensor, /) -> bool:
        """Whether they share any element's memory. False for tensors on a device."""

class SharedMemory:
    """One rank's end. Rank 0 creates the memory; the others open it by its `pid` and `fd`.

    A collective gives False or None, having done nothing, for arguments that it cannot take.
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
    def reduce_scatter(self, tensor: object, op: int, axis: object, /) -> Tensor | None: ...
    def all_gather(self, tensor: object, axis: object, /) -> Tensor | None: ...
    def all_to_all(self, tensor: object, /) -> Tensor | None: ...
    def broadcast(self, tensor: object, source: object, /) -> bool: ...
    def barrier(self) -> None: ...
    def check_same_call(self, text: str, /) -> None:
        """Wait for every rank, and fail unless all give the same text."""
    def reduce_rows(self, rows: Tensor, op: int, divisor: int, /) -> Tensor:
        """Reduce a matrix's rows in order, on this rank alone."""
    def check(self) -> None:
        """Raise if this end is closed or busy, or if any rank has failed."""
    def record_fault(self, cause: str, /) -> None: ...
    def close(self) -> None: ...
