"""`python -m step_timer` is the `step-timer` command."""

from step_timer._cli import app

if __name__ == "__main__":
    app(prog_name="step-timer")
