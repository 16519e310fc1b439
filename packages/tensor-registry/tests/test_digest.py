import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensor_registry import RegistryError, digest
from tensor_registry._tensors import chunks


def bitwise_crc64_nvme(data):
    value = mask = 2**64 - 1
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ (0x9A6C9329AC4BC9B5 if value & 1 else 0)
    return f"{value ^ mask:016x}"


def test_the_published_check_value():
    assert digest(torch.tensor(list(b"123456789"), dtype=torch.uint8)) == "ae8b14860a799888"


@given(st.data(), st.lists(st.integers(0, 5), max_size=3), st.sampled_from("?bhefdD"))
def test_it_is_the_crc_of_the_row_major_values(data, shape, dtype):
    values = np.asarray(np.random.default_rng(0).integers(0, 100, shape).astype(dtype))
    order = data.draw(st.permutations(range(len(shape))))
    steps = tuple(slice(None, None, data.draw(st.integers(1, 2))) for _ in shape)
    expected = bitwise_crc64_nvme(values.transpose(order)[steps].tobytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_BYTES", data.draw(st.sampled_from([16, 40, 4096])))
        assert digest(torch.from_numpy(values).permute(order)[steps]) == expected


def test_lazy_conjugates_and_negations_count_as_their_values():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert digest(z.conj()) == digest(torch.tensor([1 - 2j, 3 + 4j]))
    assert digest(z.conj().imag) == digest(torch.tensor([-2.0, 4.0]))


def test_the_storage_stays_resizable():
    t = torch.ones(4)
    digest(t)
    assert t.untyped_storage().resizable()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.empty(2, device="meta"), "no data"),
        (torch.eye(2).to_sparse(), "made of others"),
        ([1.0], "not list"),
    ],
)
def test_refusals(value, cause):
    with pytest.raises(RegistryError, match=cause):
        digest(value)
