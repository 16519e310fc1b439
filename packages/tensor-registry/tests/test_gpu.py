"""Copies to, from and between GPUs: their values, and the work that they wait for."""

from copy import deepcopy
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tensor_registry import RegistryError, diff, digest, scan
from tensor_registry._checksum import gpu
from tensor_registry._tensors import chunks, streams

from .gpus import add_one_later, assert_equal, expected, model
from .transports import TRANSPORTS

one_gpu = pytest.mark.gpus(1)


@pytest.mark.parametrize(
    ("origin", "destination"),
    [
        pytest.param("cuda", "cpu", marks=one_gpu),
        pytest.param("cpu", "cuda", marks=one_gpu),
        pytest.param("cuda", "cuda", marks=one_gpu),
        pytest.param("cuda:0", "cuda:1", marks=pytest.mark.gpus(2)),
    ],
)
def test_transfers_to_from_and_between_gpus(origin, destination, gpu_transfer):
    target = model(2, destination)
    gpu_transfer(model(1, origin), target)
    assert_equal(target, model(1, "cpu"))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpus(2)
def test_a_model_that_spans_devices(gpu_transfer):
    target = model(2, "cuda:1") + model(2, "cpu") + model(2, "cuda:0")
    gpu_transfer(model(1, "cuda:0") + model(1, "cuda:1") + model(1, "cpu"), target)
    assert_equal(target, model(1, "cpu") * 3)


@pytest.mark.parametrize("way", ["copy", "file", "tcp"])
def test_a_buffer_is_not_reused_until_its_copy_has_been_waited_for(way, monkeypatch):
    def start_late(copy, _):
        """A GPU may make a copy at any time until it is waited for."""
        return cache(lambda: copy(False))

    monkeypatch.setattr(streams, "start", start_late)
    monkeypatch.setattr(chunks, "_needs_temporaries", lambda *_: True)
    target = model(2, "cpu")
    TRANSPORTS[way](model(1, "cpu"), target)
    assert_equal(target, model(1, "cpu"))


@pytest.mark.parametrize("way", ["file", "tcp"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=one_gpu)])
def test_a_staged_write_that_does_not_land_is_caught(device, way, monkeypatch):
    write, target = chunks.copy_bits, torch.zeros(4, 2, device=device)[:, 0]

    def skip_the_target(place, *arguments):
        if place.data_ptr() != target.data_ptr():
            write(place, *arguments)

    monkeypatch.setattr(chunks, "copy_bits", skip_the_target)
    with pytest.raises(RegistryError, match=r"incomplete(?s:.*)\[0\]: its digest"):
        TRANSPORTS[way]([torch.ones(4)], [target])


@one_gpu
@pytest.mark.parametrize("transfer", ["nixl"], indirect=True)
def test_a_nixl_read_that_does_not_land_is_caught(gpu_transfer):
    source, target = torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda")
    with pytest.raises(RegistryError, match=r"incomplete(?s:.*)\[0\]: its digest"):
        gpu_transfer([source], [target], progress=lambda *_: target[-1].zero_())


@one_gpu
def test_the_host_buffers_are_pinned_and_bounded():
    tensor = torch.zeros(4 << 20, device="cuda")
    for buffers in chunks.read_chunks(tensor), chunks.fill_chunks(tensor):
        owners = [buffer.obj.owner for buffer in buffers]
        assert all(owner.is_pinned() for owner in owners)
        assert len({owner.data_ptr() for owner in owners}) == 2
        assert max(owner.nbytes for owner in owners) == chunks.CHUNK_BYTES


@pytest.fixture(params=["on the device", "on the host"])
def anywhere(request, monkeypatch):
    """Where digests are taken. Those of other accelerators are taken on the host."""
    if request.param == "on the host":
        monkeypatch.setattr(gpu, "handles", lambda _: False)


@one_gpu
def test_digests_wait_for_work_on_other_streams(anywhere):
    tensor = torch.zeros(1000, device="cuda")
    add_one_later(tensor)
    assert digest(tensor) == expected(torch.ones(1000))
    add_one_later(tensor)
    assert not diff([tensor], [torch.full([1000], 2.0)])


@one_gpu
@pytest.mark.parametrize("side", ["source", "target"])
def test_transfers_wait_for_work_on_other_streams(anywhere, gpu_transfer, side):
    source, target = (torch.full([1000], value, device="cuda") for value in (10.0, 20.0))
    add_one_later(source if side == "source" else target)
    gpu_transfer([source], [target])
    torch.cuda.synchronize()
    assert target.unique().tolist() == [11 if side == "source" else 10]


@one_gpu
def test_transfers_wait_for_a_copy_that_is_on_its_way_to_the_host(gpu_transfer):
    source, target = torch.zeros(1000).pin_memory(), torch.zeros(1000)
    ones = torch.ones(1000, device="cuda")
    torch.cuda._sleep(500_000_000)
    source.copy_(ones, non_blocking=True)
    assert not torch.cuda.current_stream().query()
    gpu_transfer([source], [target])
    assert target.unique().tolist() == [1]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_quantized_tensor_is_waited_for_before_its_parts_are_copied(monkeypatch):
    old, new = (
        torch.quantize_per_tensor(torch.full([2], x), 1, 0, torch.qint8) for x in (0.0, 5.0)
    )
    monkeypatch.setattr(streams, "wait_for", lambda found: [tensor.copy_(new) for tensor in found])
    assert scan([old])["[0].int_repr"].tolist() == [5, 5]


def test_other_accelerators_are_waited_for(monkeypatch):
    waited, xpu = [], torch.device("xpu", 1)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    streams.wait_for([torch.zeros(1), torch.zeros(1, device="meta")])
    streams.wait_for([SimpleNamespace(is_cpu=False, device=xpu)])
    assert waited == [xpu]


def pair_that_differs(dtype):
    a = torch.randn(300, 1000, generator=torch.Generator().manual_seed(0)).to(dtype)
    b = a.T.contiguous().T
    b[::7, ::3] *= 2
    return a, b


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(("cuda", "cuda"), marks=one_gpu),
        pytest.param(("cpu", "cuda"), marks=one_gpu),
        pytest.param(("cuda:1", "cuda:0"), marks=pytest.mark.gpus(2)),
    ],
    ids="-".join,
)
def test_a_diffs_figures_are_the_cpus(devices, dtype, fast_kernel):
    a, b = pair_that_differs(dtype)
    ours, theirs = diff([a.to(devices[0])], [b.to(devices[1])])["[0]"], diff([a], [b])["[0]"]
    assert vars(ours) == pytest.approx(vars(theirs))


@one_gpu
def test_a_model_does_not_differ_from_its_copy_on_a_gpu():
    original = torch.nn.Linear(2, 2)
    original.table = torch.nn.Buffer(torch.ones(2), persistent=False)
    assert diff(original, deepcopy(original).cuda()) == {}


@one_gpu
def test_a_freed_storage_is_not_read():
    tensor = torch.ones(4, device="cuda")
    tensor.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(RegistryError, match="no data"):
        digest(tensor)


@one_gpu
def test_a_diff_counts_a_packed_dtype():
    a, b = (torch.tensor([1, n], dtype=torch.uint8, device="cuda") for n in (1, 2))
    found = diff([a.view(torch.float4_e2m1fn_x2)], [b.view(torch.float4_e2m1fn_x2)])
    assert str(found["[0]"]) == "1 of 2 elements differ"
