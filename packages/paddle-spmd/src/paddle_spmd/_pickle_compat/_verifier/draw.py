"""The names that pickles from 0.1.0 look up in `paddle_spmd._verifier.draw`."""

from paddle_spmd._rule_testing.draw import Draw

__all__ = ["Draw"]
