"""Lets the parts of Paddle's Python that assume a GPU run on a CPU."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.utils import hybrid_parallel_util


def install() -> None:
    dist.ParallelEnv._device_id = 0
    for module in tensor_parallel, hybrid_parallel_util:
        vars(module).update(broadcast_input_data=_broadcast_input_data)


def _broadcast_input_data(topology: Any, *inputs: Any, **keywords: Any) -> Any:
    for data in inputs, keywords:
        hybrid_parallel_util._broadcast_nested_data(topology, "cpu", paddle.CPUPlace(), data)
    return inputs, keywords
