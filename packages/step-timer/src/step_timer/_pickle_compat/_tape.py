"""The names that a `Recorder` pickled by version 0.1.0 looks for here."""

from step_timer._events.buffer import EventBuffer as Tape
from step_timer._events.buffer import InSection, Staged, _Kinds

__all__ = ["InSection", "Staged", "Tape", "_Kinds"]
