"""Writes docs/reference/*-commands.md from the commands themselves.

Its arguments are packages, and by default it writes every page. The pages are committed, since the
site's build installs no package.
"""

import inspect
import sys
from enum import EnumType
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints

import typer

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))


@cache
def command_of(package):
    return typer.main.get_command(import_module(f"{package.replace('-', '_')}._cli").app)


def path_of(package):
    return ROOT / "docs" / "reference" / f"{package}-commands.md"


def page_of(package):
    parts = [
        f"# {package}: command reference",
        "<!-- Written by tests-integration/docs_reference.py. -->",
        f"`{package} --help` says the same, and `python -m {package.replace('-', '_')}` is the "
        "same command.\nIt exits 0, 1 for a finding, or 2 for bad input. "
        f"[The guide](../{package}.md) shows it in use.",
    ]
    for name, command in command_of(package).commands.items():
        parts += [f"## {name}", inspect.cleandoc(command.help)]
        parts.append(f"Example: `{command.epilog.removeprefix('Example: ')}`")
        hints = get_type_hints(inspect.unwrap(command.callback))
        rows = [row_of(parameter, hints[parameter.name]) for parameter in command.params]
        parts.append("\n".join(["| Takes | Meaning | Default |", "|---|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def row_of(parameter, hint):
    is_option = parameter.param_type_name == "option"
    is_flag = is_option and parameter.is_flag
    value = parameter.metavar or parameter.name.upper() + ("..." if parameter.nargs == -1 else "")
    name = "`, `".join(parameter.opts + parameter.secondary_opts) if is_option else value
    if is_option and not is_flag:
        name += f" {parameter.metavar or 'VALUE'}"
    default = getattr(parameter.default, "value", parameter.default)
    if parameter.required:
        default = "Required"
    elif isinstance(parameter.show_default, str):
        default = parameter.show_default
    else:
        default = "" if is_flag or default in (None, "") else f"`{default}`"
    meaning = " ".join((parameter.help or "").split()).replace("*", r"\*").replace("|", r"\|")
    for kind in get_args(hint):
        if isinstance(kind, EnumType):
            meaning += f" One of {', '.join(f'`{choice.value}`' for choice in kind)}."
    return f"| `{name}` | {meaning} | {default} |"


if __name__ == "__main__":
    for package in sys.argv[1:] or PACKAGES:
        path_of(package).write_text(page_of(package))
