"""Simulated GPUs: `torch.cuda` with CUDA's rules, the CPU's kernels and real values.

They make a wrong device, a hidden host sync or a full-size allocation fail with no hardware. A test
uses torch's own API for those, such as `set_sync_debug_mode` and `max_memory_allocated`, so the
same body runs on a real GPU. `pytest --simulate-gpus` turns them on. docs/gpu.md has their limits.
"""

import os
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

DEVICE_COUNT = 4

# By library, the module here whose `install` adapts it once it has been imported.
_ADAPTERS = {"torch": "torch_api", "triton": "triton_driver", "bitsandbytes": "bitsandbytes_ops"}


def is_enabled():
    return any(isinstance(finder, _AdaptOnImport) for finder in sys.meta_path)


def enable():
    """Simulate GPUs in this process and in every Python that it starts. It cannot be undone."""
    if is_enabled():
        return
    if imported := _ADAPTERS.keys() & sys.modules.keys():
        raise RuntimeError(f"enable the simulated GPUs before importing {', '.join(imported)}")
    here = Path(__file__).parent
    paths = [str(here / "startup"), str(here.parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch simulates devices only where it finds none
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # its generated code calls CUDA directly
    sys.meta_path.insert(0, _AdaptOnImport())


class _AdaptOnImport:
    """An import hook, so that a process which imports no framework stays light."""

    def __init__(self):
        self._finding = set()

    def find_spec(self, name, path=None, target=None):
        if name not in _ADAPTERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.remove(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adapt(module):
                with _hidden_from(name):
                    execute(module)
                import_module(f"{__name__}.{_ADAPTERS[name]}").install()

            spec.loader.exec_module = execute_and_adapt
        return spec


def _hidden_from(library):
    """bitsandbytes would load its CUDA library, in place of the CPU's, if it found a GPU."""
    if library == "bitsandbytes":
        from unittest import mock  # it is slow to import, and every process loads this file

        return mock.patch("torch.cuda.is_available", return_value=False)
    return nullcontext()
