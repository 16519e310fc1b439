"""The name that a `Recorder` with a custom clock, pickled by version 0.1.0, looks for here."""

from step_timer._events.device_times import DeviceTimes

__all__ = ["DeviceTimes"]
