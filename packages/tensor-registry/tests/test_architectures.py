"""Copies between tiny transformers models and their checkpoints. Logits are the oracle."""

import pytest
import torch

from tensor_registry import copy, diff, load

from .architectures import ARCHITECTURES, IDS, auto_class, logits, serve_traffic, tiny
from .transports import through_a_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::tensor_registry.RegistryWarning"),
    pytest.mark.parametrize("name", ARCHITECTURES),
]


def ties(model):
    firsts = {}
    named = model.named_parameters(remove_duplicate=False)
    return {name: firsts.setdefault(id(parameter), name) for name, parameter in named}


def assert_computes_alike(source, target):
    for ids in IDS, IDS[:, :4], IDS.repeat(1, 2):  # some caches depend on the lengths so far
        assert torch.equal(logits(source, ids), logits(target, ids))


def test_between_fresh_models(name):
    source, target = tiny(name, 1), tiny(name, 2)
    copy(source, target)
    assert_computes_alike(source, target)


def test_from_a_source_that_has_served(name):
    source, target = tiny(name, 1), tiny(name, 2)
    serve_traffic(source)
    through_a_server(source, target)
    assert_computes_alike(source, target)


def test_into_the_meta_device(name):
    source = tiny(name, 1)
    serve_traffic(source)
    with torch.device("meta"):
        target = tiny(name, 2)
    copy(source, target)
    assert ties(target) == ties(source)
    assert_computes_alike(source, target)


def test_against_its_checkpoint(name, tmp_path):
    source, target = tiny(name, 1), tiny(name, 2)
    source.save_pretrained(tmp_path)
    loaded = auto_class(name).from_pretrained(tmp_path)
    load(target, tmp_path)
    assert torch.equal(logits(loaded), logits(target))
    serve_traffic(loaded)
    assert diff(source, tmp_path) == diff(tmp_path, loaded) == {}
    key, largest = max(loaded.named_parameters(), key=lambda item: (item[1].dim(), item[1].numel()))
    largest.data.view(torch.int32).view(-1)[-1] ^= 1
    ((found, row),) = diff(loaded, tmp_path).items()
    assert (ties(loaded)[found], row.changed) == (key, 1)
