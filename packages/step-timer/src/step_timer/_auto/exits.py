"""Records the exit status of each child that fails, since only its parent can know it."""

from contextlib import suppress
from functools import partial

from step_timer import _private
from step_timer._auto.import_hooks import when_imported
from step_timer._events.log_writer import append_note


def install(job_file: str) -> None:
    def record(pid: int, status: int) -> None:
        with suppress(OSError):
            append_note(job_file, {"pid": pid, "status": status})

    for module, method in _private.CHILD_REAPERS.items():
        when_imported(module, partial(_private.on_child_failure, method=method, action=record))
