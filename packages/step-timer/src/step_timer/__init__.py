"""Tell where training time goes, in PyTorch or Paddle. Importing loads neither."""

from step_timer._blocking import StepTimer
from step_timer._phases import MissingMarkError

__all__ = ["MissingMarkError", "StepTimer"]
