"""Objects that release 0.1.0 pickled still load and work. Never write the fixture again."""

import pickle

import numpy as np
import pytest
import torch

import tensor_registry
from tensor_registry import RegistryError, Transfer, diff, scan

from .stored import FIXTURES, stored_model


@pytest.fixture(scope="module")
def old():
    return pickle.loads((FIXTURES / "pickles-v1.pkl").read_bytes())


def test_a_manifest(old):
    assert old["manifest"] == scan(stored_model()).manifest()
    assert not diff(old["manifest"], stored_model())


def test_results(old):
    assert old["differences"].keys() == diff(stored_model(), stored_model(-2)).keys()
    assert str(old["differences"]["weight"]).startswith("6 of 6 elements differ")
    assert old["transfer"] == Transfer(tensors=6, bytes=90, skipped=0, seconds=0.5)


def test_errors(old):
    assert old["error"].problems == {"[0]": "float32[1] in the source, float32[2] in the target"}
    assert str(old["error"]).splitlines()[1].startswith("  [0]: float32[1]")
    assert isinstance(old["damaged"], RegistryError)
    assert "not a safetensors file" in old["damaged"].summary


def test_a_registry(old):
    """Only a scan of plain containers and arrays could be pickled."""
    model = {"w": np.arange(3.0), "layers": [np.ones(2), 0.5], "step": 7}
    model |= {"hooks": {3: np.ones(1)}, "names": {1.5}}
    assert old["registry"].manifest() == scan(model).manifest()


def test_a_backend(old):
    assert old["backend"].is_accel_tensor(torch.ones(1))


def test_references_to_exported_names(old):
    assert len(old["exports"]) == 17
    assert old["exports"] == {name: getattr(tensor_registry, name) for name in old["exports"]}


def test_lazy_names_are_listed_and_others_are_missing():
    assert set(tensor_registry.__all__) <= set(dir(tensor_registry))
    assert not hasattr(tensor_registry, "no_such_name")
