"""Automatic timing of an unedited torch or Paddle program.

`instrumentation` wraps the frameworks' functions in `probes`. Each probe reports its calls to the
process's `tracker`, which records them as facts.
"""

import os
import time
from contextlib import suppress

from step_timer import _private
from step_timer._events.flops import Flops
from step_timer._events.settings import VARIABLE, Settings, new_job
from step_timer._recorder import Callback, absolute, check_callback, close_all

DEFAULT_FOLDER = "step-timer-logs"
_START_TIME_FIELD = 19
"""The index of `starttime` in /proc/PID/stat, counted from after the command's name."""


def auto(
    out: str | os.PathLike[str] | None = None,
    *,
    callback: Callback | None = None,
    every: int = 50,
    flops_per_step: float | None = None,
    flops_per_token: float | None = None,
    peak_flops: float | None = None,
    hang_after: float | None = None,
) -> None:
    """Time the training in this process and in the Python processes that it starts.

    Call it before training. It wraps the data loaders, backward pass, optimizers and checkpoint
    functions of torch and Paddle, whether they are imported before or after the call. It starts a
    thread that samples the program's lines, and that says on standard error when the job hangs. It
    also sets `PYTHONPATH` and `STEP_TIMER`, so that child processes time themselves. A later call
    changes only the settings that it passes.

    Args:
        out: The folder for the logs. The default is the folder of an enclosing `step-timer run`,
            or else `step-timer-logs`.
        callback: A function that is called with a flat dict of metrics and the step count, such
            as `wandb.log`.
        every: The number of steps between calls of `callback`.
        flops_per_step: The model's FLOPs in one step of one rank, for MFU.
        flops_per_token: The model's FLOPs for each token, padding included. It is an alternative
            to `flops_per_step`.
        peak_flops: The peak FLOP/s of one device, for MFU.
        hang_after: The seconds without progress after which the job counts as hanging. The default
            is 10, and three usual steps are always allowed.

    Raises:
        ValueError: A FLOP count or `hang_after` is not positive, both `flops_per_step` and
            `flops_per_token` are given, or `every` is not a positive integer.
        TypeError: `callback` is not callable.

    Example:
        ```python
        import torch
        import step_timer

        logged = []
        step_timer.auto("logs", callback=lambda metrics, step: logged.append(metrics), every=10)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.ones(40, 4), batch_size=2):
            model(batch).sum().backward()
            optimizer.step()
        print(len(logged), "backward_ms" in logged[0])  # 2 True
        ```
    """
    from step_timer._auto.probes import Process  # imported here, so that the package loads quickly

    check_callback(callback, every)
    check_hang_after(hang_after)
    flops = Flops.validated(flops_per_step, flops_per_token, peak_flops)
    inherited = Settings.inherited()
    folder = absolute(out or inherited.out or DEFAULT_FOLDER)
    settings = Settings(
        out=folder,
        flops=flops.with_defaults(inherited.flops),
        launched=inherited.launched or time.time() - _process_age(),
        job=inherited.job or _launchers_job() or new_job(),
        job_file=inherited.job_file if folder == inherited.out else None,
        hang_after=hang_after or inherited.hang_after,
    )
    os.environ.update(environment(settings))
    if Process.tracker:
        Process.tracker.configure(settings, callback, every)
    else:
        _start(settings, callback, every)


def _start(settings: Settings, callback: Callback | None, every: int) -> None:
    from step_timer._auto import exits, instrumentation
    from step_timer._auto.probes import Process
    from step_timer._auto.tracker import Tracker
    from step_timer._sampling import ticker

    started = time.perf_counter() - max(time.time() - (settings.launched or 0), 0)

    def restart_in_child() -> None:
        ticker.after_fork_in_child()
        parent = Process.tracker
        # The parent's time counts as the child's start-up only if the parent has not trained.
        child_started = time.perf_counter() if parent.steps else started
        Process.tracker = parent.for_forked_child(child_started)

    Process.tracker = Tracker(settings, started)
    Process.tracker.configure(settings, callback, every)
    os.register_at_fork(
        before=ticker.before_fork,
        after_in_parent=ticker.after_fork_in_parent,
        after_in_child=restart_in_child,
    )
    _private.on_hard_exit(close_all)
    Process.tracker.start_at_launch()
    instrumentation.install()
    if settings.job_file:
        exits.install(settings.job_file)


def check_hang_after(seconds: float | None) -> None:
    if seconds is not None and (isinstance(seconds, str) or not 0 < seconds < 1e9):
        raise ValueError(f"hang_after is a positive number of seconds, not {seconds!r}.")


def _launchers_job() -> str | None:
    """Name the job after torchrun's agent, so that its ranks and its restarts have one name."""
    from zlib import crc32

    if (run := os.environ.get("TORCHELASTIC_RUN_ID")) is None:
        return None
    name = run, os.uname().nodename, os.getppid(), _start_ticks(os.getppid())
    return f"{crc32(repr(name).encode()):08x}"


def environment(settings: Settings) -> dict[str, str]:
    """Return the variables that make every new Python process call `auto`."""
    boot = os.path.join(os.path.dirname(__file__), "boot")  # noqa: PTH118, PTH120
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != boot]
    if not any(paths):
        paths = []
    return {VARIABLE: settings.encode(), "PYTHONPATH": os.pathsep.join([boot, *paths])}


def _start_ticks(pid: int) -> int | None:
    with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123
        return int(stat.read().rpartition(b")")[2].split()[_START_TIME_FIELD])
    return None


def _process_age() -> float:
    """Return the seconds since this process started, or 0.0 where Linux's /proc is missing."""
    with suppress(AttributeError):
        if (ticks := _start_ticks(os.getpid())) is not None:
            return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return 0.0
