"""The `torch-optim-patch` command.

This module declares the subcommands. Each one imports its work when it runs, so that `--help` and
`--version` do not import torch.
"""

import sys
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from torch_optim_patch._cli import options, run, shell

app = shell.make_app(
    "torch-optim-patch", "Optimizers that step, save, resume and reshard correctly under FSDP2."
)


class DType(StrEnum):
    float32 = auto()
    bfloat16 = auto()
    float16 = auto()


class _WithGather(TyperCommand):
    """A command whose `--gather` is a flag, and may also be followed by a mode."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, options.expand_gather(args, self.name == "run"))


OwnerFlag = Annotated[
    bool, typer.Option("--owner", help='Use gather="owner". It can be written --gather owner.')
]


@app.command(
    "run",
    cls=_WithGather,
    epilog="Example: torch-optim-patch run --gather owner train.py --config big.yaml",
    context_settings={"allow_interspersed_args": False},
)
def run_program(
    words: Annotated[
        list[str],
        typer.Argument(metavar="PROGRAM [ARGS]...", help="A Python script, and its own arguments."),
    ],
    is_module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module.")] = False,
    gather: Annotated[bool, typer.Option("--gather", help="Use gather=True.")] = False,
    owner: OwnerFlag = False,
) -> None:
    """Run an unedited program with every optimizer patched. Exits as the program does."""
    try:
        run.replace_process(words, is_module, options.gather_mode(gather, owner))
    except ValueError as error:
        shell.refuse(error)


@app.command("demo", epilog="Example: torch-optim-patch demo --json")
def run_demo(as_json: shell.JsonFlag = False) -> None:
    """Divide Muon's step among 2 CPU ranks, and resume uneven shards on 2 and on 3."""
    from torch_optim_patch._cli import demo

    with shell.progress() as announce:
        result = demo.run(announce)
    shell.emit(result, demo.render, as_json=as_json)


@app.command(
    "check",
    cls=_WithGather,
    epilog="Example: torch-optim-patch check torch.optim:Adafactor --arg lr=0.01",
)
def run_check(
    optimizer: Annotated[
        str, typer.Argument(metavar="MODULE:CLASS", help="The optimizer. MODULE may be a .py file.")
    ],
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shapes", "--shape", help=f"Parameter shapes. By default, {options.SHAPES}."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Take the shapes from this factory's model."),
    ] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Option(
            "--arg", "-a", metavar="NAME=VALUE", help="An argument of the optimizer. Repeatable."
        ),
    ] = None,
    world_sizes: Annotated[str, typer.Option(help="Ranks to save on, and to reshard to.")] = "2,3",
    dtype: Annotated[DType, typer.Option(help="The parameters' dtype.")] = DType.float32,
    gather: Annotated[bool, typer.Option("--gather", help="Patch with gather=True.")] = False,
    as_json: shell.JsonFlag = False,
    owner: OwnerFlag = False,
) -> None:
    """Step, save, resume and reshard an optimizer on CPU ranks, with and without the patch."""
    _check_file_path(optimizer)
    _check_file_path(model or "")

    from torch_optim_patch._cli import check
    from torch_optim_patch._trial.optimizers import OptimizerSpec

    sys.path.insert(0, str(Path.cwd()))  # a file in another folder may also import from this one
    try:
        if shapes and model:
            raise ValueError("give --shapes or --model, not both")
        sizes = options.parse_world_sizes(world_sizes)
        mode = options.gather_mode(gather, owner)
        spec = OptimizerSpec(
            optimizer.strip(), options.parse_arguments(arguments or []), gather=mode
        )
        typed = ",".join(shapes or [options.SHAPES])
        found = check.model_shapes(model.strip()) if model else options.parse_shapes(typed)
        with shell.progress() as announce:
            result = check.run(spec, options.shrink(found, sizes), dtype.value, sizes, announce)
    except ValueError as error:
        shell.refuse(error)
    shell.emit(result, check.render, as_json=as_json)
    raise typer.Exit(0 if all(cell["ok"] for cell in result["patched"].values()) else 1)


@app.command("inspect", epilog="Example: torch-optim-patch inspect checkpoints/step-100")
def run_inspect(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A distributed checkpoint.")],
    as_json: shell.JsonFlag = False,
) -> None:
    """Summarize a checkpoint's optimizer state, and say what would stop it from loading."""
    path = shell.expand_path(folder)

    from torch_optim_patch._cli import inspect

    try:
        result = inspect.run(path.parent if path.is_file() else path)
    except (OSError, ValueError) as error:
        shell.refuse(error)
    except (AttributeError, TypeError) as error:
        shell.refuse(f"the index of {path} is damaged: {error}")
    shell.emit(result, inspect.render, as_json=as_json)
    raise typer.Exit(1 if result["findings"] else 0)


def _check_file_path(name: str) -> None:
    """Refuse a `FILE.py:NAME` whose path starts with a mistyped `~name`."""
    source = name.rpartition(":")[0].strip()
    if source.endswith(".py"):
        shell.expand_path(source)
