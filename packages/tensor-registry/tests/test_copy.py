import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

from tensor_registry import RegistryError, _copy, copy, diff, scan
from tensor_registry._tensors.memory import View

from .places import COPIED, REFUSED, Box, build


def addresses(model):
    return {path: t.data_ptr() for path, t in scan(model).items() if not t.is_mkldnn}


@pytest.mark.parametrize("name", COPIED)
def test_the_target_becomes_equal_in_place(name, transfer):
    (source, read_source), (target, read_target) = (build(COPIED[name], seed) for seed in (1, 2))
    expected, before = read_source(), addresses(target)
    assert read_target().tolist() != expected.tolist()
    transfer(source, target)
    assert read_target().tolist() == read_source().tolist() == expected.tolist()
    assert addresses(target) == before


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_copied_is_named_and_nothing_changes(name, transfer):
    builder, path = REFUSED[name]
    (source, _), (target, read_target) = (build(builder, seed) for seed in (1, 2))
    source.first, target.first = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))
    before = read_target()
    with pytest.raises(RegistryError, match="was not changed") as refusal:
        transfer(source, target)
    assert path in refusal.value.problems
    assert path in str(refusal.value)
    assert torch.equal(read_target(), before)
    assert target.first.item() == 0


def test_state_that_cannot_be_written_may_be_equal(transfer):
    builder, _ = REFUSED["packed_quantized_linear"]
    source, target = (build(builder, 1)[0] for _ in range(2))
    source.t, target.t = torch.ones(1), torch.zeros(1)
    transfer(source, target)
    assert target.t.item() == 1


layouts = st.tuples(st.integers(0, 8), st.integers(0, 6), st.integers(0, 6))


@given(st.lists(st.tuples(layouts, layouts), min_size=1, max_size=3), st.booleans())
def test_any_views_are_copied_exactly_or_refused_untouched(pairs, one_arena):
    """The oracle is the assignment of arena cells that the copy asks for."""
    arena = torch.arange(80.0)
    source_at, target_at = 0, 0 if one_arena else 40

    def view(start, layout):
        return arena.as_strided((2, 3), layout[1:], start + layout[0])

    source = [view(source_at, layout) for layout, _ in pairs]
    target = [view(target_at, layout) for _, layout in pairs]
    demands = {
        (int(cell), value)
        for place, values in [*zip(target, source, strict=True), *((s, s) for s in source)]
        for cell, value in zip(place.flatten().tolist(), values.flatten().tolist(), strict=True)
    }
    expected = np.arange(80.0)
    if len(dict(demands)) == len(demands):
        expected[list(dict(demands))] = list(dict(demands).values())
        copy(source, target)
    else:
        with pytest.raises(RegistryError, match="was not changed"):
            copy(source, target)
    assert arena.tolist() == expected.tolist()


def test_every_bit_of_a_float_is_copied(transfer):
    bits = torch.tensor([[0x7F800001, -0x80000000], [0x7FC12345, 1]], dtype=torch.int32)
    source, target = [bits.view(torch.float32), -0.0], [torch.zeros(2, 2).T, 0.0]
    transfer(source, target)
    assert torch.equal(target[0].view(torch.int32), bits)
    assert repr(target[1]) == "-0.0"


def test_integers_flags_and_strings_are_left_alone(transfer):
    target = {"t": torch.zeros(1), "id": 2, "warm": False, "path": "b", "extra": 7}
    transfer({"t": torch.ones(1), "id": 1, "warm": True, "path": "a"}, target)
    assert target == {"t": 1, "id": 2, "warm": False, "path": "b", "extra": 7}


def test_excluded_state_is_left_alone(transfer):
    source = {"t": torch.ones(1), "kv": [torch.ones(3)]}
    target = {"t": torch.zeros(1), "kv": [torch.zeros(5)]}
    transfer(source, target, exclude=iter(["['kv']"]))
    assert (target["t"].item(), target["kv"][0].sum()) == (1, 0)


def test_an_excluded_layer_is_not_reached_by_another_route(transfer):
    source, target = (
        torch.compile(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), backend="eager")
        for _ in "ab"
    )
    before = target._orig_mod[1].weight.clone()
    transfer(source, target, exclude="_orig_mod.1")
    assert torch.equal(target._orig_mod[0].weight, source._orig_mod[0].weight)
    assert torch.equal(target._orig_mod[1].weight, before)


def test_a_wrapper_on_one_side_is_pointed_out(transfer):
    plain, wrapped = nn.Linear(2, 2), Box(module=nn.Linear(2, 2))
    with pytest.raises(RegistryError, match="source is wrapped: pass its module "):
        transfer(wrapped, plain)
    with pytest.raises(RegistryError, match="target is wrapped"):
        transfer(plain, wrapped)


def test_a_write_into_excluded_memory_is_refused(transfer):
    source, target = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in "ab")
    target[1].weight, target[1].owner = target[0].weight, [target]
    with pytest.raises(RegistryError) as refusal:
        transfer(source, target, exclude="1")
    assert set(refusal.value.problems) == {"0.weight", "1.weight (excluded)"}


def with_an_optimizer():
    model = nn.Linear(2, 2)
    return Box(model=model, extra=torch.optim.Adam(model.parameters()))


def with_a_reference_back():
    layer = Box(t=torch.rand(2))
    return Box(model=layer, extra=Box(owner=layer, t=torch.rand(2)))


