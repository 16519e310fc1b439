"""The "nccl" backend: gloo moves the bytes, and NCCL's rules say which tensors it may be given.

As in the installed torch, a group is bound to one GPU when it is created. With
TORCH_DIST_USE_NCCL2=0 it is bound only by `device_id=`, as in earlier releases.
"""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from toolkit_testing.simulated_gpu import kernels, memory

_MISSING_DTYPES = torch.int16, torch.uint16
_CUDA = torch.device("cuda")


def install(runtime):
    # It serves only GPUs, so torch itself refuses a CPU tensor, as it does for the real one.
    dist.Backend.register_backend(
        "nccl",
        partial(_create_backend, runtime),
        extended_api=True,
        devices=["cuda"],
        _backend_type=dist.ProcessGroup.BackendType.NCCL,
    )
    for op in kernels.operators("c10d"):
        kernels.register(op, partial(_run, runtime, op))


def _create_backend(runtime, options, _):
    if os.environ.get("TORCH_DIST_USE_NCCL2") != "0":
        dist.distributed_c10d._nccl2_device(options)  # it binds to the local or the global rank
    if device := options.process_group.bound_device_id:
        runtime.contexts.add(device.index)
    return dist.ProcessGroupGloo(
        options.store, options.group_rank, options.group_size, options.timeout
    )


def _run(runtime, op, *args):
    (boxed,) = filter(_is_group, args)
    group = dist.ProcessGroup.unbox(boxed)
    tensors = [value for value in tree_leaves(args) if isinstance(value, torch.Tensor)]
    runtime.use(tensors[0].device.index)
    if dist.get_backend_config(group).count("cuda:nccl") and "barrier" not in op.__name__:
        _check_tensors(group, tensors)

    on_cpu = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    on_cpu._register_backend(memory.CPU, on_cpu.BackendType.GLOO, group._get_backend(_CUDA))
    result = op(
        *(on_cpu.boxed() if arg is boxed else tree_map(memory.on_host, arg) for arg in args)
    )

    work = result[-1] if isinstance(result, tuple) else result
    # Waiting for a send or a receive could deadlock, and the caller must wait for it anyway.
    if work is not None and not op.__name__.startswith(("send", "recv")):
        dist.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


def _is_group(value):
    return isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup"


def _check_tensors(group, tensors):
    device = tensors[0].device
    for tensor in tensors:
        if not tensor.is_cuda or tensor.device != device:
            raise ValueError(
                f"Tensors must be CUDA and on one device, not {device} and {tensor.device}"
            )
        if tensor.dtype in _MISSING_DTYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
    rank = str(group.rank()).encode()
    owner = group.get_group_store().compare_set(f"owner of {device}", "", rank)
    if owner != rank:
        raise dist.DistBackendError(
            f"Duplicate GPU detected: ranks {group.rank()} and {owner.decode()} are on {device}"
        )
    if group.bound_device_id not in (None, device):
        raise RuntimeError(
            f"ProcessGroupNCCL is bound to device {group.bound_device_id}, and was given {device}"
        )
