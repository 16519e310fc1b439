"""A Triton driver that compiles for sm_90, checks and records each launch, and interprets it."""

import threading
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

# Triton passes the grid, the stream, the function, two kinds of metadata and two hooks first.
_FIRST_ARGUMENT = 9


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
    from toolkit_testing.simulated_gpu import memory

    def call_helper(helper, *args, **kwargs):
        return _rewritten(helper.fn)(*args, **kwargs)

    with _interpreting, ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.JITFunction, "__call__", call_helper))
        # The helpers of the standard library name the language as `core`.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        run = interpreter.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)
        run(*map(memory.on_host, values))


@cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()
