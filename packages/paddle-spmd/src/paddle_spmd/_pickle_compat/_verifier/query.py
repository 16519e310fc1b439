"""The names that pickles from 0.1.0 look up in `paddle_spmd._verifier.query`."""

from paddle_spmd._rule_testing.query import Local

__all__ = ["Local"]
