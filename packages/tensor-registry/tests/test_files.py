import concurrent.futures.thread
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import load_file, save_file

from tensor_registry import RegistryError, diff, load, save, scan
from tensor_registry._files import saving

from .mutations import spoiled_bytes
from .stored import FIXTURES, stored_model

SAVED = FIXTURES / "model-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my model.safetensors"


def test_version_1_still_loads():
    model = stored_model(-2)
    load(model, SAVED)
    assert model.weight.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert not diff(model, stored_model())


def test_the_reference_library_reads_it(path):
    dtypes = torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint16
    model = stored_model()
    model.__metadata__ = torch.ones(0, 2)
    model.more = [torch.rand(3, 5).to(dtype).T for dtype in dtypes]
    save(model, path)
    found, live = load_file(path), scan(model)
    assert live.keys() - found.keys() == {"tied", "cache['later']", "__metadata__"}
    for key in live.keys() & found.keys() - {"cache['phase']"}:
        assert (found[key].dtype, found[key].tolist()) == (live[key].dtype, live[key].tolist())
    load(model, path)


@pytest.fixture(scope="module")
def try_loading(tmp_path_factory):
    """Returns whether some bytes load, and checks that the load is exact or changes nothing."""
    path, model = tmp_path_factory.mktemp("spoiled") / "model.safetensors", stored_model(-2)
    before = scan(model).manifest()

    def attempt(data):
        nonlocal model
        path.write_bytes(data)
        try:
            load(model, path)
        except RegistryError:
            assert scan(model).manifest() == before
            return False
        loaded, model = model, stored_model(-2)
        assert not diff(loaded, stored_model())
        return True

    return attempt


@pytest.mark.slow
def test_no_flipped_bit_or_truncation_gets_through(try_loading):
    data = SAVED.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for index in [*range(0, start, 7), *range(start, len(data))]:
        flipped = data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :]
        assert not (try_loading(flipped) and index >= start)
        assert not try_loading(data[:index])


@pytest.mark.slow
@settings(max_examples=200)
@given(data=spoiled_bytes(SAVED.read_bytes()))
def test_a_fuzzed_file_loads_exactly_or_changes_nothing(data, try_loading):
    assert try_loading(data) or data != SAVED.read_bytes()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: save_file({"w": torch.ones(2, 3)}, path), "nothing in the source"),
        (lambda path: path.write_bytes(b"GGUF" + bytes(20)), "GGUF format"),
        (lambda path: path.write_text("version https://git-lfs"), "LFS pointer"),
        (lambda path: path.write_bytes(SAVED.read_bytes()[:-3]), "last 3 bytes are missing"),
        (lambda path: path.mkdir(), "not a file"),
        (os.mkfifo, "not a file"),
        (lambda path: None, "No such file"),
    ],
)
def test_a_foreign_file_is_named(path, make, cause):
    make(path)
    with pytest.raises(RegistryError, match=cause):
        load(stored_model(), path)


def test_a_full_disk_leaves_the_old_file(path):
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(RegistryError, match="cannot write"):
            save([torch.ones(1 << 20)], path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "old")]


def test_a_model_that_changes_meanwhile_is_not_saved(path, monkeypatch):
    model, read = [torch.zeros(2), torch.zeros(2)], saving.read_chunks
    monkeypatch.setattr(saving, "read_chunks", lambda t: (model[1].data.add_(1), read(t))[1])
    with pytest.raises(RegistryError, match=r"changed while(?s:.*)\[1\]"):
        save(model, path)
    assert not list(path.parent.iterdir())


def test_saving_again_keeps_the_link_and_the_mode(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path.name)
    save(stored_model(), link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert not diff(path, stored_model())


def test_saving_while_the_interpreter_exits(path, monkeypatch):
    monkeypatch.setattr(concurrent.futures.thread, "_shutdown", True)
    model = [torch.rand(5 << 20)]
    save(model, path)
    assert not diff(path, model)


@pytest.mark.slow
def test_the_first_use_of_the_package_may_be_at_exit(path):
    """Names are imported lazily, and some imports raise once the interpreter is shutting down."""
    program = (
        "import atexit, sys, torch, tensor_registry\n"
        "model = [torch.ones(5 << 20)]\n"
        "atexit.register(lambda: tensor_registry.save(model, sys.argv[1]))\n"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)
    assert not diff(path, [torch.ones(5 << 20)])
