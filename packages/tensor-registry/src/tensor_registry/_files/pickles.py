"""Reads what `torch.save` wrote, with torch's allow-list, so that no code from the file runs."""

import io
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import DamagedFileError, RegistryError
from tensor_registry._files.safetensors import as_registry_error
from tensor_registry._metadata.manifest import TensorInfo
from tensor_registry._metadata.snapshot import row_major_strides
from tensor_registry._tensors import boxes
from tensor_registry._tensors.parts import dtype_name
from tensor_registry._weights.naming import Weights, flatten

_FORBIDDEN = re.compile(r"GLOBAL (\S+)")


def restricted_load(source: Path | io.BytesIO, name: object) -> Any:
    """Unpickle tensors and plain containers. A file in the zip format is mapped, and not read."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(pickle protocol|TorchScript archive)")
            is_mapped = isinstance(source, Path) and zipfile.is_zipfile(source)
            return torch.load(source, "cpu", weights_only=True, mmap=is_mapped)
    except Exception as error:  # a corrupt pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and (found := _FORBIDDEN.search(str(error))):
            raise RegistryError(
                f"{name} holds a {found[1]}, and reading that could run code. Save only tensors, "
                "or allow the class with torch.serialization.add_safe_globals if you trust it."
            ) from None
        if "not in the zipfile format" in str(error):
            raise RegistryError(
                f"{name} is not in torch.save's zip format. torch {torch.__version__} cannot read "
                "the format from before 1.6 without running its code. Save it again."
            ) from None
        if "TorchScript" in str(error):
            raise RegistryError(f"{name} is a TorchScript archive, which is not read.") from None
        raise DamagedFileError(
            f"{name} is truncated or corrupt, or torch.save did not write it with its default "
            f"pickle protocol ({type(error).__name__}). Save or download it again."
        ) from error


def check_archive(source: Path | io.BytesIO, name: object) -> bool:
    """Check the CRC-32 that the zip format stores for each record. Return False if it has none."""
    if not zipfile.is_zipfile(source):
        return False
    try:
        with zipfile.ZipFile(source) as archive:
            if not any(record.CRC for record in archive.infolist()):  # it was turned off
                return False
            if (record := archive.testzip()) is None:
                return True
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
        record = str(error)
    raise DamagedFileError(f"{name} is corrupt, in {record}. Save or download it again.")


class PickleFile:
    """The tensors of a `.bin`, `.pt` or `.ckpt` file, with nested keys joined by dots."""

    def __init__(self, path: Path) -> None:
        self.path, weights = path, Weights({})
        for key, value in flatten(restricted_load(path, path)):
            if isinstance(value, torch.Tensor):
                weights.add(key, value)
        if problems := {
            key: weight.problem or "is one rank's shard of a DTensor"
            for key, weight in weights.items()
            if weight.problem or weight.dtensor is not None
        }:
            raise RegistryError(f"{path} does not hold all of its tensors' values.", problems)
        self._values = {key: tensor for key, w in weights.items() for _, tensor in w.blocks}
        self.tensors: dict[str, TensorInfo] = {}
        firsts: dict[object, str] = {}
        for key, weight in weights.items():
            first = firsts.setdefault(weight.identity, key)
            self.tensors[key] = TensorInfo(
                dtype_name(weight.dtype),
                weight.shape,
                row_major_strides(weight.shape),
                alias_of=None if first == key else first,
            )

    def read(self, key: str, box: boxes.Box) -> torch.Tensor:
        return boxes.select(self._values[key], boxes.whole(self.tensors[key].shape), box)

    def digests(self, keys: Collection[str]) -> dict[str, str]:
        found = crc.digests({key: self._values[key] for key in keys if key in self._values})
        return {key: found.get(key, crc.to_hex(0)) for key in keys}

    def check(self) -> bool:
        with as_registry_error("read", self.path):
            return check_archive(self.path, self.path)
