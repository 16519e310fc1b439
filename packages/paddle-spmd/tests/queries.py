"""Seeded queries to the built-in rules, for the tests that go beyond `verify_rule`."""

from pathlib import Path

from paddle_spmd._rule_testing.examples import EXAMPLES
from paddle_spmd._rule_testing.query import Query
from paddle_spmd._rules import RULES
from paddle_spmd.rules import Draw, Reduction

PADDLE_NAMES = Path(__file__).with_name("paddle_rule_names.txt").read_text().split()


def without_aliases(names):
    """Keeps one name for each combination of a description, a policy and a reference."""
    by_rule = {(RULES[name].function, RULES[name].policy, EXAMPLES[name]): name for name in names}
    return sorted(by_rule.values())


DISTINCT_RULES = without_aliases(RULES)


def draw_query(name, draw, *, backward=False):
    reference, example = EXAMPLES[name]
    return Query.draw(draw, RULES[name], reference, example, [Reduction.SUM], backward=backward)


def draw_queries(name, count):
    """Returns queries that alternate between forward and backward."""
    return [draw_query(name, Draw((name, case)), backward=case % 2 == 1) for case in range(count)]


def ask(call, query):
    """Answers a query through the public methods of what `describe` returned."""
    if query.outputs is None:
        return call.forward(query.mesh, query.inputs[: len(call.shapes)])
    outputs = [
        None if array is None else sharding
        for sharding, array in zip(query.outputs, query.expected, strict=True)
    ]
    return call.backward(query.mesh, outputs)
