"""Writes an index of where the tensors of torch.save files and distributed checkpoints lie, for the command to read.

The index has one JSON object a line: each entry of a file, then {"end"} or {"error"}. A chunk's
"file" is "" for the file itself, a name beside it, or null for the spill file, which holds values that cannot be read
in place.
"""

import argparse
import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from rankwise._tensor_io import objects, pickles
from rankwise._tensor_io.objects import Record
from rankwise._tensor_io.pickles import FileError, FileSlice, Locator, NotInPlace

_CODES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e8m0fnu": "F8_E8M0",
    "float8_e5m2": "F8_E5M2", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn_x2": "U8", "bits8": "U8", "bits1x8": "U8", "bits2x4": "U8", "bits4x2": "U8", "bits16": "U16",
    **{f"{sign}int{bits}": "U8" for sign in ("", "u") for bits in range(1, 8)},
    "complex32": "C32", "complex64": "C64", "complex128": "C128",
}  # fmt: skip
_MAX_DEPTH = 64
# A pickle can refer to one list many times, so a few bytes can expand into any number of entries.
_MAX_ENTRIES = 100_000
_MAX_DENSE_ELEMENTS = 1 << 26
_BLOCK_ELEMENTS = 1 << 20

Line = dict[str, Any]


@dataclass
class _Array:
    """NumPy's values, which lie in the pickle itself."""

    tensor: torch.Tensor


@dataclass
class _Object:
    """One of an unknown class, with all that it holds except tensors."""

    kind: str
    parts: list[tuple[str, Any]]


def _leaves(value: Any, name: str, limit: int) -> list[tuple[str, Any]]:
    """The values that are not containers. Nested keys are joined with dots, as in torch.distributed.checkpoint."""
    leaves: list[tuple[str, Any]] = []
    # Each comes with the containers around it, since objects often refer to their parents.
    pending: list[tuple[str, Any, tuple[Any, ...], _Object | None]] = [(name, value, (), None)]
    while pending:
        name, value, around, owner = pending.pop()
        value = vars(value) if isinstance(value, argparse.Namespace) else value
        if isinstance(value, Record):
            value = objects.value_of(value)
            value = _Array(value) if isinstance(value, torch.Tensor) else value
        items: list[tuple[Any, Any, _Object | None]]
        if isinstance(value, Record):
            inner = owner or _Object(value.kind, [])
            inner.parts.append((name, value.kind))
            leaves += [(name, inner)] if owner is None else []
            if any(value is each for each in around):
                continue
            fields = [
                (f"__dict__.{key}" if key in value.contents else key, item, inner)
                for key, item in value.fields()
                if key not in value.contents or item is not value.contents[key]
            ]
            items = [*fields, *((key, item, owner) for key, item in value.contents.items())]
        elif isinstance(value, Mapping | list | tuple):
            items = [(*item, owner) for item in (value.items() if isinstance(value, Mapping) else enumerate(value))]
        else:
            (leaves if owner is None or isinstance(value, torch.Tensor | _Array) else owner.parts).append((name, value))
            continue
        limit -= len(items)
        if len(around) == _MAX_DEPTH or limit < 0:
            raise FileError("it is nested too deeply, or unfolds into more entries than it has bytes")
        around = (*around, value)
        pending += [(f"{name}.{key}" if name else str(key), item, around, of) for key, item, of in items]
    return leaves


def _chunk(file: str | None, offset: int, tensor: torch.Tensor) -> Line:
    origin = [0] * tensor.dim()
    return {"file": file, "offset": offset, "origin": origin, "extent": tensor.shape, "strides": tensor.stride()}


