"""Puts the simulated runtime behind `torch.cuda` and `torch.accelerator`."""

import struct
from functools import wraps
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors

from toolkit_testing.simulated_gpu import DEVICE_COUNT, autograd, kernels, memory, nccl
from toolkit_testing.simulated_gpu import runtime as cuda

_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_RANDOM_STATE = struct.Struct("<QQ")  # the seed and the offset, as torch stores CUDA's
_PINNING_FACTORIES = "empty", "empty_like", "empty_strided", "full", "ones", "tensor", "zeros"
_CYCLES_PER_SECOND = 1e9


class _Runtime(cuda.Runtime):
    """torch's C++ keeps the current device, since its device guards change it."""

    def current_device(self):
        return torch._C._accelerator_getDeviceIndex()

    def set_device(self, device):
        torch._C._accelerator_setDeviceIndex(device)


RUNTIME = _Runtime(DEVICE_COUNT)
KERNELS = kernels.Kernels(RUNTIME)


def install():
    if not (torch.version.cuda and hasattr(torch._C, "_ensureCUDADeviceGuardSet")):
        raise RuntimeError(
            f"the simulated GPUs need a recent CUDA build of torch, not {torch.__version__}. "
            "Use the one that `scripts/nox -s venv` installs. It needs no driver."
        )
    torch._C._ensureCUDADeviceGuardSet()  # device guards that call no driver, as for fake tensors
    KERNELS.install()
    autograd.install()
    _replace_devices()
    _replace_streams()
    _replace_memory()
    _replace_generators()
    nccl.install(RUNTIME)
    # These choose a kernel that has no CPU twin.
    torch.backends.cudnn.enabled = False
    for kind in "flash", "mem_efficient", "cudnn":
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)


def _replace(module, **attributes):
    for name, value in attributes.items():
        if not hasattr(module, name):
            raise RuntimeError(f"torch {torch.__version__} has no {module.__name__}.{name}")
        setattr(module, name, value)


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return RUNTIME.current_device() if index is None else index


def _replace_devices():
    def current_device():
        RUNTIME.initialize()
        return RUNTIME.current_device()

    def set_device(device):
        RUNTIME.use(_index(device))
        RUNTIME.set_device(_index(device))

    def exchange_device(index):
        if index < 0:
            return -1
        earlier = current_device()
        RUNTIME.set_device(index)
        return earlier

    def set_sync_debug_mode(mode):
        RUNTIME.sync_debug_mode = _SYNC_DEBUG_MODES.get(mode, mode)

    properties = SimpleNamespace(
        name="Simulated GPU",
        major=9,
        minor=0,
        multi_processor_count=1,
        total_memory=memory.TOTAL_BYTES,
    )
    for module in torch.cuda, torch.accelerator:
        _replace(module, is_available=lambda: True, device_count=lambda: DEVICE_COUNT)
        _replace(module, synchronize=lambda device=None: RUNTIME.synchronize(_index(device)))
    _replace(torch.accelerator, current_device_index=current_device, set_device_index=set_device)
    _replace(
        torch._C,
        _cuda_hasPrimaryContext=RUNTIME.contexts.__contains__,
        _get_accelerator=lambda: torch.device("cuda"),
    )
    _replace(
        torch.cuda,
        _lazy_init=RUNTIME.initialize,
        _is_in_bad_fork=RUNTIME.is_in_bad_fork,
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        is_initialized=RUNTIME.is_initialized,
        current_device=current_device,
        set_device=set_device,
        get_device_properties=lambda device=None: properties,
        set_sync_debug_mode=set_sync_debug_mode,
        get_sync_debug_mode=lambda: RUNTIME.sync_debug_mode,
    )


class Stream(cuda.Stream):
    def __init__(self, device=None, priority=0):
        super().__init__(RUNTIME, _index(device))


class Event(cuda.Event):
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        super().__init__(RUNTIME, enable_timing)


def _replace_streams():
    def current_stream(device=None):
        RUNTIME.initialize()
        return RUNTIME.current_stream(_index(device))

    cuda.Stream.device = property(lambda stream: torch.device("cuda", stream.device_index))
    cuda.Stream.device_type = int(torch.autograd.DeviceType.CUDA)
    for module in torch.cuda, torch.accelerator:
        _replace(module, current_stream=current_stream, set_stream=RUNTIME.set_stream)
    _replace(
        torch.cuda,
        Stream=Stream,
        Event=Event,
        stream=RUNTIME.using_stream,
        default_stream=lambda device=None: RUNTIME.default_stream(_index(device)),
        is_current_stream_capturing=lambda: False,
        _sleep=lambda cycles: current_stream().occupy(cycles / _CYCLES_PER_SECOND),
    )
    _replace(torch.Tensor, record_stream=lambda tensor, stream: None)


def _replace_memory():
    def reset_peak(device=None):
        memory.peak[_index(device)] = memory.allocated[_index(device)]

    def set_fraction(fraction, device=None):
        memory.limit[_index(device)] = fraction * memory.TOTAL_BYTES

    for module in torch.cuda, torch.accelerator:
        _replace(module, empty_cache=lambda: None, reset_peak_memory_stats=reset_peak)
        for kind in "allocated", "reserved":
            readers = {
                f"memory_{kind}": lambda device=None: memory.allocated[_index(device)],
                f"max_memory_{kind}": lambda device=None: memory.peak[_index(device)],
            }
            _replace(module, **readers)
    _replace(torch.cuda, set_per_process_memory_fraction=set_fraction)
    _device_constructors()  # it caches the factories that a default device applies to
    _replace(torch, **{name: _pinning(getattr(torch, name)) for name in _PINNING_FACTORIES})

    storage = torch.UntypedStorage
    resize, size = storage.resize_, storage.size

    def resize_storage(self, size):
        (memory.resize_storage if hasattr(self, "charge") else resize)(self, size)
        return self

    def new_storage(cls, *args, device=None, **options):
        """`torch.load` and `deepcopy` allocate this way, and not through an op."""
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
        options |= {} if device is None else {"device": device}
        return torch._C.StorageBase.__new__(cls, *args, **options)

    _replace(
        storage,
        __new__=staticmethod(new_storage),
        resize_=resize_storage,
        size=lambda self: self.charge.size if hasattr(self, "charge") else size(self),
    )


def _pinning(factory):
    @wraps(factory)
    def make(*args, pin_memory=False, **options):
        tensor = factory(*args, **options)
        if pin_memory and not tensor.is_cpu:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return memory.pin(tensor) if pin_memory else tensor

    return make


def _replace_generators():
    states = KERNELS.random_states

    def get_rng_state(device=None):
        RUNTIME.initialize()
        packed = _RANDOM_STATE.pack(*states[_index(device)])
        return torch.frombuffer(bytearray(packed), dtype=torch.uint8)

    def set_rng_state(state, device=None):
        states[_index(device)] = _RANDOM_STATE.unpack(bytes(state.tolist()))

    def manual_seed(seed, devices=None):
        states.update(dict.fromkeys(devices or [_index()], (seed % 2**64, 0)))

    for module in torch.cuda, torch.cuda.random:
        _replace(
            module,
            get_rng_state=get_rng_state,
            set_rng_state=set_rng_state,
            manual_seed=manual_seed,
            manual_seed_all=lambda seed: manual_seed(seed, list(states)),
        )
