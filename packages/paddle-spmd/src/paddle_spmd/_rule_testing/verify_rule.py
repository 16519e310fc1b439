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
_MODES = "forward", "backward", "any strategy"
_MAX_ENUMERATED_AXES = 2
"""On a mesh of more axes, listing every strategy takes too long."""


def verify_rule(
    name: str,
    reference: Reference | None = None,
    example: Example | None = None,
    *,
    cases: int = 300,
    seed: int = 0,
) -> None:
    """Test a rule against its op, on random shapes, meshes and shardings.

    The cases alternate between a forward answer, a backward answer, and one of the rule's
    strategies. Each case shards the inputs as the answer requires, runs the op on every shard,
    reassembles the outputs as the answer claims, and compares them with the unsharded op's. Paddle
    is not needed.

    Args:
        name: The name of a registered rule.
        reference: The op on NumPy arrays. It takes the rule's arguments, with None for an absent
            tensor, and returns an array or a tuple of arrays. If it has a parameter `local`, it is
            passed a `Local`. Optional for a built-in rule.
        example: A function from a `Draw` to a list of valid arguments. Optional for a built-in
            rule.
        cases: How many cases to try.
        seed: The same seed makes the same cases.

    Raises:
        VerificationError: The rule is unsound. The message has the simplest failing case that was
            found.
        ValueError: There is no such rule, `reference` or `example` is missing for a rule that is
            not built in, or `cases` is below 1.

    Example:
        ```python
        import numpy as np
        from paddle_spmd.rules import Description, VerificationError, rule, verify_rule

        @rule("sort_vector")
        def sort_vector(x, /):
            return Description(["i"], ["i"])  # wrong: it needs whole="i"

        try:
            verify_rule("sort_vector", np.sort, lambda draw: [draw.floats([draw.size()])])
        except VerificationError as error:
            print(error)  # sort_vector(... but output 0 is ..., and should be ...
        ```
    """
    rule = find_rule(name)
    own_reference, own_example = EXAMPLES.get(name, (None, None))
    reference, example = reference or own_reference, example or own_example
    if reference is None or example is None:
        raise ValueError(f"{name!r} is not built in, so give both `reference` and `example`")
    if cases < 1:
        raise ValueError(f"cases must be 1 or more, not {cases}")
    for case in range(cases):
        attempt = partial(_attempt, rule, reference, example, _MODES[case % len(_MODES)])
        if failure := shrink(attempt, (name, seed, case)):
            raise VerificationError(failure)


def _attempt(
    rule: Rule, reference: Reference, example: Example, mode: str, draw: Draw
) -> str | None:
    try:
        query = Query.draw(draw, rule, reference, example, _KINDS, backward=mode == "backward")
    except VerificationError as error:
        return str(error)
    if mode == "any strategy" and len(query.mesh) <= _MAX_ENUMERATED_AXES:
        answer = draw.choice(list(filter(_takes_numbers, query.operation.strategies(query.mesh))))
    else:
        answer = query.answer()
    fault = query.fault(answer)
    return fault and f"{query}: the rule allows {answer}, but {fault}"


def _takes_numbers(strategy: Strategy) -> bool:
    """Return whether no input is a partial `any` or `all`, which floats cannot be split into."""
    return all(kind in _KINDS for sharding in strategy.inputs for _, kind in sharding.partial)