class _Indexer:
    def __init__(self, spill: IO[bytes]) -> None:
        self._spill = spill

    def _spill_tensor(self, tensor: torch.Tensor) -> Line:
        """Spills the range of storage that the tensor views, so that a repeated element is written once."""
        start = self._spill.tell()
        if tensor.numel() > 0:
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            flat = tensor.detach().as_strided([span], [1])
            for block in (flat.view(torch.uint8) if flat.element_size() == 1 else flat).split(_BLOCK_ELEMENTS):
                buffer = bytearray(block.numel() * block.element_size())
                torch.frombuffer(buffer, dtype=block.dtype).copy_(block)
                self._spill.write(buffer)
        return _chunk(None, start, tensor)

    def _tensor(self, tensor: Any, file: str, locate: Locator | None) -> Line:
        if type(tensor).__name__ == "DTensor":
            local = tensor._local_tensor
            if local.shape != tensor.shape or any(placement.is_partial() for placement in tensor.placements):
                return {"opaque": "one rank's part of a DTensor; save with torch.distributed.checkpoint"}
            tensor = local
        if tensor.is_nested:
            return {"opaque": "a nested tensor"}
        if tensor.layout != torch.strided and tensor.numel() > _MAX_DENSE_ELEMENTS:
            return {"opaque": "a sparse tensor too large to make dense"}
        if locate and (tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()):
            raise NotInPlace
        if not locate and tensor.is_meta:
            return {"opaque": "a meta tensor, which has no values"}
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        tensor = tensor.to_dense() if tensor.layout != torch.strided else tensor
        code = _CODES.get(str(tensor.dtype).removeprefix("torch."))
        if code is None:
            return {"opaque": f"the dtype {tensor.dtype}"}
        if locate and tensor.numel() > 0:
            offset = locate(tensor.untyped_storage()) + tensor.storage_offset() * tensor.element_size()
            chunk = _chunk(file, offset, tensor)
        else:
            chunk = self._spill_tensor(tensor)
        return {"dtype": code, "shape": tensor.shape, "chunks": [chunk]}

    def _leaf(self, value: Any, file: str, locate: Locator | None) -> Line:
        if isinstance(value, _Object):
            return {"opaque": f"an object of type {value.kind}", "digest": objects.digest_of(value.parts)}
        if isinstance(value, _Array):
            return self._tensor(value.tensor, file, None)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, file, locate)
        dtype = {bool: torch.bool, float: torch.float64, complex: torch.complex128}.get(type(value))
        if type(value) is int and -(2**63) <= value < 2**63:
            dtype = torch.int64
        if dtype is not None:
            return self._tensor(torch.tensor(value, dtype=dtype), file, None)
        plain = (int, str, bytes, bytearray, type(None), torch.dtype, torch.device, torch.layout, torch.qscheme)
        is_plain_set = isinstance(value, set | frozenset) and all(isinstance(item, (float, *plain)) for item in value)
        if isinstance(value, plain) or is_plain_set or objects.is_unloaded_class(value):
            return {"text": objects.text_of(value)}
        return {"opaque": f"an object of type {type(value).__name__}"}

    def _saved_entries(self, source: FileSlice, name: str = "", file: str = "") -> list[Line]:
        """The entries of the output of one call of torch.save."""

        def lines(value: Any, locate: Locator | None) -> list[Line]:
            leaves = _leaves(value, name, _MAX_ENTRIES + source.length)
            return [{"name": key} | self._leaf(leaf, file, locate) for key, leaf in leaves]

        with contextlib.suppress(NotInPlace):
            return lines(*pickles.load_without_data(source))
        return lines(pickles.load_whole(source), None)

    def _stored_item(self, folder: Path, location: Any, name: str) -> list[Line]:
        file = Path(location.relative_path)
        if file.is_absolute() or ".." in file.parts:
            raise FileError(f"it names the file {str(file)!r}, which is not inside its folder")
        if getattr(location, "transform_descriptors", None):
            raise FileError(f"it was written through {location.transform_descriptors}; save it without extensions")
        try:
            with FileSlice(folder / file, location.offset, location.length) as source:
                return self._saved_entries(source, name, str(file))
        except Exception as error:
            raise FileError(f"{name!r} in {file}: {_describe(error)}") from error

    def _distributed_entries(self, path: Path) -> Iterator[Line]:
        metadata = pickles.load_metadata(path)
        locations = {
            (index.fqn, tuple(getattr(index, "offset", None) or ())): location
            for index, location in metadata.storage_data.items()
        }

        def entries_at(name: str, origin: tuple[int, ...]) -> list[Line]:
            if (name, origin) not in locations:
                raise FileError(f"its metadata does not say where {name!r} at {list(origin)} is stored")
            return self._stored_item(path.parent, locations[name, origin], name)

        for name, item in metadata.state_dict_metadata.items():
            if not hasattr(item, "chunks"):
                yield from entries_at(name, ())
                continue
            dtype = item.properties.state[0] if hasattr(item.properties, "state") else item.properties.dtype
            code = _CODES.get(str(dtype).removeprefix("torch."))
            if code is None:
                yield {"name": name, "opaque": f"the dtype {dtype}"}
                continue
            chunks = []
            # Replicas may list one chunk several times.
            for origin, extent in dict.fromkeys((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in item.chunks):
                if 0 in extent:
                    continue
                found = entries_at(name, origin)
                if [(line.get("dtype"), line.get("shape")) for line in found] != [(code, extent)]:
                    raise FileError(
                        f"the chunk of {name!r} at {list(origin)} is not the {dtype} {list(extent)} promised"
                    )
                chunks.append(found[0]["chunks"][0] | {"origin": origin})
            yield {"name": name, "dtype": code, "shape": item.size, "chunks": chunks}

    def entries(self, path: Path) -> Iterator[Line]:
        if path.name == ".metadata":
            yield from self._distributed_entries(path)
            return
        with FileSlice(path, 0, path.stat().st_size) as source:
            yield from self._saved_entries(source)


def _describe(error: Exception) -> str:
    text = str(error)
    if isinstance(error, FileError):
        return text
    if "TorchScript" in text:
        return "it is a TorchScript archive, which holds code; save its state_dict()"
    detail = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return f"it is truncated or damaged ({type(error).__name__}: {detail[:200]})"


def _write(index: IO[bytes], line: Line) -> None:
    # A lone surrogate is not valid JSON, so it is escaped.
    escaped = {
        key: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for key, value in line.items()
    }
    index.write(json.dumps(escaped).encode() + b"\n")


def write_index(index_fd: int, spill_fd: int, files: list[str]) -> None:
    warnings.simplefilter("ignore")
    with os.fdopen(index_fd, "wb") as index, os.fdopen(spill_fd, "wb") as spill:
        indexer = _Indexer(spill)
        for file in files:
            try:
                for line in indexer.entries(Path(file)):
                    _write(index, line)
                spill.flush()
            except Exception as error:
                _write(index, {"error": str(error) if isinstance(error, OSError) else _describe(error)})
            else:
                _write(index, {"end": True})
            index.flush()
