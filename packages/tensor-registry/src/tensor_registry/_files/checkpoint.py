"""Opens the files that users keep: a saved model, an ordinary checkpoint, or a manifest."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath

import msgspec
import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import DamagedFileError, RegistryError
from tensor_registry._files import safetensors
from tensor_registry._files.safetensors import Cursor, Reader, as_registry_error, open_file
from tensor_registry._metadata.manifest import (
    Manifest,
    TensorInfo,
    decode_text,
    first_path,
    unique_tensors,
    with_digests,
)
from tensor_registry._tensors.chunks import as_memoryview

Location = str | os.PathLike[str]

_MANIFEST, _MANIFEST_DIGEST = "tensor_registry.manifest", "tensor_registry.manifest_digest"
_INDEX = "*.safetensors.index.json"
_SHARD = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.safetensors)")
_JSON_STARTS = (b"{", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")


def to_path(location: Location) -> Path:
    if not isinstance(location, str | os.PathLike) or "\0" in str(location):
        raise RegistryError(f"a path is needed, and {location!r:.80} is not one.")
    return Path(os.path.expanduser(location))  # noqa: PTH111 (Path's raises for "~name")


def stored_tensors(manifest: Manifest) -> dict[str, TensorInfo]:
    """Return the tensors whose bytes a saved model's file holds, by safetensors key."""
    return {key_of(path): info for path, info in unique_tensors(manifest).items()}


def key_of(path: str) -> str:
    """Return a path's safetensors key, which must not be the reserved name of the metadata."""
    return f"{path}~0" if path == safetensors.METADATA else path


def metadata(manifest: Manifest) -> dict[str, str]:
    text = manifest.to_json()
    return {"format": "pt", _MANIFEST: text, _MANIFEST_DIGEST: _text_digest(text)}


def _text_digest(text: str) -> str:
    return crc.to_hex(crc.buffers_crc([text.encode()]))


class Checkpoint:
    """One or several open safetensors files."""

    def __init__(self, readers: list[Reader]) -> None:
        self.readers = readers
        self._reader_of: dict[str, Reader] = {}
        for reader in readers:
            for key in reader.slots:
                if (other := self._reader_of.setdefault(key, reader)) is not reader:
                    raise RegistryError(
                        f"{other.path} and {reader.path} both hold {key}, so they are not shards "
                        "of one checkpoint. Name one file."
                    )
        has_manifest = {_MANIFEST, _MANIFEST_DIGEST} & readers[0].metadata.keys()
        if has_manifest and len(readers) == 1:
            self.manifest = _embedded_manifest(readers[0])
        else:
            tensors = {key: reader.slots[key].describe() for key, reader in self._reader_of.items()}
            self.manifest = Manifest(tensors=tensors, has_all_scalars=False, is_complete=False)

    def cursor(self, path: str) -> Cursor:
        key = key_of(first_path(self.manifest, path))
        return self._reader_of[key].cursor(key)

    def read(self, path: str) -> torch.Tensor:
        info = self.manifest.tensors[path]
        tensor = torch.empty(info.shape, dtype=info.torch_dtype, device="cpu")
        self.cursor(path).read_into(as_memoryview(tensor))
        return tensor

    def verified(self) -> Manifest:
        """Read every byte and return the manifest with digests. Raise if stored ones differ."""
        found = {key: value for reader in self.readers for key, value in reader.digests().items()}
        if not self.manifest.is_complete:
            return with_digests(self.manifest, found)
        if wrong := {
            path: f"has digest {found[key_of(path)]}, and was saved with {info.digest}"
            for path, info in unique_tensors(self.manifest).items()
            if found[key_of(path)] != info.digest
        }:
            raise self.readers[0].damaged("is corrupt", wrong)
        return self.manifest


def _embedded_manifest(reader: Reader) -> Manifest:
    """Return the manifest that `save` put in a file, after checking it against the header."""
    text = reader.metadata.get(_MANIFEST, "")
    if _text_digest(text) != reader.metadata.get(_MANIFEST_DIGEST):
        raise reader.damaged("has a corrupt manifest")
    manifest = _parse_manifest(text, reader.path)
    planned = safetensors.plan_slots(stored_tensors(manifest))
    expected = {key: (slot.dtype, slot.shape) for key, slot in planned.items()}
    actual = {key: (slot.dtype, slot.shape) for key, slot in reader.slots.items()}
    if wrong := [key for key in expected | actual if expected.get(key) != actual.get(key)]:
        raise reader.damaged("is corrupt", dict.fromkeys(wrong, "is not as its manifest says"))
    return manifest


