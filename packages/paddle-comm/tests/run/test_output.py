"""The ranks' output arrives whole, and as it is written."""

import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from .conftest import finish, state_of, wait_until

pytestmark = pytest.mark.slow


def test_much_output_on_both_streams_keeps_its_lines(launcher):
    program = """
    for index in range(3000):
        print(rank, index, "x" * 100)
        print(rank, index, "y" * 100, file=sys.stderr)
    """
    done = launcher.run(program, "-n3")
    for text, letter in (done.stdout, "x"), (done.stderr, "y"):
        lines = sorted(text.splitlines(), key=lambda line: line[0])
        assert lines == [f"{r} {index} {letter * 100}" for r in range(3) for index in range(3000)]


def test_bytes_pass_unchanged(launcher):
    program = "if rank == 1: sys.stdout.buffer.write(bytes(range(256)) * 9000 + bytes(3_000_000))"
    assert launcher.run(program, text=False).stdout == bytes(range(256)) * 9000 + bytes(3_000_000)


def test_lines_prompts_and_progress_bars_show_while_the_ranks_run(launcher, tmp_path):
    steps = [
        (0, "first\n", b"[rank 0] first\n"),
        (0, "name? ", b"[rank 0] name? "),
        (0, "more", b"more"),
        (1, "other\nline\n", b"\n[rank 1] other\n[rank 1] line\n"),
        (0, "\r10%", b"\r[rank 0] 10%"),
        (1, "\r20%", b"\r[rank 1] 20%"),
        (0, "end\r\n", b"\n[rank 0] end\r\n"),
    ]
    program = f"""
    for index, (writer, text, _) in enumerate({steps}):
        wait_for(f"step{{index}}")
        if rank == writer:
            print(text, end="", flush=not text.endswith("\\n"))
    wait_for("end")
    """
    process = launcher.start(program, "--label", text=False)
    for index, (_, _, shown) in enumerate(steps):
        (tmp_path / f"step{index}").touch()
        assert process.stdout.read(len(shown)) == shown
    (tmp_path / "end").touch()
    assert process.wait() == 0


def test_one_destination_keeps_the_order_of_both_streams_and_ends_with_the_cause(launcher):
    program = """
    for index in range(200):
        print(index, file=[sys.stdout, sys.stderr][index % 2])
    print("unfinished", end="")
    sys.exit(3)
    """
    lines = launcher.run(program, "-n1", stderr=subprocess.STDOUT).stdout.splitlines()
    assert lines[:-1] == [*map(str, range(200)), "unfinished"]
    assert lines[-1] == "paddle-comm run: rank 0 failed first, and exited with status 3."


def test_last_lines_with_no_newline_stay_apart(launcher):
    done = launcher.run("print('last', end='')", "-n3")
    assert Counter(done.stdout.split("\n")) == {"last": 3}


FLOOD = """
announce(f"rank{rank}")
while True:
    print("x" * 1000)
"""


def test_a_closed_pipe_ends_the_job_quietly(launcher):
    process = launcher.start(FLOOD)
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")


@pytest.mark.parametrize("program", [FLOOD, "print(1)"], ids=["endless", "short"])
def test_a_full_disk_is_a_failure(launcher, program):
    with Path("/dev/full").open("w") as full:
        done = launcher.run(program, stdout=full)
    assert done.returncode == 2
    assert "cannot write to standard output: No space left on device" in done.stderr


def test_a_stalled_reader_does_not_keep_a_signal_from_ending_the_job(launcher):
    process = launcher.start(FLOOD, "--grace=0")
    pids = launcher.pids("rank0", "rank1")
    wait_until(lambda: [state_of(pid) for pid in pids] == ["S", "S"])
    process.terminate()
    assert process.wait() == -signal.SIGTERM


def test_it_runs_with_its_streams_closed(launcher):
    process = launcher.start("print(rank); sys.exit(5)", preexec_fn=lambda: os.closerange(0, 3))
    assert finish(process).returncode == 5
