"""modelexpress's `tensor_utils`, over this package's walk and digest.

These functions register hidden tensors so that other tools can see them. `tensor_registry.scan`
and `tensor_registry.copy` need none of that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import Any

import torch
from torch import nn

from tensor_registry._checksum.crc import tensor_crc
from tensor_registry._errors import RegistryError
from tensor_registry._introspect import safe_isinstance
from tensor_registry._registry import scan
from tensor_registry._scan.walk import Node, walk
from tensor_registry._tensors.memory import View, extent, has_data, require_data
from tensor_registry._tensors.parts import decompose
from tensor_registry.accelerators import AcceleratorBackend, CudaAcceleratorBackend

__all__ = [
    "adopt_hidden_tensors",
    "capture_tensor_attrs",
    "collect_module_tensors",
    "safe_checksum",
    "storage_view",
]

_MAX_DEPTH = 20


def _find_hidden_accel_tensors(
    obj: object, visited: set[int], accelerator_backend: AcceleratorBackend
) -> list[tuple[str, torch.Tensor]]:
    """The backend's non-empty tensors within 20 references of `obj`, each once, with their paths.

    Objects whose ids are in `visited` are passed over, and those that are entered are added.
    """
    return list(_find(obj, visited, accelerator_backend, _MAX_DEPTH))


def adopt_hidden_tensors(
    model: nn.Module, accelerator_backend: AcceleratorBackend | None = None
) -> int:
    """Register the tensors that `model` holds elsewhere as non-persistent buffers; count them.

    A buffer aliases the live tensor only until the model is moved or cast, so adopt last.
    """
    backend = _or_default(accelerator_backend)
    modules = list(model.modules())
    registered = _Registered()
    for tensor in chain(model.parameters(), model.buffers()):
        registered.add(tensor)
    visited, adopted = set(map(id, modules)), 0
    for module in modules:
        visited.remove(id(module))
        for path, tensor in list(_find(module, visited, backend, _MAX_DEPTH + 1)):
            if registered.add(tensor):
                name = "_mx_" + path.replace(".", "__dot__").replace("[", "").replace("]", "")
                names = chain([name], (f"{name}_{suffix}" for suffix in count()))
                free = next(candidate for candidate in names if not hasattr(module, candidate))
                module.register_buffer(free, tensor, persistent=False)
                adopted += 1
    return adopted


@contextmanager
def capture_tensor_attrs(
    backend: AcceleratorBackend | None = None,
    *,
    accelerator_backend: AcceleratorBackend | None = None,
) -> Iterator[None]:
    """While active, a backend tensor assigned to any module becomes a non-persistent buffer."""
    chosen = _or_default(backend, accelerator_backend)
    original = nn.Module.__setattr__

    def capture(self: nn.Module, name: str, value: Any) -> None:
        if (
            _is_bare_tensor(value)
            and _may_name_a_buffer(self, name)
            and chosen.is_accel_tensor(value)
        ):
            vars(self).pop(name, None)
            self.register_buffer(name, value, persistent=False)
        else:
            original(self, name, value)

    nn.Module.__setattr__ = capture  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.__setattr__ = original  # type: ignore[method-assign]


def collect_module_tensors(
    model: nn.Module,
    backend: AcceleratorBackend | None = None,
    *,
    accelerator_backend: AcceleratorBackend | None = None,
) -> dict[str, torch.Tensor]:
    """The backend's parameters and buffers by name, each as contiguous memory and each once.

    A non-contiguous tensor gives its whole storage, as `NAME.__storage`. One that is made of
    others, such as a torchao weight, gives those, as `NAME.PART`.
    """
    chosen = _or_default(backend, accelerator_backend)
    collected, spans = {}, set()
    for owner, registered in chain(model.named_parameters(), model.named_buffers()):
        if not chosen.is_accel_tensor(registered):
            continue
        for part, tensor in _dense_parts(registered).items():
            name = f"{owner}.{part}" if part else owner
            if not tensor.is_contiguous():
                name, tensor = f"{name}.__storage", storage_view(tensor)
            span = View.of(tensor)[:3] if _is_addressable(tensor) else name
            if span not in spans:
                spans.add(span)
                collected[name] = tensor.detach()
    return collected


def storage_view(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of the whole storage, which may hold more than the tensor."""
    if decompose(tensor).tensors.keys() != {""}:
        raise RegistryError("this tensor is made of others, and has no storage. Use scan(tensor).")
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def safe_checksum(tensor: torch.Tensor) -> str:
    """8 hex digits: the two halves of the tensor's CRC-64, folded together."""
    value = 0
    for part in _dense_parts(tensor).values():
        require_data(part)
        value = tensor_crc(part, value)
    return f"{(value >> 32 ^ value) & 0xFFFFFFFF:08x}"


def _or_default(*backends: AcceleratorBackend | None) -> AcceleratorBackend:
    return next((backend for backend in backends if backend is not None), CudaAcceleratorBackend())


def _is_bare_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter | nn.Buffer)


def _may_name_a_buffer(module: nn.Module, name: str) -> bool:
    """A name that is registered, or that the class defines, keeps its usual meaning."""
    if "." in name or hasattr(type(module), name):
        return False
    return name in vars(module) or not hasattr(module, name)


def _find(
    root: object, visited: set[int], backend: AcceleratorBackend, max_depth: int
) -> Iterator[tuple[str, torch.Tensor]]:
    for node in walk(root, visited, max_depth=max_depth):
        if (
            safe_isinstance(node.value, torch.Tensor)
            and id(node.value) not in visited
            and not node.readonly_reason
        ):
            # The walk marks what it enters. It must stay out of a tensor that is made of others.
            if node.depth == max_depth or not decompose(node.value).tensors:
                visited.add(id(node.value))
            if backend.is_accel_tensor(node.value) and node.value.numel():
                yield _flat_path(node), node.value


def _flat_path(node: Node) -> str:
    """As modelexpress spells it, so that both give a tensor the same name: `config_scale_t`."""
    steps = ["t"]
    while node.parent is not None:
        steps.append(str(node.key) if type(node.key) is str else node.step.strip(".[]"))
        node = node.parent
    return "_".join(reversed(steps))


def _dense_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    return dict(decompose(tensor).tensors or scan(tensor))


def _is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_mkldnn and has_data(tensor)


class _Registered:
    """The tensors that a transfer already carries."""

    def __init__(self) -> None:
        self._known: set[object] = set()
        self._reach: dict[tuple[str, int], int] = {}

    def add(self, tensor: torch.Tensor) -> bool:
        """Note a tensor. False if it was known, or is the front of one that was."""
        dense = decompose(tensor).tensors.get("")
        view = View.of(dense) if dense is not None and _is_addressable(dense) else None
        if (view or id(tensor)) in self._known:
            return False
        self._known.add(view or id(tensor))
        if dense is None or view is None:
            return True
        if view.end <= self._reach.get(view[:2], 0):
            return False
        if extent(dense) == dense.nbytes and not view.may_self_overlap():  # it has no gaps
            self._reach[view[:2]] = view.end
        return True
