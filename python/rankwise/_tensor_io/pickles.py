"""Unpickle files, here and in objects.py. Nothing that a file names is imported or called unless it is listed."""

import argparse
import contextlib
import io
import os
import pickle
import resource
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import torch

from rankwise._tensor_io import objects

Locator = Callable[[Any], int]
"""Gives the position of a storage in its file, or raises NotInPlace."""

_MAX_PICKLE_BYTES = 1 << 28
_LOCAL_HEADER = struct.Struct("<26xHH")


class FileError(Exception):
    """Why a file cannot be read, for the user."""


class NotInPlace(Exception):
    """The values cannot be read as a range of the file's bytes, so the file must be loaded whole."""


class FileSlice(io.RawIOBase):
    """A byte range of a file. A distributed checkpoint stores the output of many calls of torch.save in one file."""

    def __init__(self, path: Path, start: int, length: int) -> None:
        self.start, self.length, self._position, self._fd = start, length, 0, -1
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        if not 0 <= start <= start + length <= (size := os.fstat(self._fd).st_size):
            raise FileError(f"it ends at byte {start + length}, but the file is truncated to {size}")

    def close(self) -> None:
        if not self.closed and self._fd >= 0:
            os.close(self._fd)
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.length - self._position)]
        filled = 0
        while filled < len(view) and (count := os.preadv(self._fd, [view[filled:]], self.start + self._position)):
            filled += count
            self._position += count
        return filled

    def read_at(self, offset: int, size: int) -> bytes:
        self.seek(offset)
        return self.read(size) or b""


@contextlib.contextmanager
def _bounded_memory(pickle_size: int) -> Iterator[None]:
    """Limits the heap, since five bytes of a pickle can ask for a table or a bytearray of many gigabytes."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limit = in_use + (1 << 30) + 100 * pickle_size
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    except MemoryError as error:
        raise FileError("its pickle asks for far more memory than its size explains") from error
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _load(source: FileSlice, location: Any) -> Any:
    def attempt(**options: Any) -> Any:
        source.seek(0)
        # A failed load leaves its sparse tensors in this list, where they would fail the next load.
        getattr(torch._utils, "_sparse_tensors_to_validate", []).clear()
        with _bounded_memory(source.length), torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(cast(IO[bytes], source), map_location=location, mmap=False, **options)

    # This comes first because it also refuses TorchScript archives, which the other way of loading would run.
    with contextlib.suppress(pickle.UnpicklingError):
        return attempt(weights_only=True)
    return attempt(weights_only=False, pickle_module=objects)


def _zip_members(source: FileSlice) -> list[zipfile.ZipInfo] | None:
    if source.read_at(0, 4) != b"PK\3\4":
        return None
    with zipfile.ZipFile(source) as archive:
        members = archive.infolist()
    for member in members:
        if member.filename.split("/")[1:2] != ["data"] and member.file_size > _MAX_PICKLE_BYTES:
            raise FileError(f"its member {member.filename!r} claims {member.file_size} bytes")
    return members


def _load_zip_without_data(source: FileSlice, members: list[zipfile.ZipInfo]) -> tuple[Any, Locator]:
    sizes = {}
    for member in members:
        start = member.header_offset + _LOCAL_HEADER.size
        start += sum(_LOCAL_HEADER.unpack(source.read_at(member.header_offset, _LOCAL_HEADER.size)))
        if member.compress_type != zipfile.ZIP_STORED:
            raise NotInPlace
        if member.filename.endswith("/byteorder") and source.read_at(start, member.file_size) != b"little":
            raise NotInPlace
        sizes[start] = member.file_size

    def locate(storage: Any) -> int:
        # The offset is verified, because PyTorch computes it from how it would have written the file, and lets a view
        # grow a meta storage.
        start = getattr(storage, "_checkpoint_offset", None)
        if start is None or sizes.get(start) != storage.nbytes():
            raise NotInPlace
        return source.start + int(start)

    return _load(source, "meta"), locate


def _load_legacy_without_data(source: FileSlice) -> tuple[Any, Locator]:
    """Allocates each storage but never touches it: where PyTorch would fill it, its position is recorded instead."""
    offsets = {}

    def map_location(storage: Any, _location: str) -> Any:
        def skip(_file: Any, _offset: Any, _direct: bool, width: int) -> None:
            size = width * int.from_bytes(source.read(8) or b"", "little")
            if size != storage.nbytes() or source.tell() + size > source.length:
                raise FileError(f"it is truncated or damaged: a storage of {storage.nbytes()} bytes is not all there")
            offsets[storage.data_ptr(), size] = source.tell()
            source.seek(size, os.SEEK_CUR)

        storage._set_from_file = skip
        return storage

    def locate(storage: Any) -> int:
        if (storage.data_ptr(), storage.nbytes()) not in offsets:
            raise NotInPlace
        return source.start + offsets[storage.data_ptr(), storage.nbytes()]

    return _load(source, map_location), locate


def load_without_data(source: FileSlice) -> tuple[Any, Locator]:
    """Loads the output of torch.save, with tensors that have shapes and strides but no values."""
    members = _zip_members(source)
    # Quantized and sparse tensors cannot be rebuilt without their values. A damaged file fails again in load_whole.
    with contextlib.suppress(RuntimeError):
        return _load_legacy_without_data(source) if members is None else _load_zip_without_data(source, members)
    raise NotInPlace


def load_whole(source: FileSlice) -> Any:
    members = _zip_members(source)
    size = source.length if members is None else sum(member.file_size for member in members)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > min(memory // 2, max(100 * source.length, _MAX_PICKLE_BYTES)):
        raise FileError(f"it can only be loaded whole, and {size} bytes are too many for its size or for this machine")
    return _load(source, "cpu")


class _Stub:
    """Stands in for the classes of a distributed checkpoint's metadata, and only keeps their fields."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


_STUBBED_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed._shard.sharded_tensor.metadata": {"MEM_FORMAT_ENCODING", "TensorProperties"},
    "torch.serialization": {"_get_layout"},
    "builtins": {"getattr"},  # Python 3.11 pickles an enumeration's member as a call of this.
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        asked = f"{module}.{name}"[:200]
        raise FileError(
            f"its pickle asks for {asked}, which could run code; only tensors and plain containers are loaded"
        )


class _MetadataUnpickler(_PlainUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _STUBBED_CLASSES.get(module, ()):
            return _Stub
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        return super().find_class(module, name)


def load_metadata(path: Path) -> Any:
    with _bounded_memory(path.stat().st_size), path.open("rb") as file:
        return _MetadataUnpickler(file).load()


def load_plain(path: Path) -> Any:
    """Loads numbers, text and the built-in containers."""
    with _bounded_memory(path.stat().st_size), path.open("rb") as file:
        return _PlainUnpickler(file).load()
