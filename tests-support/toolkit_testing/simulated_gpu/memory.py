"""Device and pinned memory. A simulated GPU's tensor is host memory with a CUDA device's label."""

import ctypes
import weakref
from collections import Counter, defaultdict

import torch

CPU = torch.device("cpu")
TOTAL_BYTES = 80 << 30

# Where a DLTensor holds its device's type and index, and DLPack's codes for the types.
_DEVICE_OFFSET = 8
_DLPACK_TYPES = {"cpu": 1, "cuda": 2}
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

allocated, peak = Counter(), Counter()
limit = defaultdict(lambda: TOTAL_BYTES)


def relabel(tensor, device):
    """Return a tensor on `device` that shares this one's memory."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        plain = tensor.detach()
        torch._C._set_conj(plain, False)  # DLPack carries neither of these bits
        torch._C._set_neg(plain, False)
        capsule = torch._C._to_dlpack(plain)
        address = _capsule_address(capsule, b"dltensor") + _DEVICE_OFFSET
        label = (ctypes.c_int32 * 2).from_address(address)
        label[:] = _DLPACK_TYPES[device.type], device.index or 0
        result = torch._C._from_dlpack(capsule)
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result


def on_host(value):
    """Return an argument of a GPU's kernel as the CPU's kernel takes it."""
    if isinstance(value, torch.device):
        return CPU
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if value.numel() == 0:  # an `out` of no size may be resized, which borrowed memory cannot
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    return relabel(value, CPU)


def allocate(tensor, device):
    """Hand a new host tensor over to a GPU, and count it until it is freed."""
    result = relabel(tensor, device)
    storage = result.untyped_storage()
    storage.charge = charge = _Charge(device.index)
    weakref.finalize(storage, charge.set, 0).atexit = False
    charge.set(storage.nbytes())
    return result


def resize_storage(storage, size):
    """FSDP frees and refills a storage in place. Only the count changes, since the memory stays."""
    if size > torch.UntypedStorage.nbytes(storage):
        raise NotImplementedError("a simulated GPU's storage cannot grow past its first size")
    storage.charge.set(size)
    storage.nbytes = lambda: size


class _Charge:
    """The bytes of one storage."""

    def __init__(self, device):
        self._device = device
        self.size = 0

    def set(self, size):
        total = allocated[self._device] + size - self.size
        if size > self.size and total > limit[self._device]:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.size, allocated[self._device] = size, total
        peak[self._device] = max(peak[self._device], total)


def pin(tensor):
    _use_any_context(_runtime())
    tensor.untyped_storage().is_page_locked = True
    return tensor


def is_pinned(tensor, device=None):
    runtime = _runtime()
    if runtime.is_initialized() or runtime.is_in_bad_fork():  # or else torch asks no driver
        _use_any_context(runtime)
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


def _use_any_context(runtime):
    """The driver's calls for pinned memory create a context on the current GPU if none has one."""
    runtime.use(min(runtime.contexts, default=runtime.current_device()))


def _runtime():
    from toolkit_testing.simulated_gpu.torch_api import RUNTIME  # which imports this module

    return RUNTIME
