"""The names that pickles from 0.1.0 look up in `paddle_spmd._verifier.rule_check`."""

from paddle_spmd._rule_testing.verify_rule import verify_rule

__all__ = ["verify_rule"]
