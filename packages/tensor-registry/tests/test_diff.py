import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from tensor_registry import RegistryError, diff, save, scan

from .places import COPIED, build


@pytest.fixture(params=["model", "registry", "file"])
def side(request, tmp_path):
    def saved(model):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save(model, path)
        return path

    return {"model": lambda model: model, "registry": scan, "file": saved}[request.param]


def test_the_figures_are_numpys(side):
    a = torch.randn(300, 1000, generator=torch.Generator().manual_seed(0))
    b = a.T.contiguous().T
    b[::7, ::3] *= 1.01
    found = diff(side({"w": a, "same": a + 1}), {"w": b, "same": a + 1})
    x, y = a.double().numpy(), b.double().numpy()
    assert list(found) == ["['w']"]
    row = found["['w']"]
    assert (row.changed, row.elements, row.largest) == ((x != y).sum(), x.size, abs(x - y).max())
    assert row.relative == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(y))


def test_every_kind_of_difference(side):
    t = torch.tensor([1.0, 0.0, math.inf, math.nan])
    a = {"dtype": t, "zero": t, "nan": t, "shape": t, "gone": t, "scale": 0.5, "id": 1, "on": True}
    b = {
        "dtype": t.half(),
        "zero": t * torch.tensor([1, -1, 1, 1]),
        "nan": t.nan_to_num(0, math.inf),
    }
    b |= {"shape": t[1:], "scale": 2, "id": 2, "on": False, "name": "b"}
    found = {path[2:-2]: row for path, row in diff(side(a), side(b)).items()}
    assert math.isnan(found.pop("nan").largest)
    assert {path: (row.kind, row.largest, row.changed) for path, row in found.items()} == {
        "dtype": ("structure", 0, 0),
        "zero": ("values", 0, 1),
        "shape": ("structure", None, None),
        "gone": ("structure", None, None),
        "scale": ("float", 1.5, None),
        **dict.fromkeys(["id", "on", "name"], ("scalar", None, None)),
    }
    assert str(found["name"]) == "nothing against 'b'"


@pytest.mark.parametrize("name", COPIED)
def test_it_sees_state_wherever_it_is(name):
    a, same, other = (build(COPIED[name], seed)[0] for seed in (1, 1, 2))
    assert all(row.kind == "scalar" for row in diff(a, same).values())  # ids may differ
    found = [row for row in diff(a, other).values() if row.kind != "scalar"]
    assert found
    assert all(row.kind == "float" or row.changed for row in found)


def test_a_manifest_remembers_what_the_model_was():
    model = nn.Linear(2, 2)
    before = scan(model).manifest()
    model.bias.data += 1
    assert {path: row.largest for path, row in diff(before, model).items()} == {"bias": None}
    assert not diff(before, model, exclude="bi*")


def test_a_model_beside_an_ordinary_checkpoint(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Dropout())
    model[1].weight = model[0].weight
    save_model(model, tmp_path / "model.safetensors")
    assert not diff(model, tmp_path)
    assert not diff(tmp_path, model.state_dict())
    model.hidden = torch.ones(1)
    assert str(diff(tmp_path, model)["hidden"]) == "nothing against float32[1]"


def test_a_packed_dtype_is_counted_and_not_measured(tmp_path):
    a, b = (torch.tensor([1, n], dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for n in (1, 2))
    save_file({"w": a}, tmp_path / "a.safetensors")
    model = nn.Module()
    model.w = b
    assert str(diff(tmp_path, model)["w"]) == "1 of 2 elements differ"


def test_a_corrupt_file_is_not_judged_by_its_manifest(tmp_path):
    model, path = [torch.ones(4)], tmp_path / "model.safetensors"
    save(model, path)
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(RegistryError, match="corrupt"):
        diff(model, path)
