"""Reads a distributed checkpoint's index. It is a pickle, so only its own classes are admitted."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from torch_optim_patch._private import DCP_RECORDS

_MAX_INDEX_BYTES, _MAX_ITEM_BYTES = 2 << 30, 16 << 20


class _Record:
    """Stands for each of torch's classes, and so runs none of their code."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)
        else:  # a tensor's properties, which start with the dtype
            self.dtype = state[0]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if name in DCP_RECORDS.get(module, ()):
            return _Record
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")


class Checkpoint:
    """`items` has each key's metadata. A tensor's has `size`, `chunks` and `properties.dtype`."""

    def __init__(self, folder: Path) -> None:
        index = folder / ".metadata"
        if not folder.is_dir():
            raise ValueError(f"there is no folder {folder}.")
        if not index.is_file():
            inner = sorted(str(it.parent) for it in folder.glob("*/.metadata"))
            hint = f"Try {inner[0]}" if inner else "Its save may not have finished"
            raise ValueError(f"{folder} is no distributed checkpoint: it has no .metadata. {hint}.")
        if index.stat().st_size > _MAX_INDEX_BYTES:
            raise ValueError(f"{index} is over the limit of 2 GiB.")
        self.folder = folder
        try:
            with index.open("rb") as file:
                metadata: Metadata = _Unpickler(file).load()
            self.items: dict[str, Any] = dict(metadata.state_dict_metadata)
            self._extents: dict[str, list[tuple[str, int, int]]] = {}
            for at, it in metadata.storage_data.items():
                extent = str(it.relative_path), int(it.offset), int(it.length)
                self._extents.setdefault(at.fqn, []).append(extent)
        except Exception as error:
            raise ValueError(f"{index} is damaged, or is not torch's: {error}") from None

    def stored_bytes(self, key: str) -> int:
        return sum(length for *_, length in self._extents.get(key, ()))

    def damaged_files(self) -> list[str]:
        """Those that are missing, or shorter than the index says."""
        ends: dict[str, int] = {}
        for name, offset, length in (it for extents in self._extents.values() for it in extents):
            ends[name] = max(ends.get(name, 0), offset + length)
        return sorted(name for name, end in ends.items() if self._size(name) < end)

    def read_small(self, key: str) -> Any:
        """The value of an item that is in one piece, or None if it cannot be read."""
        if len(extents := self._extents.get(key, [])) != 1:
            return None
        ((name, offset, length),) = extents
        if not (offset >= 0 and 0 <= length <= min(_MAX_ITEM_BYTES, self._size(name) - offset)):
            return None
        with (self.folder / name).open("rb") as file:
            file.seek(offset)
            data = io.BytesIO(file.read(length))
        try:
            return torch.load(data, map_location="cpu", weights_only=True)
        except Exception:
            return None

    def _size(self, name: str) -> int:
        path = self.folder / name
        return path.stat().st_size if Path(name).name == name and path.is_file() else -1
