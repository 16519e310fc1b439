"""Replaces each CUDA kernel by the CPU's, behind the checks that CUDA would make."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch

from toolkit_testing.simulated_gpu import memory

# Their CPU kernels change only a tensor's sizes and strides.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_VIEWS |= {"set_", "is_set_to"}
# The host needs a value, or the size of the result.
_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique"}
_SYNCING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
# Their indices may be on the CPU, and a mask among them costs a sync.
_INDEXING = {"index", "index_put_", "_index_put_impl_"}

_libraries = []  # a registration lasts as long as its library


def register(op, kernel, key="CUDA"):
    library = torch.library.Library(op.namespace, "IMPL")
    _libraries.append(library)

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction():  # a default device does not reach into a kernel
            return kernel(*args, **kwargs)

    with warnings.catch_warnings(action="ignore"):  # about replacing a kernel
        library.impl(op, run, key, allow_override=True)


def operators(namespace):
    """Yield the ops that have a kernel of their own, and are not made of other ops."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        if space == namespace and (has_kernel(full_name, "CPU") or has_kernel(full_name, "CUDA")):
            name, _, overload = rest.partition(".")
            yield getattr(getattr(getattr(torch.ops, space), name), overload or "default")


class Kernels:
    """The kernels of one process.

    Attributes:
        random_states: For each device, the seed and the offset of its generator.
    """

    def __init__(self, runtime):
        self._runtime = runtime
        self.random_states = dict.fromkeys(range(runtime.device_count), (0, 0))

    def install(self):
        aten = torch.ops.aten
        special = {
            aten.copy_.default: self._copy,
            aten._to_copy.default: self._to_copy,
            aten.resize_.default: self._resize,
        }
        for op in {*operators("aten"), *special}:
            register(op, special.get(op) or self.kernel_for(op))
        register(aten.is_pinned.default, memory.is_pinned, "CPU")
        register(aten._pin_memory.default, lambda tensor, *_: memory.pin(tensor.clone()), "CPU")

    def kernel_for(self, op):
        name = op._schema.name.partition("::")[2]
        # The CPU's `_foreach_` kernels call the plain op on each tensor, wherever that is.
        if name in _VIEWS or name.startswith("_foreach_"):
            return partial(op.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))
        return partial(self._run, op, name)

    def _run(self, op, name, /, *args, **kwargs):
        arguments = _leaves([*args, *kwargs.values()])
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        device = self._resolve(kwargs.get("device") or next(t for t in tensors if t.is_cuda).device)
        if name in _INDEXING:
            syncs = any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1])
        else:
            syncs = name in _SYNCING
            _check_devices(op, tensors, device)
        if any(isinstance(value, torch.Generator) for value in arguments):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if syncs:
            self._runtime.current_stream(device.index).synchronize()

        host_args = _map(memory.on_host, args)
        host_kwargs = {key: _map(memory.on_host, value) for key, value in kwargs.items()}
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        with self._generator_of(device) if is_random else nullcontext():
            result = _overload_for(op, args)(*host_args, **host_kwargs)

        originals = {}
        hosts = _leaves([*host_args, *host_kwargs.values()])
        for original, host in zip(arguments, hosts, strict=True):
            if isinstance(original, torch.Tensor):
                originals[id(host)] = original
                if original.shape != host.shape:  # an `out` that the kernel resized
                    original.set_(memory.allocate(host, device))

        def on_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            return (
                originals[id(value)] if id(value) in originals else memory.allocate(value, device)
            )

        return _map(on_device, result) if op._schema.returns else None

    def _resolve(self, device):
        index = self._runtime.current_device() if device.index is None else device.index
        self._runtime.use(index)
        return torch.device("cuda", index)

    @contextmanager
    def _generator_of(self, device):
        seed, offset = self.random_states[device.index]
        self.random_states[device.index] = seed, offset + 4  # CUDA's offsets are multiples of 4
        hosts_state = torch.get_rng_state()
        torch.default_generator.manual_seed(hash((seed, offset)))
        try:
            yield
        finally:
            torch.set_rng_state(hosts_state)

    def _copy(self, target, source, non_blocking=False):
        if target.is_meta:
            return target
        for tensor in source, target:
            if tensor.is_cuda:
                stream = self._runtime.current_stream(self._resolve(tensor.device).index)
        destination, values = memory.on_host(target).detach(), memory.on_host(source).detach()
        if target.is_cpu and non_blocking and memory.is_pinned(target):
            stream.defer(partial(destination.data.copy_, values.clone()))
            return target
        # CUDA never leaves a copy to pageable memory in the queue.
        if target.numel() and (target.is_cpu or (source.is_cpu and not non_blocking)):
            stream.synchronize()
        destination.copy_(values)
        return target

    def _to_copy(self, tensor, *, non_blocking=False, pin_memory=None, **options):
        result = torch.empty_like(tensor, **options)
        if result.is_cpu and non_blocking:
            # Until the copy lands, a reader sees these bytes.
            memory.pin(result).untyped_storage().fill_(0x7F)
        return result.copy_(tensor, non_blocking)

    def _resize(self, tensor, size, memory_format=None):
        grown = torch.empty(size, dtype=tensor.dtype, device=memory.CPU)
        if grown.numel() <= tensor.numel():
            return tensor.as_strided_(size, grown.stride())
        grown.view(-1)[: tensor.numel()] = memory.on_host(tensor).reshape(-1)
        return tensor.set_(memory.allocate(grown, tensor.device))


def _leaves(value):
    """An op's arguments nest only in lists, for which torch's pytrees are several times slower."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _map(function, value):
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _check_devices(op, tensors, device):
    for tensor in tensors:
        is_scalar = tensor.is_cpu and tensor.ndim == 0
        if tensor.device != device and not is_scalar:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {tensor.device}! (in {op})"
            )


def _overload_for(op, args):
    """Python passes a wrapped number, as in `x % 2`, as a number, which needs another overload."""
    for is_tensor, value in zip(_tensor_parameters(op), args, strict=False):
        if is_tensor and not isinstance(value, torch.Tensor):
            return op.overloadpacket
    return op


@cache
def _tensor_parameters(op):
    return [str(parameter.type) == "Tensor" for parameter in op._schema.arguments]
