"""`broadcast`: one rank's model to the others, on `torch.distributed`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import msgspec
import torch
import torch.distributed as dist

from tensor_registry._errors import RegistryError
from tensor_registry._metadata.manifest import Manifest, stored_digests, unique_tensors
from tensor_registry._metadata.snapshot import INTEGERS, Snapshot
from tensor_registry._network.wire import Refusal
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._tensors.chunks import (
    as_bytes,
    as_memoryview,
    bump_version,
    copy_bits,
    is_row_major,
    iter_chunks,
    to_strided,
    writable_view,
)
from tensor_registry._tensors.memory import ALIGNMENT
from tensor_registry._transfer.receiver import Receiver
from tensor_registry._transfer.target import Target, incomplete_on_error

_BUCKET_BYTES = 16 << 20

_Bucket = list[tuple[int, int, torch.Tensor | None]]
"""Each piece's offset and size, and this rank's tensor for it, unless it does not want one."""


def broadcast(
    model: object, src: int = 0, group: dist.ProcessGroup | None = None, *, exclude: Patterns = ()
) -> None:
    """Make `model` on every rank equal to the one on rank `src`, in place, as `copy` would.

    Every rank of the group must make the call. When one raises, all do.

    Args:
        model: A model of the same structure on each rank.
        src: The source's global rank, as in `torch.distributed.broadcast`.
        group: By default, the whole world.
        exclude: Paths to leave alone, as for `scan`.

    Raises:
        RegistryError: No rank's model has then changed, unless the message says that the target
            is incomplete.
    """
    collectives = _Collectives(src, group)
    if dist.get_rank() == src:
        _send(model, exclude, collectives)
    else:
        _receive(model, exclude, collectives)


def _send(model: object, exclude: Patterns, collectives: "_Collectives") -> None:
    with collectives.sharing_errors():
        snapshot = Snapshot(model, Exclusion(exclude), INTEGERS)
        manifest = snapshot.manifest_with_digests()
    collectives.broadcast_bytes(manifest.to_json().encode())
    with collectives.sharing_errors():
        pass  # the other ranks may refuse it
    with incomplete_on_error("Broadcast again to repair it."):
        collectives.broadcast_buckets(_buckets(manifest, snapshot.tensors), is_source=True)
        with collectives.sharing_errors():
            later = snapshot.rescan()
            changes = snapshot.changes(later) or {
                path: "changed in the source"
                for path, digest in later.digests(later.tensors).items()
                if digest != manifest.tensors[path].digest
            }
            if changes:
                raise RegistryError("the source changed during the broadcast.", changes)


def _receive(model: object, exclude: Patterns, collectives: "_Collectives") -> None:
    with collectives.sharing_errors():
        target = Target(model, Exclusion(exclude))
    text, edits = collectives.broadcast_bytes(b""), ExitStack()
    with collectives.sharing_errors():
        manifest = Manifest.from_json(text)
        digests = stored_digests(manifest)
        receiver = Receiver(target, manifest, lambda _: digests)
        destinations = {
            path: edits.enter_context(writable_view(tensor))
            for path, tensor in receiver.destinations.items()
        }
    with incomplete_on_error("Broadcast again to repair it."):
        collectives.broadcast_buckets(_buckets(manifest, destinations), is_source=False)
        with collectives.sharing_errors():
            edits.close()
            receiver.finish(digests, {})


def _buckets(manifest: Manifest, tensors: Mapping[str, torch.Tensor]) -> Iterator[_Bucket]:
    """The same on every rank, whatever its strides and whichever tensors it wants."""
    bucket: _Bucket = []
    used = 0
    for path, info in unique_tensors(manifest).items():
        width = info.torch_dtype.itemsize
        full = (
            to_strided(tensors[path]) if path in tensors else torch.empty(info.shape, device="meta")
        )
        for chunk in iter_chunks(full, _BUCKET_BYTES // width):
            size = chunk.numel() * width
            # A large piece goes alone, so that it need not be copied.
            room = _BUCKET_BYTES if size > _BUCKET_BYTES // 8 else size + -size % ALIGNMENT
            if used + room > _BUCKET_BYTES:
                yield bucket
                bucket, used = [], 0
            bucket.append((used, size, chunk if path in tensors else None))
            used += room
    if bucket:
        yield bucket


class _Collectives:
    """The collectives of a broadcast. Nothing that they carry is a pickle."""

    def __init__(self, src: int, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RegistryError("broadcast needs torch.distributed.init_process_group() first.")
        if not isinstance(group, dist.ProcessGroup | int | None):  # a non-member is given an int
            raise RegistryError(
                f"group takes a process group, such as mesh.get_group(), not {group!r}."
            )
        if dist.get_rank(group) < 0:
            raise RegistryError("this rank is not in the group, so it must not call broadcast.")
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        if src not in self._members:
            raise RegistryError(f"src is a global rank of the group, {self._members}, not {src!r}.")
        self._src, self._group = int(src), group
        backends = dict(item.split(":") for item in dist.get_backend_config(group).split(","))
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._device = torch.device("cpu")
        if accelerator and backends.get(accelerator.type, "gloo") != "gloo":
            self._device = torch.device(accelerator.type, torch.accelerator.current_device_index())

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If the block raises on any rank, every rank raises the first one's error."""
        failure, report = None, b""
        try:
            yield
        except Exception as error:
            failure = error
            known = error if isinstance(error, RegistryError) else RegistryError(f"{error!r}.")
            report = msgspec.json.encode(Refusal(known.summary, known.problems))
        first = torch.tensor([dist.get_rank() if report else 2**62], device=self._device)
        with _failures():
            dist.all_reduce(first, dist.ReduceOp.MIN, self._group)
        if (rank := int(first)) in self._members:
            refusal = msgspec.json.decode(self.broadcast_bytes(report, rank), type=Refusal)
            raise RegistryError(f"rank {rank}: {refusal.summary}", refusal.problems) from failure

    def broadcast_bytes(self, data: bytes, src: int | None = None) -> bytes:
        src = self._src if src is None else src
        size = torch.tensor([len(data)], device=self._device)
        with _failures():
            dist.broadcast(size, src, self._group)
            padded = bytearray(data[: int(size)].ljust(int(size)))
            buffer = torch.frombuffer(padded, dtype=torch.uint8).to(self._device)
            dist.broadcast(buffer, src, self._group)
        return bytes(as_memoryview(buffer.cpu()))

    def broadcast_buckets(self, buckets: Iterator[_Bucket], *, is_source: bool) -> None:
        staging = torch.empty(_BUCKET_BYTES, dtype=torch.uint8, device=self._device)
        for bucket in buckets:
            offset, size, last = bucket[-1]
            buffer, slots = staging[: offset + size], []
            if (
                not offset
                and last is not None
                and last.device == self._device
                and is_row_major(last)
            ):
                buffer = as_bytes(last)
                if not is_source:
                    bump_version(last)
            else:
                slots = [
                    (staging[start : start + length].view(chunk.dtype).view(chunk.shape), chunk)
                    for start, length, chunk in bucket
                    if chunk is not None
                ]
            for slot, chunk in slots if is_source else ():
                copy_bits(slot, chunk)
            with _failures(), torch.inference_mode():
                dist.broadcast(buffer, self._src, self._group)
            for slot, chunk in () if is_source else slots:
                copy_bits(chunk, slot)


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RegistryError(f"a collective failed, as when a rank dies ({error}).") from error
