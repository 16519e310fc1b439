"""The record of an op's quirks, the records by op, and the quirks that all ops share."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto

from paddle_spmd._graph import Op
from paddle_spmd._inference.description import Description
from paddle_spmd._inference.operation import Operation, Strategy
from paddle_spmd._inference.policy import Policy
from paddle_spmd._rules import RULES
from paddle_spmd._sharding import Mesh, Sharding

PADDLE_VERSION = "3.3.1"
"""The release of Paddle whose behaviour the quirks and the hazards describe."""


class Modes(Flag):
    NEVER = 0
    STATIC = auto()
    DYNAMIC = auto()
    ALWAYS = STATIC | DYNAMIC

    def includes(self, *, dynamic: bool) -> bool:
        return (Modes.DYNAMIC if dynamic else Modes.STATIC) in self


@dataclass(frozen=True, kw_only=True)
class Quirk:
    """Everything that is peculiar about how Paddle runs one op, and its gradient."""

    rule: Modes = Modes.ALWAYS
    """Where Paddle uses a sharding rule for the op. Elsewhere it replicates the operands."""
    gradient_rule: Modes = Modes.ALWAYS
    is_unregistered: bool = False
    """Whether it has a rule at run time that its registry lacks."""
    describe: Callable[[Op], Description] | None = None
    """That rule, for all the op's operands. Without it, the op cannot be modelled."""
    policy: Policy | None = None
    """The policy at run time, in the place of the registered one."""
    reduces_first: Modes = Modes.NEVER
    """Where partial operands are reduced, although the policy would pass them on."""
    amend: Callable[[Op, Description], Description] | None = None
    """Turns the sound description into the one that Paddle acts on."""
    correct: Callable[[Operation, Mesh, Sequence[Sharding], Strategy], Strategy] | None = None
    """Changes the chosen strategy in a way that no description can express."""
    numbers: tuple[str, ...] = ()
    """The operands that its eager kernel takes as plain numbers."""
    is_view: bool = False
    """Whether it and its gradient move no data."""
    is_linear: bool = False
    """Whether its gradient reads only the shapes of its operands."""
    gradient_stays_partial: bool = False
    """Whether its gradient op passes a partial value on, and reduces no tensor."""
    is_gpu_only: bool = False
    """Whether Paddle has no CPU kernel for it."""


_QUIRKS: dict[str, Quirk] = {}
_NO_QUIRK = Quirk()


def register(names: str, quirk: Quirk) -> None:
    """Give the ops, which are separated by white space, their one record."""
    for name in names.split():
        assert name not in _QUIRKS, f"{name} has two records"
        _QUIRKS[name] = quirk


def quirk_of(name: str) -> Quirk:
    """Return the record of an op, or of the op that a `*_grad` op differentiates."""
    return _QUIRKS.get(name.removesuffix("_grad"), _NO_QUIRK)


def has_rule(op: Op, *, dynamic: bool) -> bool:
    """Return whether Paddle uses a rule for the op. It is assumed to have any rule of a user's."""
    name = op.name.removesuffix("_grad")
    if name in RULES and not RULES[name].function.__module__.startswith("paddle_spmd."):
        return True
    if op.name == "add_n" and op.backward:  # in dynamic mode it is a chain of `add`
        return True
    quirk, is_custom = quirk_of(name), "out0" in op.results
    modes = quirk.rule if name == op.name else quirk.gradient_rule
    return (name in RULES or quirk.is_unregistered or is_custom) and modes.includes(dynamic=dynamic)


def runtime_policy(op: Op, *, dynamic: bool) -> Policy:
    """Return the policy that Paddle's rule follows at run time."""
    quirk = quirk_of(op.name)
    policy = quirk.policy or (RULES[op.name].policy if op.name in RULES else Policy())
    return (
        replace(policy, passes=False) if quirk.reduces_first.includes(dynamic=dynamic) else policy
    )


def runtime_source_sharding(sharding: Sharding, *, dynamic: bool) -> Sharding:
    """A static program keeps only the last of the mesh axes that a user puts on a dimension."""
    return sharding if dynamic else Sharding(tuple(axes[-1:] for axes in sharding.dims))


def static_strategy(found: Strategy) -> Strategy:
    """A static program keeps only the first of the mesh axes that a rule puts on a dimension."""

    def first(sharding: Sharding) -> Sharding:
        return Sharding(tuple(axes[:1] for axes in sharding.dims), sharding.partial)

    return Strategy(tuple(map(first, found.inputs)), tuple(map(first, found.outputs)))


def warn_of_other_version(installed: str) -> None:
    if installed.partition("+")[0].partition(".post")[0] != PADDLE_VERSION:
        warnings.warn(
            f"paddle-spmd knows the rules and faults of Paddle {PADDLE_VERSION}, and Paddle "
            f"{installed} is installed. Its collectives and hazards may differ from the plan.",
            stacklevel=3,
        )
