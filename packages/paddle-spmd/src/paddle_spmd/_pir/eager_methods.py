"""Gives symbolic tensors what Paddle has only for real ones: views, and writing in place."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle

from paddle_spmd import _private
from paddle_spmd._pir.recording import Recording
from paddle_spmd._pir.user_code import UntraceableError, current_line

_Value = paddle.pir.Value


def patches(recording: Recording, root: Any) -> Iterator[_private.Patch]:
    def in_place(function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function, so that its first argument afterwards stands for its result."""

        def write(x: Any, *args: Any, **kwargs: Any) -> Any:
            x = recording.convert(x)
            source = x.get_defining_op()
            result = function(x, *args, **kwargs)
            if result is x or not isinstance(result, _Value):
                return result
            if source.name() in ("pd_op.slice", "pd_op.strided_slice"):
                recording.assume(
                    f"{current_line()} writes into a slice. The tensor that it was taken from is "
                    "taken to be unchanged."
                )
            op = result.get_defining_op()
            if op.name().startswith("pd_op.reshape"):
                recording.reader.extra_attributes[op.id()] = {"in_place": True}
            elif op.name().startswith("pd_op.set_value"):  # Paddle copies the flag of `x` alone
                result.stop_gradient = all(v.stop_gradient for v in op.operands_source())
            _private.rebind(x, result)
            return x

        return write

    yield from _private.view_patches(partial(_view, recording))
    yield from _private.in_place_patches(in_place)
    methods = {
        name: method
        for name, method in vars(_Value).items()
        if name.endswith("_") and not name.startswith("_") and name != "requires_grad_"
    }
    methods |= {
        "__setitem__": _Value.__setitem__,
        "copy_": lambda x, other, *_, **__: paddle.expand(other.astype(x.dtype), x.shape),
        "fill_": paddle.full_like,
        "zero_": paddle.zeros_like,
    }
    for name, method in methods.items():
        yield _Value, name, in_place(method)
    yield _Value, "data", property(lambda x: x.detach())
    yield _Value, "backward", _refuse_backward
    yield paddle.autograd, "backward", _refuse_backward

    # The model's own code must take the branches that it takes for a `paddle.Tensor`.
    classes = {base for layer in root.sublayers(include_self=True) for base in type(layer).__mro__}
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    packages -= {"paddle", "paddle_spmd", *sys.stdlib_module_names}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages and module and "isinstance" not in vars(module):
            yield module, "isinstance", _isinstance


def _view(recording: Recording, x: Any, shape_or_dtype: Any, name: object = None) -> Any:
    if isinstance(shape_or_dtype, list | tuple):
        result: Any = paddle.reshape(x, shape_or_dtype)
        recording.reader.extra_attributes[result.get_defining_op().id()] = {"is_view": True}
        return result
    result = x.astype(shape_or_dtype)
    if _private.itemsize(result.dtype) != _private.itemsize(x.dtype):
        raise UntraceableError("it views a tensor as a dtype of another width. Use astype.")
    return result


def _refuse_backward(*_: object, **__: object) -> None:
    raise UntraceableError("it runs a backward pass of its own. Return the loss instead.")


def _isinstance(item: object, classes: Any) -> bool:
    return isinstance(item, classes) or (
        type(item) is _Value and issubclass(paddle.Tensor, classes)
    )
