"""The audit compares these rules with Paddle's C++ rules, which run in a child process."""

from collections import Counter

import pytest

from paddle_spmd._private import NO_REVERSE_RULE, NOT_CALLABLE
from paddle_spmd._rule_testing import audit
from paddle_spmd._rule_testing.installed import InstalledRules
from paddle_spmd.rules import Draw
from tests.queries import PADDLE_NAMES, without_aliases


def test_the_audit_covers_every_rule_that_python_can_call():
    assert set(audit.auditable()) == set(PADDLE_NAMES) - NOT_CALLABLE


@pytest.mark.slow
def test_where_paddle_is_sound_the_answer_is_nearly_always_the_same():
    """Aliases count once, since the many element-wise names would otherwise dominate the share."""
    counts = Counter()
    with InstalledRules() as paddle:
        for name in without_aliases(audit.auditable()):
            directions = [False] if name in NO_REVERSE_RULE else [False, True]
            for backward in directions:
                draws = (Draw((name, case)) for case in range(15))
                counts.update(audit._judge(paddle, name, backward, draw).outcome for draw in draws)
            paddle.restart()
    sound = counts[audit.SAME] + counts[audit.ANOTHER_CHOICE] + counts[audit.BY_ACCIDENT]
    assert sound > 1000
    assert counts[audit.SAME] / sound >= 0.98, counts


@pytest.mark.parametrize("name", ["p_norm", "max", "prod", "frobenius_norm"])
def test_a_false_partial_sum_is_found_and_shrunk(name):
    forward = next(audit.audit([name], cases=10, seed=0))
    found = forward.smallest[audit.WRONG]
    assert found.query.startswith(f"{name}([2] as [a]")
    assert found.query.endswith("on Mesh(a=2)")
    assert found.paddles == "[a] -> [] + partial sum on a"
    assert "should be" in found.fault


@pytest.mark.slow
def test_a_rule_that_kills_its_process_is_reported_and_the_rest_go_on():
    results = list(audit.audit(["cumsum", "relu"], cases=10, seed=0))
    assert ", -1, " in results[0].smallest[audit.CRASHES].query
    assert results[-1].counts == {audit.SAME: 10}
