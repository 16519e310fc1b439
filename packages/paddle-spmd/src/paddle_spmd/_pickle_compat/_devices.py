"""The names that pickles from 0.1.0 look up in `paddle_spmd._devices`."""

from paddle_spmd._simulator import VerificationError

__all__ = ["VerificationError"]
