import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_registry import Manifest, RegistryError, diff, digest, scan
from tensor_registry._scan.exclusion import Exclusion
from tensor_registry._transfer.plan import Plan, Source
from tensor_registry._transfer.target import Target

from .mutations import spoiled_bytes, spoiled_json
from .places import Box
from .stored import FIXTURES, stored_model

MODEL = stored_model()
TEXT = scan(MODEL).manifest().to_json()


def test_what_it_records():
    model, manifest = stored_model(), json.loads(TEXT)
    assert manifest["version"] == 1
    assert manifest["tensors"]["column"] == {
        "dtype": "float32",
        "shape": [2],
        "strides": [3],
        "digest": digest(model.column),
        "overlap": [0, 4],
    }
    assert manifest["tensors"]["tied"]["alias_of"] == "weight"
    assert manifest["aliases"] == {"again": "cache"}
    assert list(manifest["floats"].values()) == [0.1, "float32 0.1", "float inf"]
    assert manifest["scalars"].items() >= {"step": 7, "name": "é", "training": True}.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_survives_json(encoding):
    assert Manifest.from_json(TEXT.encode(encoding)) == scan(stored_model()).manifest()


def test_version_1_still_opens():
    assert not diff(FIXTURES / "manifest-v1.json", stored_model())


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(RegistryError, match=r"version 2.*Upgrade"):
        Manifest.from_json('{"format": "tensor-registry manifest", "version": 2, "tensors": 0}')


def test_awkward_scalars_are_kept_short_and_apart():
    a, b = ([10**5000 + n, "x" * 10**6 + str(n), f"\udc80{n}"] for n in (1, 2))
    assert len(scan(a).manifest().to_json()) < 1000
    assert list(diff(a, b)) == ["[0]", "[1]", "[2]"]


@pytest.mark.slow
def test_scalars_never_make_a_manifest_large():
    node = torch.ones(1)
    for index in range(20_000):  # their paths would take a gigabyte
        node = Box(next=node, index=index)
    manifest = scan(node).manifest()
    assert not manifest.has_all_scalars
    assert len(manifest.to_json()) < 5 << 20


@pytest.mark.slow
@settings(max_examples=600)
@given(spoiled_json(json.loads(TEXT)).map(json.dumps) | spoiled_bytes(TEXT.encode()) | st.binary())
def test_fuzzed_input_is_usable_or_refused(text):
    try:
        manifest = Manifest.from_json(text)
        assert Manifest.from_json(manifest.to_json()) == manifest
        diff(manifest, MODEL)
        source = Source(manifest, lambda paths: dict.fromkeys(paths, ""))
        Plan(Target(stored_model(), Exclusion()), source, strict=True)
    except RegistryError:
        pass
