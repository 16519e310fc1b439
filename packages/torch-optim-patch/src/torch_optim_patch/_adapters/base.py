"""What the patch needs to know about a kind of optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor

State = dict[str, Any]
"""One parameter's state, or one parameter group."""


class Adapter:
    """Describes an optimizer. Subclass it, and pass the subclass to `register_adapter`.

    The defaults describe one whose step is right on DTensors, and whose state is not quantized.
    """

    stepping: Literal["distributed", "local", "whole"] = "distributed"
    """What `step` sees: the DTensors, this rank's shards as plain tensors, or gathered tensors."""

    local_state: bool = False
    """Whether the state is plain tensors for this rank's shard. A "local" step implies that."""

    separately: bool = False
    """Whether a "local" or "whole" step may be run for one parameter at a time."""

    lazy_options: tuple[str, ...] = ()
    """With an `outline`: the keys that the first step adds to a parameter group."""

    starts_at_zero: bool = False
    """With an `outline`: create the state as zeros, so that a shard's size decides nothing."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.local_state = self.local_state or self.stepping == "local"

    def describe(self, state: State, param: Tensor) -> State:
        """For local state: put a `Quantized` in place of each moment's codes and scales.

        `state` is a copy. It may also be from a state dict, so pass other keys through.
        """
        return state

    def restore(self, described: State, param: Tensor, group: State) -> State:
        """Undo `describe`."""
        return described

    def outline(self, param: Tensor, group: State) -> State | None:
        """What `describe` gives for the whole parameter after a step, with meta tensors.

        By default, the patch finds that by stepping a copy of the optimizer.
        """
        return None

    def padded_length(self, param: Tensor, elements: int) -> int:
        """The length to which a shard of so many elements is padded for a "local" step."""
        return elements

    @contextmanager
    def around_step(self, params: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Surround a "local" or "whole" step. `params` maps what it sees to the real parameters."""
        yield
