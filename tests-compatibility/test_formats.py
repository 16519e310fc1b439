"""Today's code reads from each stored format just what the release that wrote it does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import formats
import pytest

SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}


def run(*arguments, **settings):
    command = sys.executable, formats.__file__, *arguments
    output = subprocess.check_output(command, env=os.environ | SETTINGS | settings)
    return json.loads(output.splitlines()[-1], parse_float=lambda text: f"{float(text):.10g}")


@pytest.mark.parametrize("name", [function.__name__ for function in formats.FORMATS])
def test_it_opens_whole(name, released_site, tmp_path):
    released = run(name, "write", tmp_path, PYTHONPATH=str(released_site))
    today = run(name, "read", tmp_path)
    assert Path(released["source"]).is_relative_to(released_site)
    assert not Path(today["source"]).is_relative_to(released_site)
    assert today["read"] == released["read"]
