"""What a call takes from a process's GPUs: host syncs, memory and contexts. Forks too."""

import gc
import os
import sys
import weakref
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pytest
import torch

from tensor_registry import RegistryError, copy, diff, digest, pull, scan, serve
from tensor_registry._checksum import gpu
from tensor_registry._network import direct, nixl

from . import gpus
from .gpus import MIB, assert_equal, contexts, count_syncs, expected, extra_memory, model, noise
from .places import COPIED, REFUSED, build
from .ranks import in_a_new_process
from .transports import TRANSPORTS

pytestmark = [pytest.mark.gpus(1), pytest.mark.usefixtures("fast_kernel")]

LAYOUTS = {
    "contiguous": lambda data: data.view(torch.int64),
    "misaligned": lambda data: data.view(torch.int16)[1:],
    "strided": lambda data: data.view(torch.int64).view(-1, 1024)[:, 1:],
}


@pytest.fixture
def small_scratch(monkeypatch):
    monkeypatch.setattr(gpu, "SCRATCH_BYTES", MIB)
    digest(noise(2 * MIB))  # the kernel's first use has costs of its own


def assert_costs_do_not_grow(call, make):
    """Check the host syncs and the memory of `call`, on a pair of models at two sizes."""
    syncs, memory = [], []
    for size in 2 * MIB, 12 * MIB:
        source, target = ([make(size, seed)] for seed in (1, 2))
        memory.append(extra_memory(partial(call, source, target)))
        syncs.append(count_syncs(partial(call, source, [make(size, 2)])))
    assert syncs[0] == syncs[1]
    assert memory[1] < memory[0] + 2 * MIB


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "call", [lambda a, _: digest(*a), copy, diff], ids=["digest", "copy", "diff"]
)
def test_costs_do_not_grow_with_a_tensor(call, layout, small_scratch):
    assert_costs_do_not_grow(call, lambda size, seed: LAYOUTS[layout](noise(size, seed=seed)))


@pytest.mark.parametrize("transfer", ["nixl"], indirect=True)
@pytest.mark.parametrize("place", ["cuda", "pinned"])
def test_a_nixl_pulls_costs_do_not_grow_with_a_tensor(gpu_transfer, place, small_scratch):
    def make(size, seed):
        return (
            noise(size, "cpu", seed).pin_memory() if place == "pinned" else noise(size, seed=seed)
        )

    assert_costs_do_not_grow(gpu_transfer, make)


@pytest.mark.parametrize("transfer", ["nixl"], indirect=True)
def test_a_nixl_pull_of_several_reads_reports_its_progress(gpu_transfer, monkeypatch):
    monkeypatch.setattr(direct, "_GPU_READ_BYTES", MIB)
    source, target, reports = noise(3 * MIB + 1), noise(3 * MIB + 1, seed=1), []
    gpu_transfer([source], [target], progress=lambda done, _: reports.append(done))
    assert torch.equal(source, target)
    assert reports == [MIB, 2 * MIB, 3 * MIB, 3 * MIB + 1]


