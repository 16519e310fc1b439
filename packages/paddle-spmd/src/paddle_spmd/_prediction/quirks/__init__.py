"""How Paddle runs each op, where that is not what the op's registered rule says.

`ops` has one `Quirk` record for each such op. The records make the predicted collectives the ones
that Paddle runs, and `hazards` says what then goes wrong. Both describe `PADDLE_VERSION`.
"""

from paddle_spmd._prediction.quirks import ops  # noqa: F401
from paddle_spmd._prediction.quirks.registry import (
    PADDLE_VERSION,
    has_rule,
    quirk_of,
    runtime_policy,
    runtime_source_sharding,
    static_strategy,
    warn_of_other_version,
)

__all__ = [
    "PADDLE_VERSION",
    "has_rule",
    "quirk_of",
    "runtime_policy",
    "runtime_source_sharding",
    "static_strategy",
    "warn_of_other_version",
]
