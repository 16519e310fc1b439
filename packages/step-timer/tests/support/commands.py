"""Runs the `step-timer` command, in this process or in one of its own."""

import json
import os
import subprocess
import sys

from typer.testing import CliRunner

from step_timer._cli import app

STEP_TIMER = [sys.executable, "-m", "step_timer"]


def invoke(*arguments, status=0):
    """Run it in this process. Return the parsed result of `--json`, or else all the output."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def command(*arguments, cwd=None, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **environment):
    return subprocess.run(
        [*STEP_TIMER, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=cwd,
        stdout=stdout,
        stderr=stderr,
        text=True,
        check=False,
    )
