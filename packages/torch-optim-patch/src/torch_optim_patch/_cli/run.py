"""The `run` command, which becomes the user's program with the patch enabled.

The program starts as it would under `python`, with `startup/sitecustomize.py` on its path. So the
Python processes that it starts, as Lightning and `torch.multiprocessing` do, are patched too.
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

from torch_optim_patch._cli import shell

_STARTUP = Path(__file__).with_name("startup")


def replace_process(words: list[str], is_module: bool, gather: bool | str) -> NoReturn:
    """Run a script or a module in place of this process, which keeps its id for torchrun."""
    program, *arguments = words
    if not is_module:
        program = str(shell.expand_path(program))
        if not Path(program).exists():
            raise ValueError(f"there is no file {program}. For a module, write: run -m {words[0]}")
    flags = [flag for flag in sys.orig_argv[1 : -len(sys.argv)] if flag != "-m"]
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("Python's -E, -I and -S would keep the patch from the program")
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "TORCH_OPTIM_PATCH_GATHER": str(gather),
    }
    target = ["-m", program] if is_module else ["--", program]
    os.execve(sys.executable, [sys.executable, *flags, *target, *arguments], environment)
