"""What the user asked for, and how an optimizer is stepped as a result."""

from dataclasses import dataclass
from typing import Literal

Gather = bool | Literal["owner"]

BUCKET_BYTES = 32 << 20


@dataclass(frozen=True)
class Mode:
    """The arguments of `patch` or `enable`."""

    gather: Gather = False
    bucket_bytes: int = BUCKET_BYTES
    only_if_needed: bool = False
    """Whether `gather` applies only to an optimizer that cannot step without it."""

    def __post_init__(self) -> None:
        if self.gather not in (False, True, "owner"):
            raise ValueError(f"gather is False, True or 'owner', not {self.gather!r}")
        if type(self.bucket_bytes) is not int or self.bucket_bytes < 1:
            raise ValueError(f"bucket_bytes is a positive integer, not {self.bucket_bytes!r}")


@dataclass(frozen=True)
class StepPlan:
    """How one optimizer steps, and where its state is. It is the same on every rank."""

    stepping: Literal["distributed", "local", "whole"] = "distributed"
    """What the step sees, as in `Adapter.stepping`."""

    state: Literal["sharded", "replicated", "owned", "native", "stock"] = "sharded"
    """Where a parameter's state is between steps.

    An optimizer that is already distributed places its "native" state itself. The patch has nothing
    to do with "stock" state, such as that under FSDP1.
    """

    on_owners: bool = False
    """Whether a "whole" step runs on only one rank for each parameter."""

    in_parts: bool = False
    """Whether the step is called several times, for some of the parameters each."""

    rewinds: bool = False
    """Whether each such call must start from the same optimizer-wide state, such as a counter."""

    takes_closure: bool = True
    """Whether a closure may be evaluated before a step in parts, without changing the result."""

    is_guarded: bool = False
    """Whether a "distributed" step runs under `DTensorGuard`."""

    is_random: bool = False
    """Whether a "whole" step draws random numbers, on which the ranks must then agree."""
