"""The simulated GPUs' kernels: ATen's, Triton's and bitsandbytes'."""

import copy

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

pytestmark = pytest.mark.simulated


def test_a_tensor_is_deep_copied_saved_and_loaded_on_its_gpu(tmp_path):
    original = torch.arange(4.0, device="cuda:1")[1:]
    torch.save(original, tmp_path / "tensor")
    before = torch.cuda.memory_allocated(1)
    copies = copy.deepcopy(original), torch.load(tmp_path / "tensor")
    original.zero_()
    assert [(str(tensor.device), tensor.tolist()) for tensor in copies] == [
        ("cuda:1", [1, 2, 3])
    ] * 2
    assert torch.cuda.memory_allocated(1) == before + 2 * 16


@triton.jit
def _narrow(source, target, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(target + at, tl.load(source + at).to(tl.bfloat16))


def test_triton_rounds_to_the_nearest_even_bfloat16():
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 3 * 2**-8]
    values = torch.tensor([*ties, 1.006, 3.4e38, 1e-40, torch.inf, torch.nan])
    narrow = torch.empty(8, dtype=torch.bfloat16, device="cuda")
    _narrow[(1,)](values.cuda(), narrow, 8)
    torch.testing.assert_close(narrow.cpu(), values.bfloat16(), atol=0, rtol=0, equal_nan=True)


@triton.jit
def _signed_power(values, base, exponent, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    block = tl.load(values + at)
    size = libdevice.pow(base, exponent) + libdevice.pow(block, 2)
    tl.store(values + at, libdevice.copysign(size, block))


def test_triton_has_libdevices_functions_for_numbers_and_blocks():
    values = torch.tensor([-2.0, 3.0], device="cuda")
    _signed_power[(1,)](values, 0.5, 3, 2)
    assert values.tolist() == [-4.125, 9.125]


def test_a_paged_optimizer_keeps_its_state_in_managed_memory():
    import bitsandbytes

    from toolkit_testing.simulated_gpu.bitsandbytes_ops import managed_buffers

    def step(cls, device):
        param = torch.ones(100_000, device=device, requires_grad=True)
        param.grad = torch.arange(100_000.0).sin().to(device)
        optimizer = cls([param])
        optimizer.step()
        return param.tolist(), optimizer.state[param]["state1"]

    count = len(managed_buffers)
    weights, moment = step(bitsandbytes.optim.PagedAdamW32bit, "cuda:1")
    assert weights == step(bitsandbytes.optim.AdamW32bit, "cpu")[0]
    assert moment.is_cpu
    assert moment.is_paged
    assert len(managed_buffers) == count + 2
