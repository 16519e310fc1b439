"""Lets the parts of Paddle's Python that assume a GPU run on a CPU.

Most of them also accept a plug-in device. So their modules, and no others, get a view of Paddle in
which the CPU is a plug-in device named "cpu:0".
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.base import core
from paddle.optimizer import fusion_utils

from paddle_comm._private import wrap
from paddle_comm._takeover import groups
from paddle_comm._takeover.patching import View, module

_SHARDING = "fleet.meta_parallel.sharding.group_sharded"
_DEVICE_USERS = [
    "fleet.recompute.recompute_hybrid",
    "sharding.group_sharded",
    f"{_SHARDING}_fully_shard",
    f"{_SHARDING}_optimizer_stage2",
    f"{_SHARDING}_stage2",
    f"{_SHARDING}_stage3",
    f"{_SHARDING}_storage",
    f"{_SHARDING}_utils",
]
_ALIGNMENT_BYTES = 256  # of each parameter in a fused buffer; as on a GPU, so checkpoints match
_FIRST_NCCL_WITH_AVERAGE = 21000


def install() -> None:
    _present_as_plug_in()
    _allow_fused_buffers()
    _allow_averages()

    dist.ParallelEnv._device_id = 0
    for move in Tensor.cuda, Tensor.pin_memory:
        wrap(move, lambda _, tensor, *arguments, **options: tensor)
    for synchronize in paddle.device.synchronize, paddle.device.cuda.synchronize:
        wrap(synchronize, lambda _, device=None: groups.synchronize())
    wrap(dist.wait, _wait)
    # A static pipeline orders its streams with events. A CPU has neither, and runs ops in order.
    schedule = module("passes.pipeline_scheduler_pass.pipeline_pass_base").PipelinePassBase
    schedule._add_dependency = lambda *arguments: None


def _present_as_plug_in() -> None:
    device: dict[str, Callable[..., Any]] = {
        "get_device": lambda: "cpu:0",
        "set_device": lambda name: None,
        "get_all_custom_device_type": lambda: ["cpu"],
        "CustomPlace": lambda name, index: paddle.CPUPlace(),
    }
    library = View(paddle.base.libpaddle, _get_device_min_chunk_size=lambda name: _ALIGNMENT_BYTES)
    for user in map(module, _DEVICE_USERS):
        user.paddle = View(paddle, device=View(paddle.device, **device), **device)
        user.core = View(core, libpaddle=library, **device)
        for _, owner in inspect.getmembers(user, inspect.isclass):
            # Some constructors take the device as an argument.
            if "gpu" in (defaults := getattr(owner.__init__, "__defaults__", None) or ()):
                owner.__init__.__defaults__ = tuple("cpu" if x == "gpu" else x for x in defaults)


def _allow_fused_buffers() -> None:
    fusion, storage = module("fleet.utils.tensor_fusion_helper"), module(f"{_SHARDING}_storage")
    stage2, stage3 = module(f"{_SHARDING}_optimizer_stage2"), module(f"{_SHARDING}_stage3")
    for helper in fusion, fusion_utils:
        helper.alignment["cpu"] = _ALIGNMENT_BYTES
        vars(helper)["__current_device_type__"] = "cpu"
        helper.align[paddle.float64] = 8
    stage2.align[paddle.float64] = 8
    stage3.align = _Stage3Widths(stage3.align)
    wrap(storage.InternalStorage.__init__, _create_storage)

    # These two take `tensor.cpu()` for a copy, and free the tensor.
    wrap(storage.ParamStorage._add_param_as_view, _add_to_storage)
    wrap(stage3._device2cpu, _copy_to_host)


class _Stage3Widths(dict[Any, int]):
    def __missing__(self, dtype: object) -> NoReturn:
        raise TypeError(
            f"Paddle's sharding stage 3 cannot hold parameters of {dtype}. Use float32, or the "
            'level "os_g".'
        )


def _create_storage(
    create: Callable[..., None], storage: Any, *arguments: Any, **options: Any
) -> None:
    create(storage, *arguments, **options)
    storage.buffer = storage.buffer.astype(storage._dtype)  # Paddle makes float32 for float64.


def _add_to_storage(
    add: Callable[..., Any], storage: Any, parameter: Tensor, padding: int, convert_gpu: bool = True
) -> Any:
    return add(storage, parameter, padding, convert_gpu=False)


def _copy_to_host(_: object, tensor: Tensor, convert_dtype: bool = False) -> Tensor:
    return (tensor.astype("float32") if convert_dtype else tensor).detach().clone()


def _allow_averages() -> None:
    """Without this, `ReduceOp.AVG` raises, or scales the tensors of ranks that get no result."""
    nccl = View(core, nccl_version=lambda: _FIRST_NCCL_WITH_AVERAGE)
    view = View(paddle, base=View(paddle.base, core=nccl), is_compiled_with_cuda=lambda: True)
    for name in "all_reduce", "reduce", "reduce_scatter":
        module(f"communication.{name}").paddle = view


def _wait(_: object, tensor: Tensor, group: Any = None, use_calc_stream: bool = True) -> None:
    group = group or groups.world()
    # A graph's collectives are synchronous.
    if paddle.in_dynamic_mode() and group is not None and group.process_group is not None:
        group.process_group.synchronize()
