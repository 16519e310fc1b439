"""`broadcast`: one rank's model to the others, on `torch.distributed`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import msgspec
import torch
import torch.distributed as dist

from tensor_registry._errors import RegistryError
from tensor_registry._metadata.manifest import Manifest, distinct, stated_digests
from tensor_registry._metadata.snapshot import INTEGERS, Snapshot
from tensor_registry._network.wire import Refusal
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._tensors.chunks import (
    as_bytes,
    dense,
    editing,
    is_packed,
    mark_changed,
    memory,
    pieces,
    write,
)
from tensor_registry._tensors.memory import ALIGNMENT
from tensor_registry._transfer.receiver import Receiver
from tensor_registry._transfer.target import Target, writing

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
    ranks = _Ranks(src, group)
    if dist.get_rank() == src:
        _send(model, exclude, ranks)
    else:
        _receive(model, exclude, ranks)


def _send(model: object, exclude: Patterns, ranks: "_Ranks") -> None:
    with ranks.together():
        snapshot = Snapshot(model, Exclusion(exclude), INTEGERS)
        manifest = snapshot.digested()
    ranks.share(manifest.to_json().encode())
    with ranks.together():
        pass  # the other ranks may refuse it
    with writing("Broadcast again to repair it."):
        ranks.move(_buckets(manifest, snapshot.tensors), is_source=True)
        with ranks.together():
            later = snapshot.again()
            changes = snapshot.changes(later) or {
                path: "changed in the source"
                for path, digest in later.digests(later.tensors).items()
                if digest != manifest.tensors[path].digest
            }
            if changes:
                raise RegistryError("the source changed during the broadcast.", changes)


def _receive(model: object, exclude: Patterns, ranks: "_Ranks") -> None:
    with ranks.together():
        target = Target(model, Exclusion(exclude))
    text, edits = ranks.share(b""), ExitStack()
    with ranks.together():
        manifest = Manifest.from_json(text)
        digests = stated_digests(manifest)
        receiver = Receiver(target, manifest, lambda _: digests)
        places = {path: edits.enter_context(editing(it)) for path, it in receiver.places.items()}
    with writing("Broadcast again to repair it."):
        ranks.move(_buckets(manifest, places), is_source=False)
        with ranks.together():
            edits.close()
            receiver.finish(digests, {})


def _buckets(manifest: Manifest, tensors: Mapping[str, torch.Tensor]) -> Iterator[_Bucket]:
    """The same on every rank, whatever its strides and whichever tensors it wants."""
    bucket: _Bucket = []
    used = 0
    for path, info in distinct(manifest).items():
        width = info.torch_dtype.itemsize
        whole = dense(tensors[path]) if path in tensors else torch.empty(info.shape, device="meta")
        for piece in pieces(whole, _BUCKET_BYTES // width):
            size = piece.numel() * width
            # A large piece goes alone, so that it need not be copied.
            room = _BUCKET_BYTES if size > _BUCKET_BYTES // 8 else size + -size % ALIGNMENT
            if used + room > _BUCKET_BYTES:
                yield bucket
                bucket, used = [], 0
            bucket.append((used, size, piece if path in tensors else None))
            used += room
    if bucket:
        yield bucket


class _Ranks:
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
    def together(self) -> Iterator[None]:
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
            refusal = msgspec.json.decode(self.share(report, rank), type=Refusal)
            raise RegistryError(f"rank {rank}: {refusal.summary}", refusal.problems) from failure

    def share(self, data: bytes, src: int | None = None) -> bytes:
        src = self._src if src is None else src
        size = torch.tensor([len(data)], device=self._device)
        with _failures():
            dist.broadcast(size, src, self._group)
            padded = bytearray(data[: int(size)].ljust(int(size)))
            carrier = torch.frombuffer(padded, dtype=torch.uint8).to(self._device)
            dist.broadcast(carrier, src, self._group)
        return bytes(memory(carrier.cpu()))

    def move(self, buckets: Iterator[_Bucket], *, is_source: bool) -> None:
        staging = torch.empty(_BUCKET_BYTES, dtype=torch.uint8, device=self._device)
        for bucket in buckets:
            offset, size, last = bucket[-1]
            carrier, slots = staging[: offset + size], []
            if not offset and last is not None and last.device == self._device and is_packed(last):
                carrier = as_bytes(last)
                if not is_source:
                    mark_changed(last)
            else:
                slots = [
                    (staging[start : start + length].view(piece.dtype).view(piece.shape), piece)
                    for start, length, piece in bucket
                    if piece is not None
                ]
            for slot, piece in slots if is_source else ():
                write(slot, piece)
            with _failures(), torch.inference_mode():
                dist.broadcast(carrier, self._src, self._group)
            for slot, piece in () if is_source else slots:
                write(piece, slot)


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RegistryError(f"a collective failed, as when a rank dies ({error}).") from error
