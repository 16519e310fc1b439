"""The paths for tensors on a GPU. On CPU, the kernel is interpreted and the streams simulated."""

import logging
import sys
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from awscrt.checksums import crc64nvme

from tensor_registry import RegistryError, _checksum, diff, digest, scan
from tensor_registry._checksum import gpu, triton_kernel
from tensor_registry._tensors import chunks, streams
from tensor_registry.tensor_utils import safe_checksum

from .transports import TRANSPORTS

WAYS = ["copy", "file", "tcp"]
BLOCK = 64 * 165 * 4  # the bytes in 64 of the kernel's narrowest rows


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
    values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    data = values.flatten().view(torch.uint8).numpy().tobytes()
    return by_definition(data) if len(data) < 2 << 20 else f"{crc64nvme(data):016x}"


def noise(size, device):
    return torch.from_numpy(np.random.default_rng(size).integers(256, size=size, dtype="B")).to(
        device
    )


@pytest.fixture
def unit(device, monkeypatch):
    """Sends the device's tensors down the GPU's path. Yields a size that the kernel takes."""
    gpu._checked_kernel.cache_clear()
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(triton_kernel, "fold", triton.jit(triton_kernel.fold.fn))
        for helper in "_carry", "_append":  # the interpreter takes milliseconds to enter one
            monkeypatch.setattr(triton_kernel, helper, getattr(triton_kernel, helper).fn)
        monkeypatch.setattr(triton_kernel, "LANES", 512)
        monkeypatch.setattr(gpu, "handles", lambda tensor: True)
        sizes = {"SHORT": BLOCK + 3, "CHUNK": BLOCK, "SAMPLE": BLOCK + 7, "SCRATCH": 3 * BLOCK // 2}
        for name, size in sizes.items():
            monkeypatch.setattr(gpu, f"{name}_BYTES", size)
    yield 2 * BLOCK if device == "cpu" else 2048 * BLOCK
    gpu._checked_kernel.cache_clear()


@pytest.fixture
def unchecked_kernel(device, unit, monkeypatch):
    """Skips the self-check in the slow interpreter, for tests that check the value themselves."""
    if device == "cpu":

        def shorten(data):
            return triton_kernel.shorten(data, gpu.SHORT_BYTES)

        monkeypatch.setattr(gpu, "kernel_for", lambda _: shorten)


unchecked = pytest.mark.usefixtures("unchecked_kernel")


@pytest.fixture
def downloads(monkeypatch):
    """The sizes of the copies that digests make to the host."""
    sizes = []

    def download(small):
        for data in chunks.copy_to_host(small):
            sizes.append(len(data))
            yield data

    monkeypatch.setattr(gpu, "copy_to_host", download)
    return sizes


@unchecked
@pytest.mark.parametrize(("units", "extra"), [(0, 0), (0, 1), (1, -1), (1, 0), (1, 4), (1, 658)])
def test_a_digest_is_the_cpus_and_few_bytes_reach_the_host(device, unit, downloads, units, extra):
    data = noise(units * unit + extra, device)
    assert digest(data) == expected(data)
    assert sum(downloads) <= gpu.SHORT_BYTES


@pytest.mark.slow
@unchecked
def test_several_passes_and_programs(device, unit, monkeypatch):
    data = noise(32 * BLOCK + 5, device)
    assert digest(data) == expected(data)
    monkeypatch.setattr(triton_kernel, "LANES", 128)
    data = noise(unit + 9, device)
    assert digest(data) == expected(data)


LAYOUTS = {
    "at an odd address": lambda data: data[1:],
    "bfloat16 at half a word": lambda data: data.view(torch.bfloat16)[1:],
    "float8": lambda data: data.view(torch.float8_e4m3fn),
    "transposed": lambda data: data.view(torch.int64).view(-1, 15).T,
    "odd columns": lambda data: data.view(-1, 11)[:, 2:],
    "expanded": lambda data: data[: len(data) // 3].expand(3, -1),
    "conjugated": lambda data: torch.view_as_complex(data[::4].float().view(-1, 2)).conj(),
}


@pytest.mark.slow
@unchecked
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_dtype_and_strides(device, unit, downloads, layout):
    """Small tensors on both sides check that each CRC of a batch goes to its own tensor."""
    tensors = [noise(3, device), LAYOUTS[layout](noise(unit, device)), noise(5, device)]
    assert list(scan(tensors).digests().values()) == list(map(expected, tensors))
    assert sum(downloads) < tensors[1].nbytes


@unchecked
def test_the_kernel_reads_only_whole_words(device, unit, monkeypatch):
    """A GPU faults on any other address. Foreign memory may start at one, with no offset."""
    addresses, shorten = [], triton_kernel.shorten

    def watched(data, limit):
        addresses.append(data.data_ptr())
        return shorten(data, limit)

    monkeypatch.setattr(triton_kernel, "shorten", watched)
    data = torch.from_dlpack(noise(unit, device)[1:])
    assert digest(data) == expected(data)
    assert {address % 4 for address in addresses} == {0}


@unchecked
def test_a_tensor_of_several_launches(device, unit, downloads, monkeypatch):
    monkeypatch.setattr(gpu, "SPAN_BYTES", unit)
    data = noise(2 * unit + 3, device)
    assert digest(data) == expected(data)
    assert len(downloads) == 3


def test_a_crc_is_continued(device, unit, monkeypatch):
    sparse = noise(90, "cpu").view(9, 10).to_sparse()
    ours = safe_checksum(sparse.to(device))
    monkeypatch.setattr(gpu, "handles", lambda tensor: False)
    assert ours == safe_checksum(sparse)


@pytest.mark.gpus(1)
def test_beyond_four_gibibytes():
    piece, count, value = noise((64 << 20) + 1, "cpu"), 65, 0
    for _ in range(count):
        value = crc64nvme(piece.numpy(), value)
    assert gpu.kernel_for(torch.device("cuda", 0))
    assert digest(piece.cuda().repeat(count)) == f"{value:016x}"


def break_the_value(monkeypatch):
    shorten = triton_kernel.shorten
    monkeypatch.setattr(triton_kernel, "shorten", lambda data, limit: shorten(data, limit) ^ 1)
    return "not the CPU's"


def break_the_compiler(monkeypatch):
    def fail(data, limit):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(triton_kernel, "shorten", fail)
    return "no C compiler"


def remove_triton(monkeypatch):
    monkeypatch.delattr(_checksum, "triton_kernel")
    monkeypatch.delitem(sys.modules, triton_kernel.__name__)
    monkeypatch.setitem(sys.modules, "triton", None)
    return "triton"


@pytest.mark.parametrize("fault", [break_the_value, break_the_compiler, remove_triton])
def test_without_the_kernel_it_warns_once_and_stages(
    device, unit, downloads, fault, monkeypatch, caplog
):
    cause, data = fault(monkeypatch), noise(unit, device)
    assert digest(data) == digest(data) == expected(data)
    (warning,) = (record for record in caplog.records if record.name == "tensor_registry")
    assert warning.levelno == logging.WARNING
    assert cause in warning.getMessage()
    assert sum(downloads) == 2 * unit
    assert max(downloads) <= gpu.CHUNK_BYTES


def test_with_no_memory_for_the_kernel_it_stages_for_now(device, unit, downloads, monkeypatch):
    def fail(data, limit):
        raise torch.OutOfMemoryError

    data = noise(unit, device)
    with monkeypatch.context() as patch:
        patch.setattr(triton_kernel, "shorten", fail)
        assert digest(data) == expected(data)
    assert sum(downloads) == unit
    assert gpu.kernel_for(data.device)


def model(seed, device):
    """Packed and strided tensors of several chunks, and small ones."""
    generator = torch.Generator().manual_seed(seed)
    values = partial(torch.randn, generator=generator)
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


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("origin", "destination"),
    [
        ("cpu", "cpu"),
        pytest.param("cuda", "cpu", marks=pytest.mark.gpus(1)),
        pytest.param("cpu", "cuda", marks=pytest.mark.gpus(1)),
        pytest.param("cuda", "cuda", marks=pytest.mark.gpus(1)),
    ],
)
def test_transfers_to_from_and_within_the_device(origin, destination, way, monkeypatch):
    def start_late(copy, _):
        """A GPU may make a copy at any time until it is waited for."""
        return cache(lambda: copy(False))

    if origin == destination == "cpu":
        monkeypatch.setattr(streams, "start", start_late)
        monkeypatch.setattr(chunks, "_needs_temporaries", lambda *_: True)
    target = model(2, destination)
    TRANSPORTS[way](model(1, origin), target)
    assert_equal(target, model(1, "cpu"))


@pytest.mark.parametrize("way", ["file", "tcp"])
def test_a_staged_write_that_does_not_land_is_caught(device, way, monkeypatch):
    write, target = chunks.copy_bits, torch.zeros(4, 2, device=device)[:, 0]

    def skip_the_target(place, *arguments):
        if place.data_ptr() != target.data_ptr():
            write(place, *arguments)

    monkeypatch.setattr(chunks, "copy_bits", skip_the_target)
    with pytest.raises(RegistryError, match=r"incomplete(?s:.*)\[0\]: its digest"):
        TRANSPORTS[way]([torch.ones(4)], [target])


@pytest.mark.gpus(1)
def test_the_host_buffers_are_pinned_and_bounded():
    tensor = torch.zeros(16 << 20, device="cuda")
    for buffers in chunks.read_chunks(tensor), chunks.fill_chunks(tensor):
        owners = [buffer.obj.owner for buffer in buffers]
        assert all(owner.is_pinned() for owner in owners)
        assert len({owner.data_ptr() for owner in owners}) == 2
        assert max(owner.nbytes for owner in owners) == chunks.CHUNK_BYTES


@pytest.fixture(params=["on the device", "on the host"])
def later(request, device, monkeypatch):
    """Queues `tensor.add_(1)` on another stream, where it stays pending for a while."""
    # Where digests are taken. Those of pinned memory and of other accelerators are on the host.
    monkeypatch.setattr(gpu, "handles", lambda _: request.param == "on the device")
    if device == "cpu":
        pending = {}

        def wait_for(tensors):
            for tensor in tensors:
                if (queued := pending.pop(tensor.data_ptr(), None)) is not None:
                    queued.add_(1)

        monkeypatch.setattr(streams, "wait_for", wait_for)
        return lambda tensor: pending.update({tensor.data_ptr(): tensor})

    def queue(tensor):
        busy = torch.zeros(8192, 8192, device=device)
        tensor.clone().add_(1)  # loading a kernel for its first use may wait for the device
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(30):
                torch.mm(busy, busy)
            tensor.add_(1)
        busy.record_stream(stream)
        assert not stream.query()

    return queue


def test_digests_wait_for_work_on_other_streams(device, later):
    tensor = torch.zeros(1000, device=device)
    later(tensor)
    assert digest(tensor) == expected(torch.ones(1000))
    later(tensor)
    assert not diff([tensor], [torch.full([1000], 2.0)])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("side", ["source", "target"])
def test_transfers_wait_for_work_on_other_streams(device, later, way, side):
    source, target = (torch.full([1000], value, device=device) for value in (10.0, 20.0))
    later(source if side == "source" else target)
    TRANSPORTS[way]([source], [target])
    assert target.unique().tolist() == [11 if side == "source" else 10]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_quantized_tensor_is_waited_for_before_its_parts_are_copied(monkeypatch):
    old, new = (
        torch.quantize_per_tensor(torch.full([2], x), 1, 0, torch.qint8) for x in (0.0, 5.0)
    )
    monkeypatch.setattr(streams, "wait_for", lambda found: [tensor.copy_(new) for tensor in found])
    assert scan([old])["[0].int_repr"].tolist() == [5, 5]


def test_pinned_memory_and_other_accelerators_are_waited_for(monkeypatch):
    waited, pinned, xpu = [], torch.zeros(1), torch.device("xpu", 1)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is pinned)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda i: i == 2, raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    for module in torch.cuda, torch.accelerator:
        monkeypatch.setattr(module, "synchronize", waited.append)
    streams.wait_for([torch.zeros(1), torch.zeros(1, device="meta")])
    assert not waited
    streams.wait_for([pinned, torch.zeros(1)])
    streams.wait_for([SimpleNamespace(is_cpu=False, device=xpu)])
    assert waited == [torch.device("cuda", 2), xpu]


@pytest.mark.gpus(1)
@pytest.mark.parametrize("way", WAYS)
def test_transfers_wait_for_a_copy_that_is_on_its_way_to_the_host(way):
    source, target = torch.zeros(1000).pin_memory(), torch.zeros(1000)
    ones, busy = torch.ones(1000, device="cuda"), torch.zeros(8192, 8192, device="cuda")
    for _ in range(30):
        torch.mm(busy, busy)
    source.copy_(ones, non_blocking=True)
    assert not torch.cuda.current_stream().query()
    TRANSPORTS[way]([source], [target])
    assert target.unique().tolist() == [1]


@pytest.mark.gpus(2)
@pytest.mark.parametrize("way", WAYS)
def test_a_gpu_that_is_not_the_current_one(way):
    target = model(2, "cuda:1")
    TRANSPORTS[way](model(1, "cuda:0"), target)
    assert_equal(target, model(1, "cpu"))
    assert gpu.kernel_for(target[0].device)
    assert torch.cuda.current_device() == 0
