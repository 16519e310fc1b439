"""Runs bitsandbytes' CPU kernels for the simulated GPUs' tensors."""

from toolkit_testing.simulated_gpu import kernels, torch_api


def install():
    for op in kernels.operators("bitsandbytes"):
        kernels.register(op, torch_api.KERNELS.kernel_for(op))
