"""Builds and loads DeepSpeed's shared-memory all-reduce. The first build takes a minute."""

from deepspeed.ops.op_builder import ShareMemCommBuilder

module = ShareMemCommBuilder().load(verbose=False)
