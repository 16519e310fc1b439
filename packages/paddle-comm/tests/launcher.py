"""Runs a program under Paddle's own launcher."""

import subprocess
import sys


def launch(folder, ranks, *program):
    """Return the exit status, and each rank's output."""
    launcher = [sys.executable, "-m", "paddle.distributed.launch", f"--nproc_per_node={ranks}"]
    options = ["--host=127.0.0.1", f"--log_dir={folder}"]
    done = subprocess.run([*launcher, *options, *program], cwd=folder, check=False)
    return done.returncode, [(folder / f"workerlog.{rank}").read_text() for rank in range(ranks)]
