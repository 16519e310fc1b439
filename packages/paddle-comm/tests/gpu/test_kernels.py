"""The CUDA kernels against NumPy, with no framework: on a GPU, and on the emulation of one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow  # The library has to be compiled first.

on_one_gpu = pytest.param("cuda", marks=pytest.mark.gpus(1))
everywhere = pytest.mark.parametrize("run", ["host", on_one_gpu], indirect=True)


@pytest.fixture
def run(request):
    """Run a function of scenarios.py, and return what it printed. Any failure there fails here."""
    library = request.getfixturevalue(f"{request.param}_library")
    machine = f"scenarios.Machine({str(library)!r}, {request.param == 'cuda'})"
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "PYTHONOPTIMIZE": "",  # Optimization would drop the assertions.
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # so that no two ranks' streams share a queue
        "CUDA_LAUNCH_BLOCKING": "0",
    }

    def run(name, *arguments):
        program = f"from tests.gpu import scenarios; scenarios.{name}({machine}, *{arguments})"
        command = [sys.executable, "-c", program]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@everywhere
@pytest.mark.parametrize("size", [2, 3, 8])
def test_every_kernel_gives_the_sum_in_rank_order(run, size):
    run("results", size)


@everywhere
def test_a_row_has_the_same_bits_alone_and_in_a_batch(run):
    run("a_row_alone_and_in_a_batch")


@everywhere
def test_a_captured_graph_is_right_at_each_replay(run):
    run("graphs")


@everywhere
def test_calls_keep_their_order_across_streams(run):
    run("changing_streams")


@everywhere
@pytest.mark.parametrize("how", ["eagerly", "in a replay", "without a trap"])
def test_a_missed_deadline_names_the_rank(run, how):
    said = "paddle-comm: rank 4 found that rank 6 did not join" in run("a_missed_deadline", how)
    assert said == (how != "without a trap")


@everywhere
@pytest.mark.parametrize("difference", ["columns", "dtype", "shots", "order"])
def test_ranks_that_disagree_get_an_error(run, difference):
    run("a_disagreement", difference)


@everywhere
def test_two_replays_at_once_get_an_error(run):
    run("two_replays_at_once")


@everywhere
def test_bad_arguments_are_rejected(run):
    run("bad_arguments")


@everywhere
def test_two_processes_on_one_gpu_connect_by_ipc(run):
    run("processes", (0, 0))


@pytest.mark.gpus(2)
@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_two_gpus_connect_by_ipc(run):
    run("processes", (0, 1))
