"""The description of a model's state that is stored in files and sent between processes."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

import msgspec
import numpy as np
import torch

from tensor_registry._errors import RegistryError

FORMAT, VERSION = "tensor-registry manifest", 1

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=1024)]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]

_NUMBER_TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(float, np.float16, np.float32, np.float64, np.longdouble),
        *(complex, np.complex64, np.complex128, np.clongdouble),
    )
}


class TensorInfo(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One dense tensor of a manifest."""

    dtype: str
    shape: Shape
    strides: Shape
    digest: Digest | None = None
    has_data: bool = True
    alias_of: str | None = None
    """The first path of these very elements, as for tied weights."""
    overlap: tuple[Count, Count] | None = None
    """Where memory is shared with other tensors: the block's number, and the byte offset in it."""

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.has_data else " with no data")

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype = vars(torch).get(self.dtype)
        if not isinstance(dtype, torch.dtype):
            raise RegistryError(f"torch {torch.__version__} has no {self.dtype}. Upgrade torch.")
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """What a model held at one moment, by path. Get one from `scan(model).manifest()`."""

    format: str = FORMAT
    version: int = VERSION
    tensors: dict[str, TensorInfo]
    forms: dict[str, str] = {}
    """Descriptions of the tensors that are made of others, such as sparse or torchao ones."""
    aliases: dict[str, str] = {}
    """From each later path of an object that holds tensors or floats, to its first."""
    floats: dict[str, float | str] = {}
    """Those that JSON has no number for are a type and a value: "float inf", "float32 0.1"."""
    scalars: dict[str, bool | int | str] = {}
    """Integers, flags and strings, which are compared and never copied."""
    has_all_scalars: bool = True
    opaque: tuple[str, ...] = ()
    """Objects whose state could not be read."""
    is_complete: bool = True
    """False for an ordinary checkpoint, which has one name for tied tensors, and no numbers."""

    def __repr__(self) -> str:
        return f"<Manifest of {len(self.tensors)} tensors and {len(self.floats)} floats>"

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Raises `RegistryError` for anything but a manifest that this release can read."""
        try:
            text = decode_text(text) if isinstance(text, bytes) else text.removeprefix("\ufeff")
            header = msgspec.json.decode(text, type=_Header)
            if header.format != FORMAT:
                raise ValueError(f"its format is not {FORMAT!r}")
            if header.version > VERSION:
                raise RegistryError(
                    f"this manifest has version {header.version}, and this release reads up to "
                    f"{VERSION}. Upgrade tensor-registry."
                )
            manifest = msgspec.json.decode(text, type=cls)
            _check(manifest)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise RegistryError(f"this is not a valid manifest: {error}.") from None
        return manifest


def decode_text(data: bytes) -> str:
    """Editors add a byte-order mark, and PowerShell's redirection writes UTF-16."""
    return data.decode(json.detect_encoding(data))


class _Header(msgspec.Struct):
    format: str
    version: Annotated[int, msgspec.Meta(ge=1)]


def _check(manifest: Manifest) -> None:
    for path, info in manifest.tensors.items():
        if len(info.strides) != len(info.shape) or info.nbytes >= 2**63:
            raise ValueError(f"{path} has an impossible shape or strides")
        if info.alias_of is not None:
            first = manifest.tensors.get(info.alias_of)
            if first != msgspec.structs.replace(info, alias_of=None):
                raise ValueError(f"{path} is not like {info.alias_of}, whose alias it is")
    parse_floats(manifest)


def unique_tensors(manifest: Manifest) -> dict[str, TensorInfo]:
    """The tensors that have data, a tied one under its first path only."""
    return {p: t for p, t in manifest.tensors.items() if t.has_data and t.alias_of is None}


def first_path(manifest: Manifest, path: str) -> str:
    first = manifest.tensors[path].alias_of
    return path if first is None else first


def with_digests(manifest: Manifest, digests: Mapping[str, str]) -> Manifest:
    """`digests` has the `distinct` tensors' digests."""
    tensors = {
        path: msgspec.structs.replace(info, digest=digests.get(first_path(manifest, path)))
        for path, info in manifest.tensors.items()
    }
    return msgspec.structs.replace(manifest, tensors=tensors)


def stored_digests(manifest: Manifest) -> dict[str, str]:
    """Those of the `distinct` tensors. One that is missing is "", which matches no tensor's."""
    return {path: info.digest or "" for path, info in unique_tensors(manifest).items()}


def structure_mismatches(a: Manifest, b: Manifest) -> Iterator[tuple[str, str, str]]:
    """The paths where the structures differ, with what each side has there."""
    in_a, in_b = ({p: str(t) for p, t in m.tensors.items()} | m.forms for m in (a, b))
    for path in in_a | in_b:
        if in_a.get(path) != in_b.get(path):
            yield path, in_a.get(path, "nothing"), in_b.get(path, "nothing")
    for path, first in a.aliases.items():
        if b.aliases.get(path, first) != first:
            yield path, f"the object at {first!r}", f"the object at {b.aliases[path]!r}"


def format_number(number: Any) -> float | str:
    cls = next(base for base in type(number).__mro__ if _NUMBER_TYPES.get(base.__name__) is base)
    if cls is float and math.isfinite(plain := float.__float__(number)):
        return plain
    text = cls.__repr__(number) if cls in (float, complex) else cls.__str__(number)
    return f"{cls.__name__} {text}"


def parse_floats(manifest: Manifest) -> dict[str, Any]:
    """The floats, as the Python and NumPy objects that they were."""
    return {p: _parse_number(v) if isinstance(v, str) else v for p, v in manifest.floats.items()}


def _parse_number(formatted: str) -> Any:
    name, _, text = formatted.partition(" ")
    if name not in _NUMBER_TYPES:
        raise ValueError(f"{formatted[:40]!r} is not a number")
    with np.errstate(all="ignore"):
        return _NUMBER_TYPES[name](text)


def is_same_number(a: Any, b: Any) -> bool:
    """NaN is NaN, and -0.0 is not 0.0."""
    try:
        return repr(complex(a)) == repr(complex(b))
    except OverflowError:  # an integer beyond any float
        return False
