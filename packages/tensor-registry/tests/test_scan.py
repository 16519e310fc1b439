import logging
import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tensor_registry import scan

from .places import COPIED, WRAPS, Box, build


def test_registered_tensors_keep_their_state_dict_names():
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.BatchNorm1d(2))))
    model.shortcut = [model[0][0][0]]
    assert list(scan(model)) == list(model.state_dict())


def test_no_code_of_the_model_runs():
    calls = []

    class Watched(dict):
        def __getattribute__(self, name):
            calls.append(name)
            raise RuntimeError(name)

        def __iter__(self):
            calls.append("iter")

        def __len__(self):
            calls.append("len")

    class WatchedTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *_, **__):
            calls.append(function)

    held = Watched(t=torch.Tensor._make_subclass(WatchedTensor, torch.ones(2)))
    assert list(scan([held]).digests()) == ["[0]['t']"]
    assert calls == []


def test_process_wide_objects_are_not_entered(monkeypatch):
    module, logger = types.ModuleType("somewhere"), logging.getLogger("somewhere")
    module.t = logger.t = torch.ones(1)
    monkeypatch.setitem(sys.modules, "somewhere", module)
    assert not scan([module, vars(module), logger, torch.ops.aten.add.Tensor, nn.Linear])


@pytest.mark.slow
def test_depth_has_no_limit():
    node = torch.ones(1)
    for index in range(50_000):
        node = Box(next=node, index=index)
    assert list(scan(node)) == [".".join(["next"] * 50_000)]


def test_paths_that_would_collide_stay_apart():
    held = Box(a=Box(b=torch.ones(1)), **{"a.b": torch.zeros(1)})
    assert {path: t.item() for path, t in scan(held).items()} == {"a.b": 0, "a.b~2": 1}


def test_exclude_takes_brackets_literally_and_closes_every_route():
    shared = Box(t=torch.ones(1))
    held = Box(near=shared, layers=[Box(kv=shared), Box(kv=torch.ones(1), t=torch.ones(1))])
    assert list(scan(held, exclude="layers[*].kv")) == ["layers[1].t"]


def test_fsdps_random_attribute_names_are_made_stable():
    held = Box(**{"__composable_api_state_key_0b6f-11": torch.ones(1)})
    assert list(scan(held)) == ["__composable_api_state_key"]


def test_digests_are_of_the_values_now():
    t = torch.zeros(2)
    registry = scan([t, torch.empty(2, device="meta"), 0.5])
    before = registry.digests()
    t[1] = 1
    assert registry.digests()["[0]"] != before["[0]"]
    assert before["[1]"] is None
    assert registry.floats == {"[2]": 0.5}


@given(st.data())
def test_every_tensor_of_a_random_graph_is_found_once(data):
    planted, holder = [], Box()

    def grow(shape):
        if shape is None:
            planted.append(torch.ones(1))
            return planted[-1]
        wrap, children = shape
        return wrap([*map(grow, children), holder])

    wraps = st.sampled_from([*WRAPS, iter])
    shapes = st.recursive(st.none(), lambda inner: st.tuples(wraps, st.lists(inner, max_size=3)))
    holder.root = grow(data.draw(shapes))
    assert sorted(map(id, scan(holder).values())) == sorted(map(id, planted))


def paths_in(rank, name):
    for _ in range(3 * rank):  # advances the counter that numbers hooks
        nn.Identity().register_forward_hook(print)
    return list(scan(build(COPIED[name], 1)[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", COPIED)
def test_paths_are_the_same_in_every_process(ranks, name):
    """The ranks fork from another interpreter, with its own hash seed and addresses."""
    assert ranks.run(3, paths_in, name) == [paths_in(0, name)] * 3


def test_a_hook_is_named_by_its_position():
    assert "held._forward_hooks[#0].<steering>" in paths_in(1, "forward_hook")