def reached_first_through_it():
    inner = Box(t=torch.rand(2), scale=torch.rand(1).item())
    shared = Box(t=torch.rand(2), inner=[[inner]])
    return Box(extra=Box(shared=shared, inner=inner), model=[[shared, shared]])


@pytest.mark.parametrize("pattern", ["extra", "ext*"])
@pytest.mark.parametrize(
    "make", [with_an_optimizer, with_a_reference_back, reached_first_through_it]
)
def test_what_an_excluded_object_only_refers_to_is_kept(make, pattern, transfer):
    source, target = make(), make()
    stale = diff(source, target, exclude=pattern)
    assert stale
    assert diff(scan(source), scan(target), exclude=pattern) == stale
    transfer(source, target, exclude=pattern)
    assert not diff(source.model, target.model)


def parameter_with_a_scale(scale):
    weight = nn.Parameter(torch.ones(1))
    weight.scale = torch.tensor(scale)
    return weight


@pytest.mark.parametrize("make", [parameter_with_a_scale, lambda scale: Box(scale=scale)])
def test_a_holder_that_is_repeated_differently_is_refused(make, transfer):
    source, target = ([make(1.0), make(2.0)] for _ in "ab")
    source.append(source[0])
    target.append(target[1])
    assert list(diff(source, target)) == ["[2]"]
    with pytest.raises(RegistryError, match=r"\[2\]: the object at"):
        transfer(source, target)


def test_one_variable_cannot_take_two_floats(transfer):
    def readers(scale):
        return [lambda: scale, lambda: scale]

    target = readers(1.0)
    with pytest.raises(RegistryError, match="one variable"):
        transfer([readers(1.0)[0], readers(2.0)[0]], target)
    transfer(readers(3.0), target)
    assert target[1]() == 3


def test_a_resumed_optimizer_fits_one_that_was_not(transfer):
    source, target = with_an_optimizer(), with_an_optimizer()
    source.extra.param_groups[0]["betas"] = tuple(map(float, ["0.9", "0.999"]))
    transfer(source, target)
    assert not diff(source, target)


def test_raw_memory_is_copied_and_bytes_are_compared(transfer):
    source, target = (
        [bytearray([n]), torch.full([3], n).untyped_storage(), bytes([n])] for n in (1, 2)
    )
    transfer(source, target)
    assert (target[0], target[1].tolist()) == (source[0], source[1].tolist())
    assert {path: row.kind for path, row in diff(source, target).items()} == {"[2]": "scalar"}


def test_ties_may_differ_where_the_values_allow(transfer):
    t = torch.rand(3)
    untied, tied = [torch.zeros(3), torch.zeros(3)], [torch.zeros(3)] * 2
    transfer([t, t], untied)
    transfer([t, t.clone()], tied)
    assert [x.tolist() for x in untied + tied] == [t.tolist()] * 4


def test_numbers_of_every_type_keep_it(transfer):
    source = [float("nan"), -np.inf, 1e-320, 1 - 2j, np.float32(0.1), np.float16(3), 2]
    source += [np.complex64(0.1j), np.longdouble(1) / 3]
    target = [0.5] * len(source)
    transfer(source, target)
    assert repr(target) == repr(source)


@pytest.mark.slow
def test_thousands_of_columns_are_not_compared_in_pairs(transfer, monkeypatch):
    monkeypatch.delattr(View, "may_overlap")
    source, target = torch.rand(1000, 3), torch.zeros(3, 1000)
    transfer([row.clone() for row in source], list(target.T))
    assert torch.equal(target.T, source)


def test_tensors_of_many_chunks(transfer):
    source = [torch.randn(3, 700, 500), torch.randn(1100, 1000).T, torch.randn(1300, 1000)]
    target = [
        torch.zeros(500, 700, 3).permute(2, 1, 0),
        *map(torch.zeros, [(1000, 1100), (1300, 1000)]),
    ]
    transfer(source, target)
    assert all(map(torch.equal, source, target))


def test_the_sources_floats_are_never_written():
    shared = {"scale": 1.0}
    with pytest.raises(RegistryError, match="the source holds that same float"):
        copy([{"scale": 2.0}, shared], [shared, {"scale": 5.0}])
    assert shared == {"scale": 1.0}


def test_a_pending_backward_pass_notices_the_copy(transfer):
    target = nn.Linear(2, 2)
    loss = target(torch.ones(2, requires_grad=True)).sum()
    transfer(nn.Linear(2, 2), target)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_write_that_does_not_land_is_caught_by_the_digest(monkeypatch):
    monkeypatch.setattr(_copy, "copy_bits", lambda place, value: place[:-1].copy_(value[:-1]))
    with pytest.raises(RegistryError, match=r"incomplete(?s:.*)\[0\]: its digest"):
        copy([torch.ones(4)], [torch.zeros(4)])


def test_dtensors_copy_only_between_equal_placements():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        source, target, other = (
            [DTensor.from_local(torch.randn(4, 4), mesh, [placement])]
            for placement in (Shard(0), Shard(0), Replicate())
        )
        assert len(scan(source)) == 1
        copy(source, target)
        assert torch.equal(target[0].to_local(), source[0].to_local())
        with pytest.raises(RegistryError, match=r"Shard.*Replicate"):
            copy(source, other)
    finally:
        dist.destroy_process_group()
