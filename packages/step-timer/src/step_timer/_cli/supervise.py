"""The work of `run`: it records the job, says when it hangs, and reports on it at its end."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from step_timer import _auto
from step_timer._cli import launch, shell
from step_timer._errors import LogError
from step_timer._events import log_format
from step_timer._events.flops import Flops
from step_timer._events.settings import OWNER_VARIABLE, Settings, new_job
from step_timer._runs import hangs, job_file, selection
from step_timer._runs.log_ends import open_log

_CHECK_SECONDS = 1.0
_IDLE_TO_BUSY_RATIO = 20
"""A large folder is read less often, so that the job loses no more than a twentieth of a core."""


def run(command: list[str], words: list[str], folder: Path, flops: Flops, hang_after: float) -> int:
    """Run the command, and return its exit status, or minus the signal that ended it."""
    job, launched, record = new_job(), time.time(), None
    with suppress(OSError):  # the program says so itself, when it cannot write its log
        record = job_file.create(folder, job, words, launched)
    settings = Settings(
        str(folder), flops, launched, job, str(record) if record else None, hang_after
    )
    is_over = threading.Event()
    watcher = threading.Thread(target=_announce_hangs, args=(folder, job, is_over), daemon=True)
    try:
        environment = _auto.environment(settings) | {OWNER_VARIABLE: ""}
        outcome = launch.run(command, environment, watcher.start)
    finally:
        is_over.set()
    if record:
        with suppress(OSError):
            job_file.finish(
                record, outcome.pid, outcome.status, was_signalled=outcome.was_signalled
            )
    if os.environ.get("RANK", "0") == "0":  # a launcher may have started `run` once for each rank
        with suppress(KeyboardInterrupt):
            _report(folder, job)
    return outcome.status


def _announce_hangs(folder: Path, job: str, is_over: threading.Event) -> None:
    announcer, delay = hangs.Announcer(), _CHECK_SECONDS
    # Where a launcher has started `run` once for each rank, one on each host does the telling.
    while os.environ.get("LOCAL_RANK", "0") == "0" and not is_over.wait(delay):
        started = time.thread_time()
        with suppress(LogError, OSError):
            hang = hangs.diagnose(selection.find(folder, job)) if _may_hang(folder, job) else None
            if (message := announcer.message(hang)) and not is_over.is_set():
                shell.echo(f"step-timer: {shell.escape(message)}", err=True)
        delay = max(_CHECK_SECONDS, _IDLE_TO_BUSY_RATIO * (time.thread_time() - started))


def _may_hang(folder: Path, job: str) -> bool:
    """Look only at this host's logs, since every host of a job runs this check."""
    for path in folder.glob(f"*-{job}-*{log_format.SUFFIX}"):
        log = open_log(path)
        is_silent = time.time() - log.end_time > log.hang_after
        if not log.is_closed and (is_silent or (log.stop and not log.stop.is_over)):
            return True
    return False


def _report(folder: Path, job: str) -> None:
    """No failure here may replace the program's exit status."""
    try:
        from step_timer._cli import reports

        reports.print_after_run(folder, job)
    except Exception as error:
        shell.echo(f"step-timer: no report: {shell.escape(error)}", err=True)
