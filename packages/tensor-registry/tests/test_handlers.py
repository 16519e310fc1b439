import pytest
import torch

from tensor_registry import RegistryError, register_handler, scan
from tensor_registry._scan import handlers

from .places import Box


@pytest.fixture(autouse=True)
def _no_handlers_leak(monkeypatch):
    monkeypatch.setattr(handlers, "_HANDLERS", {})


def test_a_generator_continues_where_the_source_would(transfer):
    register_handler(torch.Generator, torch.Generator.get_state, torch.Generator.set_state)
    source, target = (Box(noise=torch.Generator().manual_seed(seed)) for seed in (1, 2))
    assert list(scan(source)) == ["noise"]
    transfer(source, target)
    assert torch.equal(*(torch.rand(4, generator=box.noise) for box in (source, target)))


class Handle:
    """Its state is in a table of the process, as a C library would keep it."""

    def __init__(self, seed):
        self.index = len(TABLE)
        TABLE.append({"t": torch.full([2], seed), "scale": seed / 2})


class Derived(Handle):
    pass


TABLE = []


def test_live_state_needs_no_writer(transfer):
    register_handler(Handle, lambda handle: TABLE[handle.index])
    source, target = [Derived(1)], [Derived(2)]
    transfer(source, target)
    assert (TABLE[-1]["t"].tolist(), TABLE[-1]["scale"]) == ([1, 1], 0.5)


@pytest.mark.parametrize(
    "read",
    [lambda h: TABLE[h.index]["t"].clone(), lambda h: TABLE[h.index]["scale"]],
    ids=["tensor", "float"],
)
def test_a_copy_that_is_never_written_back_is_caught(transfer, read):
    register_handler(Handle, read)
    with pytest.raises(RegistryError, match=r"incomplete(?s:.*)\[0\]: its handler gave a copy"):
        transfer([Handle(1)], [Handle(2)])


@pytest.mark.parametrize(("read", "cause"), [(lambda h: 1 / 0, "Zero"), (lambda h: h, "same type")])
def test_a_faulty_handler_is_named(read, cause):
    register_handler(Handle, read)
    with pytest.raises(RegistryError, match=rf"held: .*{cause}"):
        scan(Box(held=Handle(1)))


def test_a_handler_is_for_a_class():
    with pytest.raises(RegistryError, match="takes a class"):
        register_handler(torch.Generator(), torch.Generator.get_state)
