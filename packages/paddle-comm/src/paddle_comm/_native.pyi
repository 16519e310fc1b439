from paddle import Tensor

def instruction_sets() -> list[str]:
    """Those that this processor has, best first."""

def segment_bytes(size: int, /) -> int:
    """The memory that `size` ranks share."""

class SharedMemory:
    """One rank's end. Rank 0 creates the memory; the others open it by its `pid` and `fd`.

    The two all-reduces check their own arguments, and give False, having done nothing, for any
    that they cannot take. The other calls expect checked ones.
    """

    def __init__(
        self,
        tensor_type: type[Tensor],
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
    def reduce_scatter(self, tensor: Tensor, output: Tensor, op: int, axis: int, /) -> None: ...
    def all_gather(self, tensor: Tensor, output: Tensor, axis: int, /) -> None: ...
    def all_to_all(self, tensor: Tensor, output: Tensor, /) -> None: ...
    def broadcast(self, tensor: Tensor, source: int, /) -> None: ...
    def barrier(self) -> None: ...
    def agree(self, text: str, /) -> None:
        """Wait for every rank, and fail unless all give the same text."""
    def reduce_rows(self, rows: Tensor, output: Tensor, op: int, divisor: int, /) -> None:
        """Reduce a matrix's rows in order, on this rank alone."""
    def check(self) -> None:
        """Raise if this end is closed or busy, or if any rank has failed."""
    def record_fault(self, cause: str, /) -> None: ...
    def close(self) -> None: ...
