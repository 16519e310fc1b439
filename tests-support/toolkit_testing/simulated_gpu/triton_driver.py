"""A Triton driver that compiles for sm_90, checks and records each launch, and interprets it."""

import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import interpreter

# Triton passes the grid, the stream, the function, two kinds of metadata and two hooks first.
_FIRST_ARGUMENT = 9

# The interpreter has none of libdevice's functions. These are NumPy's names for the common ones.
_LIBDEVICE = {
    **{name: name for name in ("ceil", "copysign", "floor", "fmod", "hypot", "rint", "trunc")},
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "sqrt")},
    **{name: name for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "pow": "power",
}


class Launch(NamedTuple):
    kernel: str
    device: int
    grid: tuple[int, int, int]
    fault: str | None  # why a GPU would have failed


launches: list[Launch] = []
"""Every launch of this process. A fault stays here even if its caller swallows the exception."""

_interpreting = threading.Lock()  # the interpreter patches the language while it runs


def install():
    triton.runtime.driver.set_active(_Driver())


class _Driver:
    utils = SimpleNamespace(
        # The module, the function, its registers and spills, and the most threads in a block.
        load_binary=lambda *_: (object(), 1, 0, 0, 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
    )

    def get_current_device(self):
        import torch  # which may be what is importing Triton

        return torch.cuda.current_device()

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_benchmarker(self):
        """Autotuning finds every configuration equally fast, and so compiles only the first."""
        return lambda call, **_: [1.0] * 3

    def launcher_cls(self, source, metadata):
        def launch(*arguments):
            grid, values = arguments[:3], arguments[_FIRST_ARGUMENT:]
            device = self.get_current_device()
            fault = _fault_in(values, device)
            launches.append(Launch(metadata.name, device, grid, fault))
            if fault:
                raise RuntimeError(f"CUDA error: {metadata.name} was launched on {fault}")
            _interpret(source.fn, grid, values)

        return launch


def _fault_in(values, device):
    for tensor in (value for value in values if hasattr(value, "data_ptr")):
        if tensor.numel() and not tensor.data_ptr():
            return f"a null pointer, that of a {type(tensor).__name__} on {tensor.device}"
        if str(tensor.device) != f"cuda:{device}":
            return f"a tensor on {tensor.device}, while cuda:{device} is current"
    return None


def _interpret(kernel, grid, values):
    import torch

    from toolkit_testing.simulated_gpu import memory

    def call_helper(helper, *args, **kwargs):
        return _rewritten(helper.fn)(*args, **kwargs)

    builder = interpreter.interpreter_builder
    functions = {name: partial(_call_numpy, twin) for name, twin in _LIBDEVICE.items()}
    replacements = [
        mock.patch.object(triton.JITFunction, "__call__", call_helper),
        mock.patch.multiple(libdevice, **functions),
        mock.patch.multiple(
            builder,
            cast_impl=partial(_cast, builder.cast_impl),
            # These checks compute conditions for assertions that are off.
            options=replace(builder.options, sanitize_overflow=False),
        ),
    ]
    with _interpreting, ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        stack.enter_context(torch._C._DisableTorchDispatch())  # no mode sees into a kernel
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(np.errstate(all="ignore"))  # masked lanes may divide by zero
        # The helpers of the standard library name the language as `core`.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        run = interpreter.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)
        run(*map(memory.on_host, values))


def _call_numpy(name, *arguments):
    tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
    dtype = tensors[0].dtype
    data = getattr(np, name)(*(tensor.handle.data for tensor in tensors))
    handle = interpreter.TensorHandle(data.astype(tensors[0].handle.data.dtype), dtype)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if is_block else dtype)


def _cast(stock_cast, source, target):
    """A GPU rounds to the nearest even bfloat16, where the interpreter truncates."""
    types = source.dtype.scalar, target.scalar
    if types == (tl.float32, tl.bfloat16):
        bits = source.data.view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        data = np.where(np.isnan(source.data), 0x7FFF, rounded).astype(np.uint16)
    elif types == (tl.bfloat16, tl.float32):  # the stock cast is right, but slow
        data = (source.data.astype(np.uint32) << 16).view(np.float32)
    else:
        return stock_cast(source, target)
    return interpreter.TensorHandle(data, target.scalar)


@cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()
