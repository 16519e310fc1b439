"""Judges the installed Paddle's rules by simulation, and compares this package's with them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from paddle_spmd import _private
from paddle_spmd._inference.operation import Strategy
from paddle_spmd._rule_testing.draw import Draw, shrink
from paddle_spmd._rule_testing.examples import EXAMPLES
from paddle_spmd._rule_testing.installed import InstalledRules, NoAnswer
from paddle_spmd._rule_testing.query import Query
from paddle_spmd._rules import RULES, find_rule
from paddle_spmd._sharding import Reduction

SAME, WRONG, CRASHES, RAISES = "same", "wrong", "crashes", "raises"
BY_ACCIDENT = "sound only for these sizes"
ANOTHER_CHOICE = "another sound choice"

_TRIALS = 6
"""An answer that differs from ours counts as sound if it is right on this many sets of data."""


@dataclass(frozen=True)
class Verdict:
    """The judgement of one case. The field names are keys of the `audit` command's JSON."""

    outcome: str
    query: str
    paddles: str
    """Paddle's answer, or its error."""
    fault: str
    ours: str


@dataclass
class Audit:
    """The results for one rule in one direction."""

    name: str
    backward: bool
    counts: Counter[str] = field(default_factory=Counter)
    smallest: dict[str, Verdict] = field(default_factory=dict)
    """For each outcome but `SAME`, the simplest case that was found."""


def auditable() -> list[str]:
    return sorted(filter(_private.registered_rule, EXAMPLES.keys() - _private.NOT_CALLABLE))


def audit(names: Sequence[str], cases: int, seed: int) -> Iterator[Audit]:
    for name in names:
        find_rule(name)
        if name not in EXAMPLES or not _private.registered_rule(name):
            raise ValueError(f"the installed Paddle has no registered rule for {name!r}")
        if name in _private.NOT_CALLABLE:
            raise ValueError(f"Paddle's rule for {name!r} cannot be called from Python")
    with InstalledRules() as paddle:
        for name in names:
            for backward in [False] if name in _private.NO_REVERSE_RULE else [False, True]:
                paddle.restart()
                result, judge = Audit(name, backward), partial(_judge, paddle, name, backward)
                for key in ((name, seed, case) for case in range(cases)):
                    outcome = judge(Draw(key)).outcome
                    result.counts[outcome] += 1
                    is_new = outcome != SAME and outcome not in result.smallest
                    if is_new and (
                        found := shrink(partial(_verdict_with_outcome, outcome, judge), key)
                    ):
                        result.smallest[outcome] = found
                yield result


def _verdict_with_outcome(
    outcome: str, judge: Callable[[Draw], Verdict], draw: Draw
) -> Verdict | None:
    verdict = judge(draw)
    return verdict if verdict.outcome == outcome else None


def _judge(paddle: InstalledRules, name: str, backward: bool, draw: Draw) -> Verdict:
    def drawn(draw: Draw) -> Query:
        # A sum is the only kind of partial value that Python can pass to Paddle's rules.
        return Query.draw(draw, RULES[name], *EXAMPLES[name], [Reduction.SUM], backward=backward)

    query = drawn(draw)
    ours = query.answer()
    try:
        theirs = paddle.answer(query)
    except NoAnswer as error:
        return Verdict(CRASHES if error.crashed else RAISES, str(query), str(error), "", str(ours))
    if _same(query, theirs, ours):
        return Verdict(SAME, "", "", "", "")
    faults = (drawn(Draw(trial, draw.choices)).fault(theirs) for trial in range(_TRIALS))
    if fault := next(filter(None, faults), ""):
        outcome = WRONG
    elif any(_same(query, theirs, legal) for legal in query.operation.strategies(query.mesh)):
        outcome = ANOTHER_CHOICE
    else:
        outcome = BY_ACCIDENT
    return Verdict(outcome, str(query), str(theirs), fault, str(ours))


def _same(query: Query, first: Strategy, second: Strategy) -> bool:
    return query.present(first) == query.present(second)
