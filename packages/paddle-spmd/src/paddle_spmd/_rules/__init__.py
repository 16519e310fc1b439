"""The rules, a file for each family."""

from paddle_spmd._rules import elementwise, indexing, joining, linalg, reduction, reshaping
from paddle_spmd._rules.registry import RULES, Rule, find_rule

__all__ = ["RULES", "Rule", "find_rule"]

_FAMILIES = elementwise, indexing, joining, linalg, reduction, reshaping  # they register on import
