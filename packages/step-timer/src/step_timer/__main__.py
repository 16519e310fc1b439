from step_timer._cli import app

if __name__ == "__main__":
    app(prog_name="step-timer")
