"""Tensor-parallel layers that take fleet's arguments, and also run on a CPU.

Build a model from the layers, or convert an existing model with `shard`.
"""

from paddle_comm import _frameworks

_frameworks.require("paddle")

from paddle_comm.nn._clip import clip_grad_norm_
from paddle_comm.nn._layers import (
    ColumnParallelLinear,
    ParallelCrossEntropy,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from paddle_comm.nn._shard import shard

__all__ = [
    "ColumnParallelLinear",
    "ParallelCrossEntropy",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "clip_grad_norm_",
    "shard",
]
