"""The launcher's own process, which only hands its signals to the supervisor.

The supervisor is a second process, in a session of its own. A signal to the launcher's process
group therefore reaches each rank once, and after a SIGKILL the supervisor is left to clean up.
"""

import json
import os
import signal
import traceback
from contextlib import suppress
from typing import NoReturn

from paddle_comm._launcher import processes
from paddle_comm._launcher.job import Job, Outcome
from paddle_comm._launcher.supervisor import FORWARDED, Supervisor


def launch(job: Job) -> Outcome:
    """Run the job, and return once every process of it has ended. Call it on the main thread."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # No pipe may pass for a closed stream.
        os.set_inheritable(spare, True)
    os.close(spare)

    signals = processes.signal_pipe()
    # What is ignored, as under nohup, stays so in the ranks.
    handled = [number for number in FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, _on_signal) for number in handled}
    reader, writer = os.pipe()
    try:
        if (pid := os.fork()) == 0:
            _supervise(job, signals, writer)
        os.close(writer)
        with os.fdopen(reader) as pipe:
            reply = pipe.read()
        with suppress(ChildProcessError):  # SIGCHLD is ignored.
            os.waitpid(pid, 0)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        os.close(signal.set_wakeup_fd(-1))
        os.close(signals)
    return Outcome(*json.loads(reply)) if reply else Outcome(2, "the ranks' supervisor died.")


def _on_signal(number: int, _: object) -> None:
    """Python has already written the number to the supervisor's pipe."""
    if number == signal.SIGTSTP:
        os.kill(os.getpid(), signal.SIGSTOP)


def _supervise(job: Job, signals: int, reply: int) -> NoReturn:
    try:
        os.setsid()
        os.close(signal.set_wakeup_fd(-1))
        try:
            outcome = Supervisor(job, signals).run()
        except OSError as error:
            outcome = Outcome(2, f"cannot run the ranks: {error}.")
        with suppress(BrokenPipeError):
            os.write(reply, json.dumps(outcome).encode())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
