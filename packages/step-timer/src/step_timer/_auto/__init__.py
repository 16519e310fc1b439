"""Automatic timing of an unedited torch or Paddle program.

`instrumentation` wraps the frameworks' functions in `probes`. Each probe reports its calls to the
process's `tracker`, which turns them into phases and steps.
"""

import os
import time
from contextlib import suppress

from step_timer import _private
from step_timer._events.flops import Flops
from step_timer._recorder import Callback, absolute, check_callback, close_all

DEFAULT_FOLDER = "step-timer-logs"
_SETTINGS_VARIABLE = "STEP_TIMER"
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
) -> None:
    """Time the training in this process and in the Python processes that it starts.

    Call it before training. It wraps the data loaders, backward pass, optimizers and checkpoint
    functions of torch and Paddle, whether they are imported before or after the call. It also sets
    `PYTHONPATH` and `STEP_TIMER`, so that child processes time themselves. A later call changes
    only the settings that it passes.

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

    Raises:
        ValueError: A FLOP count is not positive, both `flops_per_step` and `flops_per_token` are
            given, or `every` is not a positive integer.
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
    import json  # imported here, so that importing the package stays quick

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

    def restart_in_child() -> None:
        parent = Process.tracker
        # The parent's time counts as the child's start-up only if the parent has not trained.
        child_started = time.perf_counter() if parent.steps else started
        Process.tracker = parent.for_forked_child(child_started)

    if not Process.tracker:
        started = time.perf_counter() - max(time.time() - launched, 0)
        Process.tracker = Tracker(folder, started)
        os.register_at_fork(after_in_child=restart_in_child)
        _private.on_hard_exit(close_all)
        instrumentation.install()
    Process.tracker.configure(folder, flops, callback, every)


def environment(out: str | None, flops: Flops, launched: float) -> dict[str, str]:
    """Return the variables that make every new Python process call `auto`."""
    import json

    boot = os.path.join(os.path.dirname(__file__), "boot")  # noqa: PTH118, PTH120
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != boot]
    if not any(paths):
        paths = []
    return {
        _SETTINGS_VARIABLE: json.dumps({"out": out, "flops": flops, "launched": launched}),
        "PYTHONPATH": os.pathsep.join([boot, *paths]),
    }


def _process_age() -> float:
    """Return the seconds since this process started, or 0.0 where Linux's /proc is missing."""
    with suppress(OSError, ValueError, AttributeError), open("/proc/self/stat", "rb") as stat:  # noqa: PTH123
        ticks = int(stat.read().rpartition(b")")[2].split()[_START_TIME_FIELD])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return 0.0
