"""Installs the probes in torch, Paddle and the libraries on top of them."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any

from step_timer import _private
from step_timer._auto import probes, roots
from step_timer._auto.framework import Framework
from step_timer._auto.import_hooks import when_imported
from step_timer._auto.tracker import End, Tracker
from step_timer._events import names as phase

_LOADER, _SCALER = "loader", "scaler"

_BEGINS: dict[str, probes.Begin] = {
    _LOADER: Tracker.begin_iterator,
    _SCALER: Tracker.begin_scaler,
    phase.FETCH: Tracker.begin_fetch,
    phase.CHECKPOINT: Tracker.begin_checkpoint,
    phase.EVALUATION: Tracker.begin_evaluation,
    phase.COMPILE: Tracker.begin_compilation,
}
_HOOKS = {
    "torch": [
        ("torch.utils.data.dataloader", "DataLoader.__iter__", _LOADER),
        ("torch.amp.grad_scaler", "GradScaler.step", _SCALER),
        ("torch.serialization", "save", phase.CHECKPOINT),
        ("torch.distributed.checkpoint", "save", phase.CHECKPOINT),
        ("torch.distributed.checkpoint", "async_save", phase.CHECKPOINT),
        ("safetensors.torch", "save_file", phase.CHECKPOINT),
        ("accelerate.accelerator", "Accelerator.save_state", phase.CHECKPOINT),
        ("transformers.modeling_utils", "PreTrainedModel.save_pretrained", phase.CHECKPOINT),
        ("transformers.trainer", "Trainer.evaluate", phase.EVALUATION),
        ("transformers.trainer", "Trainer.predict", phase.EVALUATION),
        ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint", phase.CHECKPOINT),
        ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint", phase.CHECKPOINT),
    ],
    "paddle": [
        ("paddle.io", "DataLoader.__iter__", _LOADER),
        ("paddle.amp", "GradScaler.step", _SCALER),
        ("paddle.amp", "GradScaler.minimize", _SCALER),
        ("paddle", "save", phase.CHECKPOINT),
        ("paddle.distributed", "save_state_dict", phase.CHECKPOINT),
        ("safetensors.paddle", "save_file", phase.CHECKPOINT),
    ],
}


def install() -> None:
    """Instrument each framework now, or when the program imports it."""
    when_imported("torch", _install_torch)
    when_imported("paddle", _install_paddle)


def _install_torch(torch: Any) -> None:
    _hide_from_dynamo(torch)
    framework = Framework(
        tensor=torch.Tensor,
        module=torch.nn.Module,
        optimizer=torch.optim.Optimizer,
        is_tracing=torch.compiler.is_dynamo_compiling,
        has_grad=torch.is_grad_enabled,
    )
    root_modules = roots.Roots(framework, modes={"train": None})

    def find_model() -> None:
        root_modules.search()
        if torch.nn.parallel.DistributedDataParallel in root_modules.wrapped:
            framework.after_gradients = partial(_private.after_gradients, torch)

    framework.find_model = find_model
    _replace(torch.autograd, "backward", Tracker.begin_backward, framework)
    _install_common("torch", framework, ["step"])
    when_imported(_private.DYNAMO_CALLBACKS, _time_compilation)


def _time_compilation(module: Any) -> None:
    ends: list[End] = []
    _private.on_torch_compile(
        module,
        lambda: ends.append(probes.Process.tracker.begin_compilation()),
        lambda: ends.pop()(None) if ends else None,
    )


def _install_paddle(paddle: Any) -> None:
    framework = Framework(
        tensor=paddle.Tensor,
        module=paddle.nn.Layer,
        optimizer=paddle.optimizer.Optimizer,
        is_tracing=_private.paddle_is_tracing(paddle),
        has_grad=paddle.is_grad_enabled,
    )
    framework.find_model = roots.Roots(framework, modes={"train": True, "eval": False}).search
    _replace(paddle, "Tensor.backward", Tracker.begin_backward, framework)
    _replace(paddle.autograd, "backward", Tracker.begin_backward, framework)
    _install_common("paddle", framework, ["step", "minimize"])


def _install_common(name: str, framework: Framework, updates: list[str]) -> None:
    # The compiler's own functions run while it traces, so their probes must not stand aside then.
    in_compiler = replace(framework, is_tracing=lambda: False)
    for module, path, kind in _HOOKS[name] + _private.HOOKS[name]:
        context = in_compiler if kind == phase.COMPILE else framework
        when_imported(module, partial(_replace, path=path, begin=_BEGINS[kind], framework=context))
    _wrap_optimizers(framework, updates)


def _replace(module: Any, path: str, begin: probes.Begin, framework: Framework) -> None:
    """Replace the function at a dotted path in a module with a probe."""
    original = attrgetter(path)(module)
    timed = probes.wrap(original, begin, framework)
    owner, _, name = path.rpartition(".")
    if owner:
        setattr(attrgetter(owner)(module), name, timed)
        return
    for other in list(sys.modules.values()):  # other modules may have imported it by name
        if type(other) is type(sys) and vars(other).get(name) is original:
            setattr(other, name, timed)
    setattr(module, name, timed)


def _wrap_optimizers(framework: Framework, updates: list[str]) -> None:
    """Wrap each present or future class that defines an update, since few call their base's."""
    base: Any = framework.optimizer
    earlier = vars(base).get("__init_subclass__")

    def wrap(cls: type) -> None:
        if cls.__module__.startswith("accelerate."):
            return  # its `step` runs for every micro-batch, and only at times calls the real one
        for name in updates:
            if isinstance(method := vars(cls).get(name), FunctionType):
                setattr(cls, name, probes.wrap(method, Tracker.begin_optimizer, framework))

    def on_subclass(cls: Any, /, **options: Any) -> None:
        if earlier:
            earlier.__get__(None, cls)(**options)
        else:
            super(base, cls).__init_subclass__(**options)
        wrap(cls)

    pending = [base]
    while pending:
        cls = pending.pop()
        wrap(cls)
        pending += cls.__subclasses__()
    base.__init_subclass__ = classmethod(on_subclass)


def _hide_from_dynamo(torch: Any) -> None:
    """Keep Dynamo out of the timer's code, which a compiled function runs at a graph break."""
    for name, module in list(sys.modules.items()):
        if name.startswith("step_timer."):
            for code in _code_of(vars(module), name):
                calls_the_program = code.co_name in ("timed", "inherited")
                _private.hide_from_dynamo(torch, code, with_callees=not calls_the_program)


def _code_of(namespace: Any, module: str) -> Iterator[CodeType]:
    """Yield the code of a namespace's functions, methods and nested functions."""
    for value in namespace.values():
        if isinstance(value, type) and value.__module__ == module:
            yield from _code_of(vars(value), module)
        elif isinstance(value, FunctionType) and value.__module__ == module:
            pending = [getattr(value, "__wrapped__", value).__code__]
            while pending:
                code = pending.pop()
                yield code
                pending += (inner for inner in code.co_consts if isinstance(inner, CodeType))