@pytest.mark.parametrize("transfer", ["file", "tcp"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_staged_transfer_takes_bounded_memory(gpu_transfer, layout, small_scratch):
    source, target = ([LAYOUTS[layout](noise(12 * MIB, seed=seed))] for seed in (1, 2))
    assert extra_memory(lambda: gpu_transfer(source, target)) < 4 * MIB
    assert_equal(source, target)


@contextmanager
def no_free_memory():
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_full_gpu_can_still_be_digested_and_compared():
    a, b = noise(2 * MIB, seed=1), noise(2 * MIB, seed=2)
    with no_free_memory():
        found = diff([a], [b])["[0]"]
    assert (found.a, found.changed) == (expected(a), (a != b).sum().item())
    assert found.largest == (a.int() - b.int()).abs().max().item()


def test_transfers_with_a_gpu_as_the_default_device(gpu_transfer):
    source, target = (model(seed, "cuda") + model(seed, "cpu") for seed in (1, 2))
    with torch.device("cuda"):
        assert len(diff(source, target)) == len(source)
        gpu_transfer(source, target)
    assert_equal(target, model(1, "cpu") * 2)


@pytest.mark.parametrize("name", COPIED | REFUSED)
def test_a_default_gpu_is_not_used_for_a_model_on_the_host(name):
    builder = COPIED.get(name) or REFUSED[name][0]
    (source, _), (target, _) = (build(builder, seed) for seed in (1, 2))

    def work():
        with torch.device("cuda"), suppress(RegistryError):
            assert all(tensor.is_cpu or tensor.is_meta for tensor in scan(source).values())
            diff(source, target)
            copy(source, target)

    assert extra_memory(work) == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_dry_run_of_overlapping_views_is_not_made_on_the_default_gpu(device):
    values, memory = torch.arange(MIB * 2.0).to(device), torch.zeros(2 * MIB, device=device)
    source, target = [values[1:].clone(), values[:-1].clone()], [memory[1:], memory[:-1]]
    with torch.device("cuda"):
        assert extra_memory(lambda: copy(source, target)) < memory.nbytes // 2
    assert torch.equal(memory, values)


def transfer_on(device, way):
    patch = pytest.MonkeyPatch()
    gpus.skip_the_interpreter(patch)
    if way == "nixl":
        gpus.let_nixl_read_the_gpus(patch)
    assert torch.cuda.current_device() == 0  # this initializes CUDA, with no context
    source, target = model(1, device), model(2, device)
    if device != "cpu":  # any GPU that is in use may be writing to pinned memory
        source[-1] = source[-1].cpu().pin_memory()
    assert diff(source, target)
    TRANSPORTS[way](source, target)
    assert_equal(source, target)
    assert (torch.cuda.current_device(), contexts()) == (0, [] if device == "cpu" else [1])


@pytest.mark.gpus(2)
@pytest.mark.parametrize("way", TRANSPORTS)
@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_no_context_is_created_on_an_unused_gpu(device, way):
    in_a_new_process(transfer_on, device, way)


def exit_status_of(work):
    """Call `work` in a forked child, as a DataLoader's worker would be."""
    if not (child := os.fork()):
        sys.unraisablehook = lambda _: os._exit(2)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def use_the_package_after_a_fork():
    on_gpu, pinned = torch.ones(4, device="cuda"), torch.ones(4).pin_memory()
    assert digest(on_gpu) == digest(pinned)

    def work():
        copy([pinned], [target := torch.zeros(4)])
        assert np.array_equal(target, np.ones(4))
        assert list(scan([on_gpu])) == ["[0]"]
        with pytest.raises(RegistryError, match="spawn"):
            digest(on_gpu)

    assert exit_status_of(work) == 0


def fork_after_an_interrupted_pull():
    """An exception's traceback keeps a transfer's events, and the child may be what frees it."""
    gpus.skip_the_interpreter(pytest.MonkeyPatch())

    def interrupt(done, _):
        if done > 2 * MIB:
            raise KeyboardInterrupt

    with serve([noise(8 * MIB)]) as server, pytest.raises(KeyboardInterrupt) as caught:
        pull([noise(8 * MIB)], server.address, progress=interrupt)

    def work():
        caught.value.__traceback__ = caught._excinfo = None
        gc.collect()

    assert exit_status_of(work) == 0


def fork_after_a_nixl_pull():
    TRANSPORTS["nixl"]([torch.ones(4)], [torch.zeros(4)])
    agent = weakref.ref(nixl.agent("client", is_local=True))

    def work():
        nixl._agent.cache_clear()  # as the interpreter's exit would
        gc.collect()
        assert agent() is not None

    assert exit_status_of(work) == 0


@pytest.mark.parametrize(
    "work", [use_the_package_after_a_fork, fork_after_an_interrupted_pull, fork_after_a_nixl_pull]
)
def test_a_forked_child_touches_no_gpu(work):
    in_a_new_process(work)