def _parse_manifest(text: str | bytes, path: Path) -> Manifest:
    try:
        return Manifest.from_json(text)
    except RegistryError as error:
        raise RegistryError(f"{path}: {error}") from None


@contextmanager
def open_checkpoint(location: Location) -> Iterator[Checkpoint | Manifest]:
    """Open a safetensors file, a folder of shards, their index, or a manifest's JSON."""
    path = to_path(location)
    with as_registry_error("read", path):
        files = _contents(path) if path.is_dir() else [path]
    text = _json_text(files[0]) if len(files) == 1 else None
    index = _weight_map(text, files[0]) if text else None
    if text and index is None:
        yield _parse_manifest(text, files[0])
        return
    folder = files[0].parent
    if index:
        unsharded = files[0].with_name(files[0].name.removesuffix(".index.json"))
        if path == folder and unsharded.exists() and unsharded.name not in index.values():
            raise RegistryError(f"{folder} holds {unsharded.name} and {files[0].name}. Name one.")
        files = [folder / name for name in sorted(set(index.values()))]
        if missing := [file.name for file in files if not file.exists()]:
            problems = dict.fromkeys(missing, "is missing")
            raise DamagedFileError(f"{path} lacks shards that its index lists.", problems)
    with ExitStack() as stack:
        checkpoint = Checkpoint([Reader(stack.enter_context(open_file(f)), f) for f in files])
        if index:
            _check_index(index, checkpoint, path)
        yield checkpoint


def _contents(folder: Path) -> list[Path]:
    """Return a folder's index if it has one, or else its safetensors files."""
    indexes = sorted(folder.glob(_INDEX))
    files = indexes or sorted(folder.glob("[!.]*.safetensors"))
    if len(indexes) > 1:
        raise RegistryError(f"{folder} holds {', '.join(x.name for x in indexes)}. Name one.")
    if not files:
        raise RegistryError(f"{folder} holds no .safetensors file.")
    if missing := _missing_shards({file.name for file in files}):
        raise DamagedFileError(f"{folder} lacks shards.", dict.fromkeys(missing, "is missing"))
    return files


def _missing_shards(names: set[str]) -> list[str]:
    """Find missing shards by their numbered names, since a partial download may have no index."""
    series = {(m[1], m[2], int(m[3])) for m in map(_SHARD.fullmatch, names) if m}
    missing = []
    for start, end, count in sorted(series):
        first = 0 if f"{start}00000{end}" in names else 1
        expected = (f"{start}{number:05}{end}" for number in range(first, first + count))
        missing += [name for name in expected if name not in names]
    return missing


def _json_text(path: Path) -> bytes | None:
    """Return the contents of a JSON file, or None for any other kind of file."""
    with open_file(path) as file:
        start = file.read(4096)
        # A safetensors file starts with a length, whose high bytes are zero.
        if start[4:8] == bytes(4) or not start.lstrip().startswith(_JSON_STARTS):
            return None
        if os.fstat(file.fileno()).st_size > safetensors.HEADER_LIMIT:
            raise RegistryError(f"{path} is over {safetensors.HEADER_LIMIT:,} bytes of JSON.")
        return start + file.read()


class _Index(msgspec.Struct):
    weight_map: dict[str, str] | None = None


def _weight_map(text: bytes, path: Path) -> dict[str, str] | None:
    try:
        index = msgspec.json.decode(decode_text(text), type=_Index).weight_map
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DamagedFileError(f"{path} is not a valid index or manifest: {error}.") from None
    for name in set((index or {}).values()):
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts or "\0" in name:
            raise RegistryError(f"{path} lists {name!r}, which is outside its folder.")
    return index or None


def _check_index(index: dict[str, str], checkpoint: Checkpoint, path: Path) -> None:
    found = {key: reader.path.name for reader in checkpoint.readers for key in reader.slots}
    listed = {key: PurePath(name).name for key, name in index.items()}
    if wrong := {
        key: f"is listed in {listed.get(key, 'no shard')}, and is in {found.get(key, 'none')}"
        for key in listed | found
        if listed.get(key) != found.get(key)
    }:
        raise DamagedFileError(f"the shards of {path} disagree with their index.", wrong)
