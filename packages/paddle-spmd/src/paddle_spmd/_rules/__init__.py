"""The built-in sharding rules, with a file for each family of ops.

A rule is a function from an op's shapes and attributes to its `Description`. `registry` holds the
rules by name, and `call` applies one to a user's arguments.
"""

from paddle_spmd._rules import (
    attention,
    convolution,
    elementwise,
    experts,
    generic,
    indexing,
    joining,
    linalg,
    losses,
    normalization,
    reduction,
    reshaping,
    scanning,
    slicing,
)
from paddle_spmd._rules.registry import RULES, Rule, find_rule, rule

__all__ = ["RULES", "Rule", "find_rule", "rule"]

# Importing a family registers its rules.
_FAMILIES = (
    *(attention, convolution, elementwise, experts, generic, indexing, joining, linalg, losses),
    *(normalization, reduction, reshaping, scanning, slicing),
)
