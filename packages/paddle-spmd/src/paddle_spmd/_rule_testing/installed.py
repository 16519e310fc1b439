"""Queries the installed Paddle's C++ rules in a child process, since they can crash."""

import json
import os
import signal
from contextlib import suppress
from math import prod
from typing import IO, Any, NoReturn, Self

import numpy as np

from paddle_spmd import _private
from paddle_spmd._inference.operation import Strategy
from paddle_spmd._rule_testing.query import Query
from paddle_spmd._sharding import Mesh, Reduction, Shape, Sharding

_TIMEOUT_SECONDS = 10
_LIST_OUTPUT_OPS = "split", "split_with_num", "unbind"


class NoAnswer(Exception):
    """Paddle's rule raised an error or crashed."""

    def __init__(self, message: str, *, crashed: bool = False) -> None:
        super().__init__(message)
        self.crashed = crashed


class InstalledRules:
    """A context manager for the child process, which is forked on demand and after a crash."""

    def __init__(self) -> None:
        self._child: tuple[int, IO[str], IO[str]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restart()

    def restart(self) -> None:
        """Kill the child, and so discard any memory that a rule has corrupted."""
        if self._child:
            (pid, *pipes), self._child = self._child, None
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            for pipe in pipes:
                with suppress(BrokenPipeError):
                    pipe.close()

    def answer(self, query: Query) -> Strategy:
        mesh = query.mesh
        shapes = [shape for item in query.shapes for shape in _listed(item)]
        pairs = zip(shapes, query.inputs, strict=True)
        tensors = query.nest([_spec(shape, sharding, mesh) for shape, sharding in pairs])
        name = query.rule.name
        reported = _private.REPORTED_OUTPUTS.get(name)
        if query.outputs is not None:
            wanted = zip(query.output_shapes, query.outputs, strict=True)
            outputs = [_spec(shape, sharding, mesh) for shape, sharding in wanted][:reported]
            if query.rule.takes_outputs:
                del tensors[-1]
            tensors += (
                [outputs] if query.rule.takes_outputs or name in _LIST_OUTPUT_OPS else outputs
            )
        method = "infer_forward" if query.outputs is None else "infer_backward"
        reply = self._ask([name, method, [*mesh.values()], tensors, query.attributes])
        if isinstance(reply, str):
            raise NoAnswer(reply)
        required, produced = (
            tuple(_sharding(text, mesh) for item in side for text in _listed(item))
            for side in reply
        )
        if reported:  # dropout's mask is sharded like its result
            produced = produced[:1] * len(query.expected)
        return Strategy(required, produced)

    def _ask(self, question: Any) -> Any:
        is_fresh = self._child is None
        self._child = self._child or _fork()
        _, questions, replies = self._child
        with suppress(BrokenPipeError):
            print(json.dumps(question), file=questions, flush=True)
            if line := replies.readline():
                return json.loads(line)
        self.restart()
        if is_fresh:
            raise NoAnswer("the process dies", crashed=True)
        return self._ask(question)  # an earlier question may have corrupted its memory


def _listed(item: Any) -> list[Any]:
    return item if isinstance(item, list) else [item]


def _spec(shape: Shape, sharding: Sharding, mesh: Mesh) -> dict[str, Any]:
    number = list(mesh).index
    dims = [list(map(number, axes)) for axes in sharding.dims]
    return {"shape": shape, "dims": dims, "partial": [number(axis) for axis, _ in sharding.partial]}


def _sharding(text: str, mesh: Mesh) -> Sharding:
    *_, dims, partial = _private.read_attr(text)
    name = dict(enumerate(mesh)).get  # a rule that reads out of bounds may return any axis
    return Sharding(
        tuple(tuple(name(axis, "?") for axis in axes) for axes in dims),
        frozenset((name(axis, "?"), Reduction(kind)) for axis, kind in partial.items()),
    )


def _fork() -> tuple[int, IO[str], IO[str]]:
    _private.import_paddle()  # in the parent, so that no child has to import it
    (child_in, parent_out), (parent_in, child_out) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        os.close(parent_out)
        _serve(child_in, child_out)
    os.close(child_in)
    os.close(child_out)
    return pid, os.fdopen(parent_out, "w"), os.fdopen(parent_in)


def _serve(questions: int, replies: int) -> NoReturn:
    try:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for fatal in signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGBUS, signal.SIGALRM:
            signal.signal(fatal, signal.SIG_DFL)  # Paddle's handlers take long to print a stack
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with os.fdopen(questions) as lines, os.fdopen(replies, "w") as output:
            for line in lines:
                signal.alarm(_TIMEOUT_SECONDS)
                print(json.dumps(_reply(*json.loads(line))), file=output, flush=True)
                signal.alarm(0)
    finally:
        os._exit(0)


def _reply(name: str, method: str, sizes: list[int], tensors: Any, attributes: Any) -> Any:
    paddle = _private.import_paddle()
    mesh = paddle.distributed.ProcessMesh(np.arange(prod(sizes)).reshape(sizes).tolist())

    def spec(item: Any) -> Any:
        return (
            list(map(spec, item))
            if isinstance(item, list)
            else _private.make_spec(mesh=mesh, **item)
        )

    def text(item: Any) -> Any:
        return list(map(text, item)) if isinstance(item, list | tuple) else str(item)

    attributes = [paddle.int64 if value == "int64" else value for value in attributes]
    try:
        return text(getattr(_private.registered_rule(name), method)(*spec(tensors), *attributes))
    except Exception as error:  # Paddle's C++ errors arrive as many types
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        return next((line for line in lines if "Error" in line or line[0] == "("), repr(error))
