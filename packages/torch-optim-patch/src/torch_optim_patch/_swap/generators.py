"""Makes the ranks agree on the random numbers that a step draws."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_optim_patch._sharding.groups import nested_optimizers
from torch_optim_patch._sharding.ranks import Ranks


class _Generator(NamedTuple):
    get: Callable[[], Any]
    """Returns the state, as a value that can be compared and pickled."""
    set: Callable[[Any], Any]
    seed: Callable[[int], Any] | None = None
    """Only torch's generators have this."""


class Generators:
    """The generators of Python, NumPy and torch, and those in an optimizer's attributes."""

    def __init__(self, optimizer: Any, device: torch.device) -> None:
        self._on_cpu = _of_torch(torch.default_generator)
        self._on_device = self._on_cpu if device.type in ("cpu", "meta") else _of_device(device)
        self._all = [_of_python(random), _of_numpy(), self._on_cpu]
        if self._on_device is not self._on_cpu:
            self._all.append(self._on_device)
        for holder in nested_optimizers(optimizer):
            for value in vars(holder).values():
                if isinstance(value, torch.Generator):
                    self._all.append(_of_torch(value))
                elif type(value) is random.Random:
                    self._all.append(_of_python(value))
                elif isinstance(value, np.random.Generator):
                    state = value.bit_generator, "state"
                    self._all.append(_Generator(partial(getattr, *state), partial(setattr, *state)))

    def get(self) -> list[Any]:
        return [generator.get() for generator in self._all]

    def set(self, states: list[Any]) -> None:
        for generator, state in zip(self._all, states, strict=True):
            generator.set(state)

    def get_on_device(self) -> bytes:
        """Return the state of the generator from which the device's tensors are drawn."""
        state: bytes = self._on_device.get()
        return state

    def seed_torch(self, seed: int) -> None:
        for i, generator in enumerate(self._all):
            if generator.seed:
                generator.seed(seed + i)

    @contextmanager
    def of_first_rank(self, ranks: Ranks) -> Iterator[list[Any]]:
        """Give every rank the first one's generators, and yield its own states. A collective.

        At exit, a generator that was seeded differently gets its own state back. One that was equal
        stays equal, and so stays advanced.
        """
        own = self.get()
        shared = ranks.broadcast_object(own)
        self.set(shared)
        equal = [mine == first for mine, first in zip(own, shared, strict=True)]
        try:
            yield own
        finally:
            for generator, state, is_equal in zip(self._all, own, equal, strict=True):
                if not is_equal:
                    generator.set(state)

    @contextmanager
    def switched_to(self, states: list[Any]) -> Iterator[None]:
        """Draw from `states` meanwhile, and advance that list."""
        outer = self.get()
        self.set(states)
        try:
            yield
        finally:
            states[:] = self.get()
            self.set(outer)

    @contextmanager
    def seeded_by_index(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that restarts the generators for one part of a step.

        Python's and NumPy's restart from the same state, since optimizers use those for decisions
        about the entire step. torch's get a seed for each index, so that each parameter has its own
        noise, whichever rank steps it.
        """
        base = int(torch.randint(1 << 60, (), device="cpu"))
        start = self.get()

        def restart(index: int) -> None:
            self.set(start)
            # The CPU's generator uses only the low 32 bits of a seed.
            self.seed_torch(base + index * len(self._all))

        try:
            yield restart
        finally:
            for generator, state in zip(self._all, start, strict=True):
                if generator.seed:
                    generator.set(state)


def _of_python(generator: Any) -> _Generator:
    return _Generator(generator.getstate, generator.setstate)


def _of_numpy() -> _Generator:
    def get() -> Any:
        state: Any = np.random.get_state()
        return state[0], state[1].tolist(), *state[2:]

    return _Generator(get, np.random.set_state)


def _of_torch(generator: torch.Generator) -> _Generator:
    return _Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(_as_tensor(state)),
        generator.manual_seed,
    )


def _of_device(device: torch.device) -> _Generator:
    module = torch.get_device_module(device.type)

    def seed(value: int) -> None:
        with module.device(device):
            module.manual_seed(value)

    return _Generator(
        lambda: module.get_rng_state(device).numpy().tobytes(),
        lambda state: module.set_rng_state(_as_tensor(state), device),
        seed,
    )


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
