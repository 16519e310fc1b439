"""The simulated GPUs compute real values, and each stand-in catches the faults that it is for."""

import multiprocessing
import os
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from toolkit_testing.simulated_gpu import triton_driver

pytestmark = pytest.mark.simulated


@pytest.fixture
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


def train(model, device):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    batch = torch.arange(48.0).sin().view(2, 3, 8).to(device)
    for _ in range(2):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(batch).detach().cpu()


def transformer():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, bias=False)
    return torch.nn.Sequential(layer, torch.nn.Linear(8, 3))


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_training_gives_the_cpus_values(device):
    expected = train(transformer(), "cpu")
    torch.testing.assert_close(train(transformer().to(device), device), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_fail(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_a_cpu_generator_fails():
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())


def test_each_device_has_its_own_random_state():
    torch.manual_seed(1)
    before = [torch.get_rng_state(), torch.cuda.get_rng_state(0), torch.cuda.get_rng_state(1)]
    drawn = torch.rand(3, device="cuda:1")
    after = [torch.get_rng_state(), torch.cuda.get_rng_state(0), torch.cuda.get_rng_state(1)]
    assert list(map(torch.equal, before, after)) == [True, True, False]
    torch.cuda.set_rng_state(before[2], 1)
    assert torch.equal(torch.rand(3, device="cuda:1"), drawn)


SYNCS = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: x + torch.tensor([1.0, 2.0], device=x.device),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "device": lambda x: torch.cuda.synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("name", SYNCS)
def test_a_hidden_host_sync_fails(name, no_syncs):
    values = torch.ones(2, device="cuda") * 2
    with pytest.raises(RuntimeError, match="synchronizing"):
        SYNCS[name](values)


def test_a_download_that_is_read_before_it_is_waited_for_is_wrong():
    host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert host.is_pinned()
    assert host.tolist() != [1, 1]
    torch.cuda.synchronize()
    assert host.tolist() == [1, 1]


def test_a_full_size_allocation_shows_in_the_peak_and_can_run_out():
    torch.cuda.reset_peak_memory_stats(2)
    torch.zeros(1000, device="cuda:2")
    assert (torch.cuda.max_memory_allocated(2), torch.cuda.memory_allocated(2)) == (4000, 0)
    total = torch.cuda.get_device_properties(2).total_memory
    torch.cuda.set_per_process_memory_fraction(3000 / total, 2)
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(1000, device="cuda:2")
    torch.cuda.set_per_process_memory_fraction(1.0, 2)


def test_events_time_their_own_device():
    start, end, elsewhere = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    start.record()
    torch.cuda._sleep(5_000_000)
    end.record()
    elsewhere.record(torch.cuda.current_stream(1))
    assert (end.query(), elsewhere.query()) == (False, True)
    end.synchronize()
    assert start.elapsed_time(end) == pytest.approx(5)
    with pytest.raises(RuntimeError, match="invalid resource handle"):
        start.elapsed_time(elsewhere)
    with pytest.raises(RuntimeError, match="does not match"):
        elsewhere.record()


def test_a_forked_child_that_destroys_an_event_aborts():
    program = """
import os, sys, torch
event = torch.cuda.current_stream().record_event()
if not os.fork():
    try:
        torch.ones(1, device="cuda")
    except RuntimeError as error:
        print(error, flush=True)
    del event
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    error, status = result.stdout.splitlines()
    assert "Cannot re-initialize CUDA in forked subprocess" in error
    assert int(status) == -signal.SIGABRT


@triton.jit
def _twice(value):
    return 2 * value


@triton.jit
def _sum_doubled(source, target, COUNT: tl.constexpr):
    tl.store(target, tl.sum(_twice(tl.load(source + tl.arange(0, COUNT)))))


def test_a_triton_kernel_is_compiled_recorded_and_run():
    for count in 4, 8:  # the second compiles after the first was interpreted
        values = torch.arange(count + 1.0, device="cuda")
        compiled = _sum_doubled[(1,)](values[1:], values, count)
        assert ".target sm_90" in compiled.asm["ptx"]
        assert values[0].item() == count * (count + 1)
    assert triton_driver.launches[-1] == ("_sum_doubled", 0, (1, 1, 1), None)


@pytest.mark.parametrize(
    ("device", "fault"), [("meta", "null pointer"), ("cpu", "on cpu"), ("cuda:1", "on cuda:1")]
)
def test_a_launch_on_the_wrong_memory_fails(device, fault):
    values = torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match=fault):
        _sum_doubled[(1,)](values, values, 4)
    assert fault in triton_driver.launches.pop().fault


def on_two_ranks(work, folder):
    multiprocessing.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp"])
    torch.multiprocessing.start_processes(_join, (work, folder), 2, start_method="forkserver")


def _join(rank, work, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    work(rank)
    dist.barrier()


def _train_sharded(rank):
    model, mesh = transformer(), init_device_mesh("cuda", (2,))
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    assert next(model.parameters()).device == torch.device("cuda", rank)
    torch.testing.assert_close(train(model, "cuda"), train(transformer(), "cpu"), atol=1e-3, rtol=0)


def _misuse_nccl(rank):
    dist.all_reduce(total := torch.ones(2, device="cuda"))
    assert total.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.all_reduce(torch.ones(2, dtype=torch.int16, device="cuda"))
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(2, device=f"cuda:{1 - rank}"))


def test_fsdp_trains_over_nccl(tmp_path):
    on_two_ranks(_train_sharded, tmp_path)


def test_nccl_refuses_what_it_does_not_serve(tmp_path):
    on_two_ranks(_misuse_nccl, tmp_path)
