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

_REAL_TYPES = (float, np.float16, np.float32, np.float64, np.longdouble)
_COMPLEX_TYPES = (complex, np.complex64, np.complex128, np.clongdouble)
_NUMBER_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (*_REAL_TYPES, *_COMPLEX_TYPES)}


def parse_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise RegistryError(f"torch {torch.__version__} has no {name}. Upgrade torch.")
    return dtype


class TensorInfo(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The description of one dense tensor in a `Manifest`.

    Attributes:
        dtype: The dtype's name in torch, such as `"float32"`.
        shape: The size of each dimension.
        strides: The stride of each dimension, in elements.
        digest: The tensor's `digest`, or None if it has no data or was not digested.
        has_data: False for a meta tensor, and for one whose storage was freed.
        alias_of: For a tied tensor, the first path at which the same elements appear.
        overlap: For a tensor that shares memory with other views, the number of the shared
            block and this tensor's byte offset in it.

    Example:
        ```python
        import torch
        import tensor_registry

        info = tensor_registry.scan(torch.nn.Linear(3, 2)).manifest().tensors["weight"]
        print(info, info.nbytes)  # float32[2, 3] 24
        ```
    """

    dtype: str
    shape: Shape
    strides: Shape
    digest: Digest | None = None
    has_data: bool = True
    alias_of: str | None = None
    overlap: tuple[Count, Count] | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.has_data else " with no data")

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype as a `torch.dtype`.

        Raises:
            RegistryError: The installed torch has no such dtype.
        """
        return parse_dtype(self.dtype)

    @property
    def nbytes(self) -> int:
        """The size of the tensor's values, in bytes.

        Raises:
            RegistryError: The installed torch does not have the tensor's dtype.
        """
        return math.prod(self.shape) * self.torch_dtype.itemsize


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """A description of a model's state at one moment, by path, without the tensors' values.

    Get one from `scan(model).manifest()`, and compare it with a model or a file by `diff`.

    Example:
        ```python
        import torch
        import tensor_registry

        model = torch.nn.Linear(2, 2)
        before = tensor_registry.scan(model).manifest()
        model.bias.data += 1
        print(list(tensor_registry.diff(before, model)))  # ['bias']
        ```
    """

    format: str = FORMAT
    """The name of the format, `"tensor-registry manifest"`."""
    version: int = VERSION
    """The version of the format."""
    tensors: dict[str, TensorInfo]
    """The description of each dense tensor, by path."""
    forms: dict[str, str] = {}
    """Descriptions of the tensors that are made of others, such as sparse or torchao ones."""
    aliases: dict[str, str] = {}
    """Maps each later path of an object that holds tensors or floats to its first path."""
    floats: dict[str, float | str] = {}
    """The floats by path. One that JSON cannot hold is text, such as `"float inf"`."""
    scalars: dict[str, bool | int | str] = {}
    """Integers, booleans and strings, which are compared but never copied."""
    has_all_scalars: bool = True
    """False if some scalars were left out, for example because there were too many."""
    opaque: tuple[str, ...] = ()
    """The paths of objects whose state could not be read."""
    is_complete: bool = True
    """False for an ordinary checkpoint, which names tied tensors once and stores no numbers."""
    caches: dict[str, str] = {}
    """In the source of a copy, the tensors that a target may lack, and how each is held."""
    unportable: dict[str, str] = {}
    """In the source of a copy, the tensors that cannot be copied, with the cause of each."""

    def __repr__(self) -> str:
        return f"<Manifest of {len(self.tensors)} tensors and {len(self.floats)} floats>"

    def to_json(self) -> str:
        """Serialize the manifest.

        Returns:
            JSON text, which `from_json`, `diff` and the commands can read.

        Example:
            ```python
            from pathlib import Path

            import torch
            import tensor_registry

            model = torch.nn.Linear(2, 2)
            Path("good.json").write_text(tensor_registry.scan(model).manifest().to_json())
            print(tensor_registry.diff("good.json", model))  # {}
            ```
        """
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Parse and validate a manifest.

        Args:
            text: The JSON that `to_json` wrote. Bytes may be in UTF-8, UTF-16 or UTF-32.

        Returns:
            The manifest.

        Raises:
            RegistryError: The text is not a valid manifest, has a newer version than this
                release reads, or names a dtype that the installed torch lacks.

        Example:
            ```python
            import torch
            import tensor_registry

            text = tensor_registry.scan(torch.nn.Linear(2, 2)).manifest().to_json()
            print(list(tensor_registry.Manifest.from_json(text).tensors))  # ['weight', 'bias']
            ```
        """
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
    """Decode JSON in any UTF. Editors add a byte-order mark, and PowerShell writes UTF-16."""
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
    """Return the tensors that have data, listing a tied tensor under its first path only."""
    return {p: t for p, t in manifest.tensors.items() if t.has_data and t.alias_of is None}


def first_path(manifest: Manifest, path: str) -> str:
    """Return the first path of the tensor at `path`, which differs only for a tied tensor."""
    first = manifest.tensors[path].alias_of
    return path if first is None else first


def all_paths(manifest: Manifest) -> list[str]:
    tables = manifest.tensors, manifest.forms, manifest.aliases, manifest.floats, manifest.scalars
    return [path for table in (*tables, manifest.opaque) for path in table]


def with_digests(manifest: Manifest, digests: Mapping[str, str]) -> Manifest:
    """Return the manifest with digests, given those of its `unique_tensors`."""
    tensors = {
        path: msgspec.structs.replace(info, digest=digests.get(first_path(manifest, path)))
        for path, info in manifest.tensors.items()
    }
    return msgspec.structs.replace(manifest, tensors=tensors)


def stored_digests(manifest: Manifest) -> dict[str, str]:
    """Return the digests of the `unique_tensors`. A missing one is "", which matches no tensor."""
    return {path: info.digest or "" for path, info in unique_tensors(manifest).items()}


def structure_mismatches(a: Manifest, b: Manifest) -> Iterator[tuple[str, str, str]]:
    """Yield each path at which the structures differ, with a description of each side."""
    in_a, in_b = a.tensors | a.forms, b.tensors | b.forms
    for path in in_a | in_b:
        left, right = in_a.get(path, "nothing"), in_b.get(path, "nothing")
        if left != right and str(left) != str(right):  # the text has no strides, digest or ties
            yield path, str(left), str(right)
    for path, first in a.aliases.items():
        if b.aliases.get(path, first) != first:
            yield path, f"the object at {first!r}", f"the object at {b.aliases[path]!r}"


def format_number(number: Any) -> float | str:
    """Return a finite Python float as it is, and any other number as its type and value."""
    cls = next(base for base in type(number).__mro__ if _NUMBER_TYPES.get(base.__name__) is base)
    if cls is float and math.isfinite(plain := float.__float__(number)):
        return plain
    text = cls.__repr__(number) if cls in (float, complex) else cls.__str__(number)
    return f"{cls.__name__} {text}"


def parse_floats(manifest: Manifest) -> dict[str, Any]:
    """Return a manifest's floats as the Python and NumPy objects that they were."""
    return {p: _parse_number(v) if isinstance(v, str) else v for p, v in manifest.floats.items()}


def _parse_number(formatted: str) -> Any:
    name, _, text = formatted.partition(" ")
    if name not in _NUMBER_TYPES:
        raise ValueError(f"{formatted[:40]!r} is not a number")
    with np.errstate(all="ignore"):
        return _NUMBER_TYPES[name](text)


def is_same_number(a: Any, b: Any) -> bool:
    """Compare two numbers exactly: NaN equals NaN, and -0.0 differs from 0.0."""
    try:
        return repr(complex(a)) == repr(complex(b))
    except OverflowError:  # an integer beyond any float
        return False
