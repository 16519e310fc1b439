"""Lets the autograd engine run with no driver.

Before a backward pass, it asks the driver which devices have a context, through a virtual method
that Python cannot replace. So torch's CUDA hooks get a method table whose answer is "none".
"""

import ctypes
import re
from pathlib import Path

import torch

_TORCH = Path(torch.__file__).parent
_GET_CUDA_HOOKS = "_ZN2at6detail12getCUDAHooksEv"
_PREFIX_SLOTS = 2  # the type information that comes before the methods
_table = (ctypes.c_void_p * 128)()  # more slots than the hooks have methods


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)
def _has_primary_context(hooks, device):
    return False


def install():
    header = (_TORCH / "include/ATen/detail/AcceleratorHooksInterface.h").read_text()
    methods = re.findall(r"(?m)^\s*virtual [^(]*?(\w+)\(", header)
    slot = methods.index("hasPrimaryContext") + 1  # the destructor takes two slots

    get_hooks = ctypes.CDLL(str(_TORCH / "lib/libtorch_cpu.so"))[_GET_CUDA_HOOKS]
    get_hooks.restype = ctypes.c_void_p
    table_pointer = ctypes.c_void_p.from_address(get_hooks())
    prefix = _PREFIX_SLOTS * ctypes.sizeof(ctypes.c_void_p)
    ctypes.memmove(_table, table_pointer.value - prefix, ctypes.sizeof(_table))
    _table[_PREFIX_SLOTS + slot] = ctypes.cast(_has_primary_context, ctypes.c_void_p)
    table_pointer.value = ctypes.addressof(_table) + prefix
    # The hooks' destructor runs after the interpreter has freed its objects, and reads the table.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_table))
