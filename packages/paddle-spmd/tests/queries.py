"""Seeded questions to the built-in rules, for the tests that go beyond `verify_rule`."""

from pathlib import Path

from paddle_spmd._rule_testing.examples import EXAMPLES
from paddle_spmd._rule_testing.query import Query
from paddle_spmd._rules import RULES
from paddle_spmd.rules import Draw, Reduction

PADDLE_NAMES = Path(__file__).with_name("paddle_rule_names.txt").read_text().split()


def distinct(names):
    """A name for each combination of a description, a policy and a reference."""
    return sorted({(RULES[n].function, RULES[n].policy, EXAMPLES[n]): n for n in names}.values())


DISTINCT = distinct(RULES)


def query(name, draw, *, backward=False):
    return Query.draw(draw, RULES[name], *EXAMPLES[name], [Reduction.SUM], backward=backward)


def queries(name, count):
    """Forward and backward in turn."""
    return [query(name, Draw((name, case)), backward=case % 2 == 1) for case in range(count)]


def ask(call, question):
    if question.outputs is None:
        return call.forward(question.mesh, question.inputs[: len(call.shapes)])
    pairs = zip(question.outputs, question.expected, strict=True)
    return call.backward(question.mesh, [None if a is None else spec for spec, a in pairs])
