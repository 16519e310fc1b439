"""Says on standard error that the job hangs, where no `step-timer run` is there to say it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from step_timer._errors import LogError, print_warning
from step_timer._events.settings import Settings
from step_timer._wording import printable


def announce_hangs(settings: Settings) -> Callable[[], None]:
    """Return what a stopped process calls once a second. One rank of the job does the telling."""
    from step_timer._runs import hangs, selection

    announcer, calls = hangs.Announcer(), 0

    def check() -> None:
        nonlocal calls
        calls += 1
        # Every rank reads every log, so they look less often the longer they have waited.
        if calls % max(calls.bit_length() - 2, 1) or not settings.out:
            return
        with suppress(LogError, OSError):
            run = selection.find(settings.out, settings.job)
            if (hang := hangs.diagnose(run)) and (message := announcer.message(hang)):
                claim = f".{run.logs[0].path.stem}-{hang.since:.0f}.told"
                Path(settings.out, claim).touch(exist_ok=False)
                print_warning(printable(message))

    return check
