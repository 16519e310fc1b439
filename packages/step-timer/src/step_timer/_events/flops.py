"""The FLOP counts that the user supplies for MFU."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple


class Flops(NamedTuple):
    per_step: float | None = None
    per_token: float | None = None
    peak: float | None = None

    @classmethod
    def validated(
        cls, per_step: float | None, per_token: float | None, peak: float | None
    ) -> "Flops":
        given = {"flops_per_step": per_step, "flops_per_token": per_token, "peak_flops": peak}
        for name, value in given.items():
            if value is not None and (isinstance(value, str) or not 0 < value < inf):
                raise ValueError(f"{name} is a positive number, such as 9.89e14, not {value!r}.")
        if per_step and per_token:
            raise ValueError("give flops_per_step or flops_per_token, and not both.")
        return cls(*(None if value is None else float(value) for value in given.values()))

    def with_defaults(self, other: "Flops") -> "Flops":
        """Return these values, with the missing ones taken from `other`."""
        model = self if self.per_step or self.per_token else other
        return Flops(model.per_step, model.per_token, self.peak or other.peak)

    def per_second(self, rates: Mapping[str, float | None]) -> float | None:
        """Return the FLOP/s achieved, given one rank's steps and tokens per second."""
        tokens = rates.get("padded_tokens") or rates.get("tokens")
        work, rate = (self.per_step, rates["steps"]) if self.per_step else (self.per_token, tokens)
        return work * rate if work and rate else None
