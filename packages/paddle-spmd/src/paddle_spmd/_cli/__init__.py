"""The `paddle-spmd` command: it parses what users type, calls the library, and prints reports.

Each subcommand imports its work inside its function, so that `--help` loads no heavy library.
"""

from typing import Annotated

import typer

from paddle_spmd._cli import model_commands, shell, tune_command
from paddle_spmd._cli.refusal import refusing

app = shell.make_app(
    "paddle-spmd",
    "Sound sharding rules for Paddle. Explains, checks and plans a model's parallelism.",
)

MeshOption = Annotated[str, typer.Option("--mesh", help="The devices, such as dp=2,mp=4.")]


_EXAMPLE = "Example: paddle-spmd {} model.py:build --mesh dp=2,mp=4 --training {}".format
app.command(
    epilog="Example: paddle-spmd tune config.json --devices 64 --cluster h100 --global-batch 256 "
    "--seq-len 4096"
)(tune_command.tune)
app.command(epilog=_EXAMPLE("explain", "--shardings tp.toml --html tp.html"))(
    model_commands.explain
)
app.command(epilog=_EXAMPLE("check", "--shardings tp.toml"))(model_commands.check)
app.command(epilog=_EXAMPLE("plan", "--memory 80GiB --output plan.json"))(model_commands.plan)


@app.command("demo", epilog="Example: paddle-spmd demo --json")
def run_demo(as_json: shell.JsonFlag = False) -> None:
    """Choose a layout for Llama 70B, explain and search an encoder, and find a hazard."""
    from paddle_spmd._cli import demo

    with refusing(), shell.progress() as announce:
        result = demo.run(announce)
    shell.emit(result, demo.render, as_json=as_json)


@app.command(
    "rule", epilog="Example: paddle-spmd rule matmul 8x16:dp,mp 16x4:mp,- --mesh dp=2,mp=4"
)
def run_rule(
    name: Annotated[str, typer.Argument(help="The op.")],
    arguments: Annotated[
        list[str],
        typer.Argument(
            help="Tensors as SHAPE:SHARDING, such as 8x16:dp,- or 8x16:-,-+sum=mp or none. "
            "Attributes as NAME=VALUE, such as axis=1."
        ),
    ],
    mesh: MeshOption = "dp=2,mp=4",
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "--output", help="Infer backward from this sharding. Give one for each output."
        ),
    ] = None,
    list_all: Annotated[bool, typer.Option("--all", help="List every sound strategy.")] = False,
    as_json: shell.JsonFlag = False,
) -> None:
    """Show how one op runs on a mesh, with a picture of the shards."""
    from paddle_spmd._cli import parsing, rule

    with refusing():
        result = rule.run(name, arguments, parsing.mesh(mesh), outputs or [], list_all=list_all)
    shell.emit(result, rule.render, as_json=as_json)


@app.command("audit", epilog="Example: paddle-spmd audit p_norm cumsum")
def run_audit(
    names: Annotated[list[str] | None, typer.Argument(help="Rules. By default, all.")] = None,
    cases: Annotated[int, typer.Option(min=1, help="Cases per rule and direction.")] = 100,
    seed: Annotated[int, typer.Option(help="The seed of the random cases.")] = 0,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown tables.")] = False,
    as_json: shell.JsonFlag = False,
) -> None:
    """Check the installed Paddle's rules by simulation. Exits with 1 if any is wrong or crashes."""
    from paddle_spmd._cli import audit

    with refusing(), shell.progress() as announce:
        result = audit.run(names or [], cases, seed, announce)
    if markdown and not as_json:
        shell.echo(audit.markdown(result))
    else:
        shell.emit(result, audit.render, as_json=as_json)
    if result["faulty"]:
        raise typer.Exit(1)
