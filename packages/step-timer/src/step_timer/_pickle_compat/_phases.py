"""The name that a `MissingMarkError` pickled by version 0.1.0 looks for here."""

from step_timer._errors import MissingMarkError

__all__ = ["MissingMarkError"]
