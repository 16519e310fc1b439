"""Query, write and verify the sharding rules of single ops. Nothing here needs Paddle.

`describe` queries a rule, `rule` registers one, and `verify_rule` tests one by simulation.
"""

from paddle_spmd._inference.description import ABSENT, WHOLE, Description
from paddle_spmd._inference.operation import Strategy
from paddle_spmd._inference.policy import Policy
from paddle_spmd._inference.reshard import Step, reshard
from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rule_testing.query import Local
from paddle_spmd._rule_testing.verify_rule import verify_rule
from paddle_spmd._rules import rule
from paddle_spmd._rules.call import Call, describe
from paddle_spmd._sharding import Reduction
from paddle_spmd._simulator import VerificationError

__all__ = [
    "ABSENT",
    "WHOLE",
    "Call",
    "Description",
    "Draw",
    "Local",
    "Policy",
    "Reduction",
    "Step",
    "Strategy",
    "VerificationError",
    "describe",
    "reshard",
    "rule",
    "verify_rule",
]
