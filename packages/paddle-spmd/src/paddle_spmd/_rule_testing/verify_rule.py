"""A seeded property test of one rule."""

from functools import partial

from paddle_spmd._inference.operation import Strategy
from paddle_spmd._rule_testing.draw import Draw, shrink
from paddle_spmd._rule_testing.examples import EXAMPLES
from paddle_spmd._rule_testing.query import Example, Query, Reference
from paddle_spmd._rules import Rule, find_rule
from paddle_spmd._sharding import Reduction
from paddle_spmd._simulator import VerificationError

_KINDS = *[Reduction.SUM] * 3, Reduction.AVG, Reduction.MAX, Reduction.MIN, Reduction.PRODUCT


def verify_rule(
    name: str,
    reference: Reference | None = None,
    example: Example | None = None,
    *,
    cases: int = 300,
    seed: int = 0,
) -> None:
    """Check a rule against its op, on random shapes, meshes and shardings.

    The cases take turns: a forward answer, a backward answer, and one of the rule's strategies.
    Each shards the inputs as the answer demands, runs the op on every shard, reassembles the
    outputs as it claims, and compares them with the unsharded op's.

    Args:
        name: A registered rule.
        reference: The op on NumPy arrays. It takes the rule's arguments, with None for an absent
            tensor, and gives an array or a tuple of them. If it has a keyword `local`, that is a
            `Local`. Built-in rules have their own.
        example: From a `Draw`, a list of valid arguments. Built-in rules have their own.
        cases: How many to try.
        seed: The same seed gives the same cases.

    Raises:
        VerificationError: With the simplest failing case that shrinking found.
    """
    rule = find_rule(name)
    own_reference, own_example = EXAMPLES.get(name, (None, None))
    reference, example = reference or own_reference, example or own_example
    if reference is None or example is None:
        raise ValueError(f"{name!r} is not built in, so give both `reference` and `example`")
    if cases < 1:
        raise ValueError(f"cases must be 1 or more, not {cases}")
    for case in range(cases):
        attempt = partial(_attempt, rule, reference, example, case % 3)
        if failure := shrink(attempt, (name, seed, case)):
            raise VerificationError(failure)


def _attempt(
    rule: Rule, reference: Reference, example: Example, turn: int, draw: Draw
) -> str | None:
    try:
        query = Query.draw(draw, rule, reference, example, _KINDS, backward=turn == 1)
    except VerificationError as error:
        return str(error)
    if turn == 2 and len(query.mesh) < 3:
        answer = draw.choice(list(filter(_takes_numbers, query.operation.strategies(query.mesh))))
    else:
        answer = query.answer()
    fault = query.fault(answer)
    return fault and f"{query}: the rule allows {answer}, but {fault}"


def _takes_numbers(strategy: Strategy) -> bool:
    return all(kind in _KINDS for sharding in strategy.inputs for _, kind in sharding.partial)
