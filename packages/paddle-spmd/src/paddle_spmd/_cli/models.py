"""Finds the model that a command names, and traces it."""

import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from paddle_spmd import _loader
from paddle_spmd._cli import parsing, shell
from paddle_spmd._graph import Graph
from paddle_spmd._private import UnsupportedPaddleError, import_paddle
from paddle_spmd._trace import trace

_DTYPES = "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64"


def graph_of(model: str, inputs: Sequence[str], *, training: bool) -> Graph:
    """Trace `model`, which is MODULE:FACTORY, FILE.py:FACTORY, or the path of a saved model."""
    os.environ.setdefault("GLOG_minloglevel", "2")  # Paddle's tracer warns about its own calls
    typed = list(map(_input, inputs))
    path = shell.expand_path(model)
    is_saved = path.is_file() or Path(f"{path}.json").is_file() or ":" not in model
    if is_saved and path.suffix == ".py":
        raise ValueError(f"name the function that builds the model, as {model}:build")
    paddle = import_paddle()
    specs = [item and paddle.static.InputSpec(*item) for item in typed]
    if is_saved:
        return trace(path, specs or None, training=training)
    try:
        with redirect_stdout(sys.stderr):  # what the model prints is no part of the result
            layer, own_specs = _build(paddle, model)
            if not (specs or own_specs):
                raise ValueError(
                    "its inputs are not known. Give --input ids=8x1024:int64 for each, or have "
                    "the factory return the layer and a list of InputSpec."
                )
            return trace(layer, _by_keyword(layer, specs) or own_specs, training=training)
    except UnsupportedPaddleError:
        raise
    except (Exception, SystemExit) as error:  # the user's own code may raise anything
        raise ValueError(f"cannot trace {model}: {_describe_error(error)}") from error


def _by_keyword(layer: Any, specs: list[Any]) -> list[Any] | dict[str, Any]:
    """Pass the inputs by keyword if `forward` takes all their names, and otherwise by position."""
    from paddle_spmd._pir.layers import parameters_of

    if not hasattr(layer, "forward") or not all(spec and spec.name for spec in specs):
        return specs
    kinds = {name: parameter.kind.name for name, parameter in parameters_of(layer).items()}
    named = {
        name for name, kind in kinds.items() if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
    }
    by_name = {spec.name: spec for spec in specs}
    takes_any = "VAR_KEYWORD" in kinds.values() and len(named) < len(specs)
    is_unambiguous = len(by_name) == len(specs) and "VAR_POSITIONAL" not in kinds.values()
    return by_name if is_unambiguous and (takes_any or named >= by_name.keys()) else specs


def _build(paddle: Any, model: str) -> tuple[Any, Any]:
    """Return the layer, and the input specs that its factory returned with it, or None."""
    factory = _load_factory(model)
    try:
        with paddle.LazyGuard():
            built = factory if isinstance(factory, paddle.nn.Layer) else factory()
    except (ValueError, RuntimeError, AssertionError):  # it needs real weights, as an LSTM does
        built = factory()
    return (built[0], built[1]) if isinstance(built, tuple) and len(built) == 2 else (built, None)


def _load_factory(model: str) -> Any:
    try:
        factory = _loader.load(model)
    except AttributeError as error:
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if raised_in not in (_loader.__file__, pkgutil.__file__):
            raise  # the user's code raised it during the import
        factory = None
    if not callable(factory):
        source, _, name = (part.strip() for part in model.rpartition(":"))
        raise ValueError(f"{source} has no function or class {name!r}")
    return factory


def _describe_error(error: BaseException) -> str:
    """Return the error's message, with the last line of the user's code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    not_users = str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<"
    users = [frame for frame in frames if not frame.filename.startswith(not_users)]
    place = f" (at {users[-1].filename}:{users[-1].lineno})" if users else ""
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r}){place}"
    kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
    return f"{kind}{str(error).strip()}{place}"


def _input(text: str) -> tuple[list[int], str, str | None] | None:
    """Parse an input such as `ids=8x1024:int64`, or `none` for an argument that is left out."""
    if text.strip().lower() == "none":
        return None
    name, _, rest = text.rpartition("=")
    sizes, _, dtype = rest.partition(":")
    if (dtype := dtype.strip().lower() or "float32") not in _DTYPES.split():
        raise ValueError(
            f"an input is NAME=SHAPE:DTYPE, such as ids=8x1024:int64, not {text!r}. The dtypes "
            f"are: {_DTYPES}"
        )
    return list(parsing.shape(sizes)), dtype, name.strip() or None
