"""What the GPU tests share. Only this module tells simulated GPUs from real ones."""

import warnings
from functools import cache, partial

import numpy as np
import torch
from awscrt.checksums import crc64nvme

from tensor_registry._checksum import gpu
from toolkit_testing import simulated_gpu

IS_SIMULATED = simulated_gpu.is_enabled()
MIB = 1 << 20


@cache
def remainder_of(byte):
    for _ in range(8):
        byte = byte >> 1 ^ (0x9A6C9329AC4BC9B5 if byte & 1 else 0)
    return byte


def by_definition(data):
    value = mask = 2**64 - 1
    for byte in data:
        value = value >> 8 ^ remainder_of(value & 255 ^ byte)
    return f"{value ^ mask:016x}"


def expected(tensor):
    """The tensor's digest, by none of the package's code."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = values.flatten().view(torch.uint8).numpy().tobytes()
    return by_definition(data) if len(data) < MIB else f"{crc64nvme(data):016x}"


def noise(size, device="cuda", seed=0):
    data = np.random.default_rng([size, seed]).bytes(size)
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).to(device)


def model(seed, device):
    """Packed and strided tensors of several chunks, and small ones."""
    values = partial(torch.randn, generator=torch.Generator().manual_seed(seed), device="cpu")
    return [
        values(900_001).to(device),
        values(1100, 1500).bfloat16().to(device).T,
        values(40, 6).to(device)[:, 1:3],
        values(5, dtype=torch.complex64).to(device).conj(),
        values(()).to(device),
    ]


def assert_equal(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert torch.equal(a.cpu(), b.cpu())


def count_syncs(work):
    """Return how many times `work` makes any thread wait for a GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def extra_memory(work):
    """Return the most bytes that `work` holds on the current GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def contexts():
    return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


def add_one_later(tensor):
    """Queue `tensor.add_(1)` on another stream, behind a long kernel."""
    tensor.clone().add_(1)  # loading a kernel for its first use may wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        if IS_SIMULATED:  # where a kernel's values appear at once, whatever is queued
            stream.defer(lambda: tensor.add_(1))
        else:
            tensor.add_(1)
    assert not stream.query()


def skip_the_interpreter(patch):
    """On simulated GPUs, replace the kernel, whose interpreter takes seconds for each MiB."""
    if not IS_SIMULATED:
        return
    from toolkit_testing.simulated_gpu import memory

    def shorten(data):
        """A raw CRC stays the same if all but 8 bytes are dropped, and their CRC is XORed in."""
        if len(data) <= gpu.SHORT_BYTES:
            return data
        values, ones = memory.on_host(data).numpy(), 2**64 - 1
        earlier = np.array([crc64nvme(values[:-8], ones) ^ ones], "<u8").view(np.uint8)
        return memory.allocate(torch.from_numpy(earlier ^ values[-8:]), data.device)

    patch.setattr(gpu, "kernel_for", lambda _: shorten)


def let_nixl_read_the_gpus(patch):
    """On simulated GPUs, tell NIXL that their memory is the host's, which it is.

    UCX needs a GPU's context in the thread that uses its memory, so this also checks for that.
    """
    if not IS_SIMULATED:
        return
    from nixl import nixl_agent

    register, describe = nixl_agent.register_memory, nixl_agent.get_xfer_descs
    start, local_gpus = nixl_agent.initialize_xfer, {}

    def register_memory(agent, blocks, memory_type):
        for _, _, index, _ in blocks:
            assert memory_type == "DRAM" or index == torch.cuda.current_device()
        return register(agent, blocks, "DRAM")

    def get_xfer_descs(agent, blocks, memory_type):
        described = describe(agent, blocks, "DRAM")
        local_gpus[id(described)] = blocks[0][2] if memory_type == "VRAM" else None
        return described

    def initialize_xfer(agent, operation, local, *arguments):
        assert local_gpus[id(local)] in (None, torch.cuda.current_device())
        return start(agent, operation, local, *arguments)

    for method in register_memory, get_xfer_descs, initialize_xfer:
        patch.setattr(nixl_agent, method.__name__, method)
