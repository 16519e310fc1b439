"""Double buffering on the host: a GPU copies one buffer while the host uses the other."""

import os
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
import torch

from tensor_registry._tensors import forks, streams


def host_bytes(size: int, *, pin: bool = False) -> torch.Tensor:
    """Allocate host memory. NumPy asks for huge pages, which are much quicker to touch first."""
    if pin or not size:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin)
    return torch.from_numpy(np.empty(size, np.uint8))


class _Buffer:
    def __init__(self) -> None:
        self.data = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.wait: Callable[[], None] = lambda: None


class Staging:
    """Two alternating host buffers. Every copy has finished once the `with` block ends."""

    def __init__(self) -> None:
        self._current, self._other = _Buffer(), _Buffer()
        self._process = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._process:  # a child may close a generator that it has inherited
            self._other.wait()
            self._current.wait()

    def take(self, like: torch.Tensor) -> torch.Tensor:
        """Switch buffers, wait for the new one to be free, and return it shaped as `like`."""
        self._current, self._other = self._other, self._current
        self._current.wait()
        if len(self._current.data) < like.nbytes:
            if like.is_cuda:
                forks.keep_in_children(self)
            self._current.data = torch.empty(
                like.nbytes, dtype=torch.uint8, device="cpu", pin_memory=like.is_cuda
            )
        return self._current.data[: like.nbytes].view(like.dtype).view(like.shape)

    def start(
        self,
        copy: Callable[[torch.Tensor, torch.Tensor, bool], object],
        destination: torch.Tensor,
        value: torch.Tensor,
    ) -> Callable[[], None]:
        """Start a copy to or from the buffer last taken, and return a function that waits."""
        device = value.device if destination.is_cpu else destination.device
        self._current.wait = streams.start(partial(copy, destination, value), device)
        return self._current.wait
