"""A failure stops the job and names its cause, signals arrive once, and no process is left."""

import os
import signal

import pytest

from .conftest import finish, state_of, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("failure", "status", "ending"),
    [
        ("sys.exit(7)", 7, "exited with status 7."),
        ("os._exit(7)", 7, "exited with status 7."),
        (r"raise ValueError('a\x1b[2J\nb')", 1, r"exited with status 1: ValueError: a\x1b[2J"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL."),
    ],
)
def test_the_failed_rank_is_named_and_the_rest_are_stopped(launcher, failure, status, ending):
    program = f"""
    if rank == 1:
        wait_for("rank0", "rank2")
        {failure}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopped") or 9))
    announce(f"rank{{rank}}")
    wait_for("never")
    """
    done = launcher.run(program, "-n3")
    assert (done.returncode, done.stdout) == (status, "stopped\n" * 2)
    assert done.stderr.splitlines()[-1] == f"paddle-comm run: rank 1 failed first, and {ending}"


def test_a_witness_that_exits_before_the_cause_is_not_blamed(launcher):
    program = """
    from paddle_comm import CommError
    if rank == 0:
        announce("witness")
        wait_for("leaving")
        try:
            raise CommError("rank 1 died")
        except CommError:
            sys.exit(9)
    atexit.register(lambda: (announce("leaving"), wait_for_exit("witness")))
    sys.exit(3)
    """
    done = launcher.run(program)
    assert done.returncode == 3
    assert done.stderr == "paddle-comm run: rank 1 failed first, and exited with status 3.\n"


def test_a_rank_that_left_too_early_is_named_beside_the_witness(launcher):
    program = """
    from paddle_comm import CommError
    announce(f"rank{rank}")
    if rank == 0:
        wait_for_exit("rank1")
        raise CommError("rank 1 died")
    """
    assert launcher.run(program).stderr.splitlines()[-1] == (
        "paddle-comm run: rank 1 died. Rank 0 reported that, and exited with status 1. "
        "Before it, rank 1 had exited with status 0."
    )


def test_ranks_that_will_not_exit_are_killed(launcher):
    program = """
    import threading
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    announce(f"rank{rank}")
    threading.Thread(target=wait_for, args=["never"]).start()
    if rank == 1:
        wait_for("rank0")
        raise KeyError("lost")
    """
    done = launcher.run(program, "--grace=0.1")
    assert done.returncode == 1
    assert done.stderr.endswith("rank 1 failed first, and exited with status 1: KeyError: 'lost'\n")


def test_what_a_rank_survives_is_no_failure(launcher):
    program = """
    from paddle_comm import CommError
    sys.excepthook(CommError, CommError("only shown"), None)
    if os.fork() == 0:
        raise ValueError("in a fork")
    os.wait()
    subprocess.run([sys.executable, "-c", "1 / 0"])
    """
    assert launcher.run(program, "-n1").returncode == 0


SIGNALS = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"]


def test_each_signal_to_the_process_group_reaches_each_rank_once(launcher, tmp_path):
    program = f"""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for name in {SIGNALS}:
        signal.signal(getattr(signal, name), lambda *_: None)
    announce(f"rank{{rank}}")
    while (name := signal.Signals(os.read(reader, 1)[0]).name) != "SIGUSR2":
        print(name)
    """
    process = launcher.start(program)
    launcher.pids("rank0", "rank1")
    for name in SIGNALS[:-1]:
        os.killpg(process.pid, getattr(signal, name))
        assert [process.stdout.readline() for _ in range(2)] == [f"{name}\n"] * 2
    process.send_signal(signal.SIGUSR2)
    assert (process.stdout.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_rank_may_finish_its_checkpoint_after_a_signal_has_ended_another(launcher, number):
    program = """
    def save(number, _):
        print("saving")
        wait_for_exit("rank1")
        time.sleep(0.3)  # for a second signal to show, if there were one
        sys.exit(print("saved"))
    if rank == 0:
        signal.signal(signal.SIGINT, save)
        signal.signal(signal.SIGTERM, save)
    announce(f"rank{rank}")
    wait_for("never")
    """
    process = launcher.start(program)
    launcher.pids("rank0", "rank1")
    process.send_signal(number)
    done = finish(process)
    assert (done.returncode, done.stdout) == (-number, "saving\nsaved\n")
    assert done.stderr.endswith(f"paddle-comm run: {number.name} ended the job.\n")


def test_the_third_ctrl_c_kills(launcher):
    program = """
    signal.signal(signal.SIGINT, lambda *_: os.write(1, b"no\\n"))
    announce("rank")
    wait_for("never")
    """
    process = launcher.start(program, "-n1")
    launcher.pids("rank")
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "no\n"
    process.send_signal(signal.SIGINT)
    assert process.wait() == -signal.SIGINT


def test_ctrl_z_suspends_the_ranks(launcher, tmp_path):
    process = launcher.start("announce(f'rank{rank}'); wait_for('end')")
    pids = [*launcher.pids("rank0", "rank1"), process.pid]
    process.send_signal(signal.SIGTSTP)
    wait_until(lambda: [state_of(pid) for pid in pids] == ["T"] * 3)
    (tmp_path / "end").touch()
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 0


def test_under_nohup_a_hangup_is_ignored(launcher):
    program = "print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)"
    done = launcher.run(program, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    assert done.stdout == "True\n" * 2


@pytest.mark.parametrize("ending", ["success", "failure", "launcher killed"])
def test_no_descendant_is_left_behind(launcher, tmp_path, ending):
    program = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    announce(f"child{rank}", subprocess.Popen(["sleep", "600"]).pid)
    if os.fork() == 0:
        os.setsid()
        announce(f"daemon{rank}", subprocess.Popen(["sleep", "600"], env={}).pid)
        os._exit(0)
    announce(f"rank{rank}")
    wait_for("success" if rank else "end")
    sys.exit(not os.path.exists("success"))
    """
    process = launcher.start(program, "--grace=0.1")
    pids = launcher.pids(*(f"{kind}{r}" for kind in ("rank", "child", "daemon") for r in (0, 1)))
    assert all(map(state_of, pids))
    if ending == "launcher killed":
        os.killpg(process.pid, signal.SIGKILL)
    else:
        (tmp_path / ending).touch()
        (tmp_path / "end").touch()
    status = {"success": 0, "failure": 1, "launcher killed": -signal.SIGKILL}[ending]
    assert finish(process).returncode == status  # The supervisor holds the pipes until it is done.
    assert not any(map(state_of, pids))


def test_the_ranks_do_not_outlive_the_supervisor(launcher):
    program = "announce('supervisor', os.getppid()); announce('rank'); wait_for('never')"
    process = launcher.start(program, "-n1")
    supervisor, rank = launcher.pids("supervisor", "rank")
    os.kill(supervisor, signal.SIGKILL)
    assert finish(process).returncode == 2
    wait_until(lambda: state_of(rank) is None)
