"""Times a torch or Paddle program that knows nothing of it."""

import os
import time
from contextlib import suppress

from step_timer import _private
from step_timer._events.flops import Flops
from step_timer._recorder import Callback, absolute, check_callback, close_all

DEFAULT_FOLDER = "step-timer-logs"
_SETTINGS_VARIABLE = "STEP_TIMER"


def auto(
    out: str | os.PathLike[str] | None = None,
    *,
    callback: Callback | None = None,
    every: int = 50,
    flops_per_step: float | None = None,
    flops_per_token: float | None = None,
    peak_flops: float | None = None,
) -> None:
    """Time the training in this process, and in those that it starts. Call it before training.

    Args:
        out: The folder for the logs. By default that of `step-timer run`, or `step-timer-logs`.

    The other arguments are those of `Recorder`. A later call changes the ones that it gives.
    """
    import json  # these wait until here, so that importing the package stays quick

    from step_timer._auto import instrumentation
    from step_timer._auto.probes import Process
    from step_timer._auto.tracker import Tracker

    check_callback(callback, every)
    flops = Flops.validated(flops_per_step, flops_per_token, peak_flops)
    inherited = json.loads(os.environ.get(_SETTINGS_VARIABLE) or "{}")
    folder = absolute(out or inherited.get("out") or DEFAULT_FOLDER)
    flops = flops.with_defaults(Flops(*inherited.get("flops", ())))
    launched = inherited.get("launched") or time.time() - _process_age()
    os.environ.update(environment(folder, flops, launched))

    def restart() -> None:
        parent = Process.tracker
        is_fresh = not parent.steps  # or else the parent's training is no part of the child's start
        Process.tracker = parent.for_forked_child(started if is_fresh else time.perf_counter())

    if not Process.tracker:
        started = time.perf_counter() - max(time.time() - launched, 0)
        Process.tracker = Tracker(folder, started)
        os.register_at_fork(after_in_child=restart)
        _private.on_hard_exit(close_all)
        instrumentation.install()
    Process.tracker.configure(folder, flops, callback, every)


def environment(out: str | None, flops: Flops, launched: float) -> dict[str, str]:
    """The variables that make every new Python process call `auto`."""
    import json

    boot = os.path.join(os.path.dirname(__file__), "boot")  # noqa: PTH118, PTH120
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != boot]
    return {
        _SETTINGS_VARIABLE: json.dumps({"out": out, "flops": flops, "launched": launched}),
        "PYTHONPATH": os.pathsep.join([boot, *(paths if any(paths) else ())]),
    }


def _process_age() -> float:
    with suppress(OSError, ValueError, AttributeError), open("/proc/self/stat", "rb") as stat:  # noqa: PTH123
        ticks = int(stat.read().rpartition(b")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return 0.0
