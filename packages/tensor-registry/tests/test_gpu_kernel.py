"""The Triton kernel, its check on first use, and digests without it."""

import logging
import sys
from functools import partial

import pytest
import torch
from awscrt.checksums import crc64nvme

from tensor_registry import _checksum, digest, scan
from tensor_registry._checksum import gpu, triton_kernel
from tensor_registry._checksum.crc import tensor_crc
from tensor_registry._tensors import chunks

from .gpus import IS_SIMULATED, contexts, expected, noise
from .ranks import in_a_new_process

pytestmark = pytest.mark.gpus(1)

BLOCK = 64 * 165 * 4  # the bytes in 64 of the kernel's narrowest rows


def scale_to_the_device(patch):
    """Return a size that the kernel takes. A simulated GPU interprets it, so all sizes shrink."""
    if not IS_SIMULATED:
        return 2048 * BLOCK
    sizes = {"SHORT": BLOCK + 3, "CHUNK": BLOCK, "SAMPLE": BLOCK + 7, "SCRATCH": 3 * BLOCK // 2}
    for name, size in sizes.items():
        patch.setattr(gpu, f"{name}_BYTES", size)
    return 2 * BLOCK


@pytest.fixture
def unit(monkeypatch):
    gpu._checked_kernel.cache_clear()
    yield scale_to_the_device(monkeypatch)
    gpu._checked_kernel.cache_clear()


@pytest.fixture
def unchecked_kernel(unit, monkeypatch):
    """Skips the self-check, for tests that check the value themselves."""
    monkeypatch.setattr(
        gpu, "kernel_for", lambda _: partial(triton_kernel.shorten, limit=gpu.SHORT_BYTES)
    )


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
def test_a_digest_is_the_cpus_and_few_bytes_reach_the_host(unit, downloads, units, extra):
    data = noise(units * unit + extra)
    assert digest(data) == expected(data)
    assert sum(downloads) <= gpu.SHORT_BYTES


@unchecked
def test_several_passes_and_programs():
    data = noise(32 * BLOCK + 5)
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


@unchecked
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_dtype_and_strides(unit, downloads, layout):
    """Small tensors on both sides check that each CRC of a batch goes to its own tensor."""
    tensors = [noise(3), LAYOUTS[layout](noise(unit)), noise(5)]
    assert list(scan(tensors).digests().values()) == list(map(expected, tensors))
    assert sum(downloads) < tensors[1].nbytes


@unchecked
def test_the_kernel_reads_only_whole_words(unit, monkeypatch):
    """A GPU faults on any other address. Foreign memory may start at one, with no offset."""
    addresses, shorten = [], triton_kernel.shorten

    def watched(data, limit):
        addresses.append(data.data_ptr())
        return shorten(data, limit)

    monkeypatch.setattr(triton_kernel, "shorten", watched)
    data = torch.from_dlpack(torch.to_dlpack(noise(unit)[1:]))
    assert digest(data) == expected(data)
    assert {address % 4 for address in addresses} == {0}


@unchecked
def test_a_tensor_of_several_launches(unit, downloads, monkeypatch):
    monkeypatch.setattr(gpu, "SPAN_BYTES", unit)
    data = noise(2 * unit + 3)
    assert digest(data) == expected(data)
    assert len(downloads) == 3


def test_a_crc_is_continued():
    data = noise(90)
    assert f"{tensor_crc(data[7:], tensor_crc(data[:7])):016x}" == expected(data)


@pytest.mark.hardware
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
def test_without_the_kernel_it_warns_once_and_stages(unit, downloads, fault, monkeypatch, caplog):
    cause, data = fault(monkeypatch), noise(unit)
    assert digest(data) == digest(data) == expected(data)
    (warning,) = (record for record in caplog.records if record.name == "tensor_registry")
    assert warning.levelno == logging.WARNING
    assert cause in warning.getMessage()
    assert sum(downloads) == 2 * unit
    assert max(downloads) <= gpu.CHUNK_BYTES


def test_with_no_memory_for_the_kernel_it_stages_for_now(unit, downloads, monkeypatch):
    def fail(data, limit):
        raise torch.OutOfMemoryError

    data = noise(unit)
    with monkeypatch.context() as patch:
        patch.setattr(triton_kernel, "shorten", fail)
        assert digest(data) == expected(data)
    assert sum(downloads) == unit
    assert gpu.kernel_for(data.device)


def digest_on_the_second_gpu():
    data = noise(scale_to_the_device(pytest.MonkeyPatch()), "cuda:1")
    assert digest(data) == expected(data)
    assert gpu.kernel_for(data.device)
    assert (torch.cuda.current_device(), contexts()) == (0, [1])


@pytest.mark.gpus(2)
def test_the_kernel_runs_on_the_tensors_gpu_and_touches_no_other():
    in_a_new_process(digest_on_the_second_gpu)


@pytest.mark.simulated
def test_the_check_and_a_digest_launch_the_compiled_kernel(unit):
    from toolkit_testing.simulated_gpu.triton_driver import launches

    launches.clear()
    digest(noise(unit, "cuda:2"))
    assert launches == [("fold", 2, (2, 1, 1), None)] * 2
