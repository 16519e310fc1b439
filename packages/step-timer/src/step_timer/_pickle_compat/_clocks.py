"""The names that a `Recorder` or `Clock` pickled by version 0.1.0 looks for here."""

from step_timer._events.clocks import Clock, HostClock

__all__ = ["Clock", "HostClock"]
