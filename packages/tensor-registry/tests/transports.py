"""The ways of copying, each with `copy`'s signature. The source is never told of exclusions."""

import tempfile
from functools import partial
from pathlib import Path

from tensor_registry import copy, load, pull, save, serve


def through_a_file(source, target, **options):
    with tempfile.TemporaryDirectory() as folder:
        save(source, Path(folder, "model.safetensors"))
        load(target, Path(folder, "model.safetensors"), **options)


def through_a_server(source, target, **options):
    with serve(source) as server:
        return pull(target, server.address, **options)


TRANSPORTS = {
    "copy": copy,
    "file": through_a_file,
    "tcp": through_a_server,
    "nixl": partial(through_a_server, transport="nixl"),
}
