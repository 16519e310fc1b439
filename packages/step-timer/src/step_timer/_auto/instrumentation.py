"""Where the probes go in torch, Paddle and the libraries on top of them."""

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
    when_imported("torch", _install_torch)
    when_imported("paddle", _install_paddle)


def _install_torch(torch: Any) -> None:
    _hide_from_dynamo(torch)
    classes = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
    framework = Framework(*classes, torch.compiler.is_dynamo_compiling, torch.is_grad_enabled)
    model = roots.Roots(framework, {"train": None})

    def find_model() -> None:
        model.search()
        if torch.nn.parallel.DistributedDataParallel in model.wrapped:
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
    classes = paddle.Tensor, paddle.nn.Layer, paddle.optimizer.Optimizer
    framework = Framework(*classes, _private.paddle_is_tracing(paddle), paddle.is_grad_enabled)
    framework.find_model = roots.Roots(framework, {"train": True, "eval": False}).search
    _replace(paddle, "Tensor.backward", Tracker.begin_backward, framework)
    _replace(paddle.autograd, "backward", Tracker.begin_backward, framework)
    _install_common("paddle", framework, ["step", "minimize"])


def _install_common(name: str, framework: Framework, updates: list[str]) -> None:
    for module, path, kind in _HOOKS[name] + _private.HOOKS[name]:
        applies = replace(framework, is_tracing=bool) if kind == phase.COMPILE else framework
        when_imported(module, partial(_replace, path=path, begin=_BEGINS[kind], framework=applies))
    _wrap_optimizers(framework, updates)


def _replace(module: Any, path: str, begin: probes.Begin, framework: Framework) -> None:
    original = attrgetter(path)(module)
    timed = probes.wrap(original, begin, framework)
    owner, _, name = path.rpartition(".")
    if owner:
        setattr(attrgetter(owner)(module), name, timed)
        return
    for other in list(sys.modules.values()):  # some have imported it by name
        if type(other) is type(sys) and vars(other).get(name) is original:
            setattr(other, name, timed)
    setattr(module, name, timed)


def _wrap_optimizers(framework: Framework, updates: list[str]) -> None:
    """Each class that defines an update, now or later: few of them call their base's."""
    base: Any = framework.optimizer
    earlier = vars(base).get("__init_subclass__")

    def wrap(cls: type) -> None:
        if cls.__module__.startswith("accelerate."):
            return  # its `step` runs for every micro-batch, and only at times calls the real one
        for name in updates:
            if isinstance(method := vars(cls).get(name), FunctionType):
                setattr(cls, name, probes.wrap(method, Tracker.begin_optimizer, framework))

    def on_subclass(cls: Any, /, **options: Any) -> None:
        (earlier.__get__(None, cls) if earlier else super(base, cls).__init_subclass__)(**options)
        wrap(cls)

    pending = [base]
    while pending:
        wrap(cls := pending.pop())
        pending += cls.__subclasses__()
    base.__init_subclass__ = classmethod(on_subclass)


def _hide_from_dynamo(torch: Any) -> None:
    """A wrapper can run inside a compiled function, at a graph break."""
    for name, module in list(sys.modules.items()):
        if name.startswith("step_timer."):
            for code in _code_of(vars(module), name):
                calls_the_program = code.co_name in ("timed", "inherited")
                _private.hide_from_dynamo(torch, code, with_callees=not calls_the_program)


def _code_of(namespace: Any, module: str) -> Iterator[CodeType]:
    for value in namespace.values():
        if isinstance(value, type) and value.__module__ == module:
            yield from _code_of(vars(value), module)
        elif isinstance(value, FunctionType) and value.__module__ == module:
            pending = [getattr(value, "__wrapped__", value).__code__]
            while pending:
                yield (code := pending.pop())
                pending += (inner for inner in code.co_consts if isinstance(inner, CodeType))
