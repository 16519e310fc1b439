"""Teaches the parts of Paddle that take a shard for a whole weight.

They are patched when the first layer is sharded, and behave as before for every other tensor.
"""

from functools import cache

from paddle_comm.nn._patches import checkpoints, data_parallel, norms, optimizers


@cache
def install() -> None:
    checkpoints.install()
    data_parallel.install()
    norms.install()
    optimizers.install()
