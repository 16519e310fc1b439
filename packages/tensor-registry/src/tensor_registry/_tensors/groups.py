"""Chooses the device on which this rank gives tensors to a process group."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from tensor_registry import _private

CPU = torch.device("cpu")


def message_device(group: dist.ProcessGroup | None, in_use: Iterable[torch.device]) -> torch.device:
    """Return the device for a few bytes that the host reads: the CPU, if the group serves it."""
    backends = _backends(group)
    return CPU if "cpu" in backends else device_of_type(next(iter(backends)), group, in_use)


def all_gather_bytes(
    data: bytes, group: dist.ProcessGroup, in_use: Iterable[torch.device]
) -> list[bytes]:
    """Return every rank's bytes, which must not be empty. Nothing is pickled."""
    device = message_device(group, in_use)
    sizes = [torch.empty(1, dtype=torch.int64, device=device) for _ in range(group.size())]
    dist.all_gather(sizes, torch.tensor([len(data)], device=device), group)
    lengths = torch.cat(sizes).tolist()
    ours = torch.frombuffer(bytearray(data.ljust(max(lengths))), dtype=torch.uint8).to(device)
    gathered = [torch.empty_like(ours) for _ in lengths]
    dist.all_gather(gathered, ours, group)
    return [x.cpu().numpy()[:n].tobytes() for x, n in zip(gathered, lengths, strict=True)]


def accelerator_type(group: dist.ProcessGroup | None) -> str | None:
    """Return the type of accelerator whose memory the group sends with no copy to the host."""
    accelerator = torch.accelerator.current_accelerator()
    is_direct = accelerator and _backends(group).get(accelerator.type, "gloo") != "gloo"
    return accelerator.type if accelerator and is_direct else None


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    return dict(item.split(":") for item in dist.get_backend_config(group).split(","))


def device_of_type(
    kind: str, group: dist.ProcessGroup | None, in_use: Iterable[torch.device]
) -> torch.device:
    """Return this rank's accelerator in a group. `in_use` has the devices of the caller's tensors.

    A group that is bound to a device takes no other. An unbound one needs another device on each
    rank. The current one is only the last resort, since it is the first GPU on every rank of a
    program that never sets it.
    """
    bound: torch.device | None = (group or dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
    if bound is not None and bound.type == kind:
        return bound
    current = torch.device(kind, torch.accelerator.current_device_index())
    candidates = [device for device in in_use if device.type == kind]
    if not candidates and kind == "cuda":
        candidates = _private.gpus_in_use()
    return current if current in candidates or not candidates else candidates[0]
