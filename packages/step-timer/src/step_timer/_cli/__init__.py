"""The `step-timer` command."""

from importlib.util import find_spec
from typing import Annotated

import typer

from step_timer._cli import demo, shell
from step_timer._cli.workloads import Framework

app = shell.make_app("step-timer", "Tell where training time goes, in PyTorch or Paddle.")


@app.command("demo", epilog="Example: step-timer demo --framework torch --steps 50")
def run_demo(
    framework: Annotated[
        Framework | None,
        typer.Option(help="What to train with.", show_default="the first that is installed"),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Steps to time.")] = 30,
    as_json: shell.JsonFlag = False,
) -> None:
    """Train a small model and show where its steps' time goes."""
    installed = [name for name in Framework if name is Framework.PYTHON or find_spec(name)]
    framework = framework or installed[0]
    if framework not in installed:
        shell.refuse(
            f"{framework} is not installed. Install step-timer with its [{framework}] extra, "
            f"or choose from: {', '.join(installed)}."
        )
    with shell.progress() as announce:
        result = demo.run(framework, steps, announce)
    shell.emit(result, demo.render, as_json=as_json)
