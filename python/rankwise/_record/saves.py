"""Record the tensors of the files that the program saves, and notice its checkpoints."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._linked._recorder import LocalTensor, SavedFile
from rankwise._record import adapters, sources
from rankwise._record.adapters.files import name_of
from rankwise._record.tensors import local_data, placement_of, tensors_in
from rankwise._record.trace import Trace, unobserved

DISTRIBUTED = "torch.distributed.checkpoint"
MAX_DEPTH = 8
_WRAPPERS = adapters.WRAPPED_ATTRIBUTES | {"module"}


def path_of(file: Any) -> str:
    """Empty for a buffer in memory."""
    name = name_of(file)
    return os.path.abspath(name) if isinstance(name, str | os.PathLike) else ""


def _entries_of(content: object) -> dict[str, Tensor]:
    if isinstance(content, nn.Module):
        content = dict(content.named_parameters()) | dict(content.named_buffers())
    entries = tensors_in(content, depth=MAX_DEPTH)
    return {".".join(part for part in name.split(".") if part not in _WRAPPERS): tensor for name, tensor in entries}


def _read_distributed(folder: str) -> dict[str, Tensor]:
    """What is on disk, since ranks that use one key for different tensors overwrite each other only there."""
    package = sys.modules[DISTRIBUTED]
    reader = package.FileSystemReader(folder)
    content = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for name, entry in reader.read_metadata().state_dict_metadata.items()
        if hasattr(entry, "properties")
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        package.load(content, storage_reader=reader, no_dist=True)
    return content


class Saves:
    def __init__(self, trace: Trace, finished_iterations: Callable[[], int]) -> None:
        self._trace, self._finished_iterations = trace, finished_iterations
        self._count = 0
        self._distributed = ("", 0)  # The line that began the last distributed save, and the iterations before it.
        self._written: list[tuple[str, str, int]] = []
        self._running: list[Any] = []

    def note_file(self, file: Any, read: Callable[[], object], may_be_checkpoint: bool = True) -> None:
        settings = self._trace.settings
        if not (settings.to_end or settings.stops_after_checkpoint) or not self._trace.is_open:
            return
        entries, source = _entries_of(read()), sources.own_line()
        if may_be_checkpoint and entries and "" not in entries:
            self._trace.note_checkpoint(self._finished_iterations(), source)
        self._record(path_of(file), source, self._finished_iterations(), entries)

    def begin_distributed(self) -> None:
        self.record_written()
        self._distributed = sources.own_line(), self._finished_iterations()
        self._trace.note_checkpoint(self._distributed[1], self._distributed[0])

    def note_running(self, result: Any) -> None:
        self._running.append(getattr(result, "upload_completion", result))

    def note_written(self, folder: Any) -> None:
        """Called on the rank that completes a distributed checkpoint, in any thread."""
        if self._trace.settings.to_end and self._distributed[0]:
            self._written.append((path_of(folder), *self._distributed))

    def record_written(self) -> None:
        while self._written:
            folder, source, finished = self._written.pop(0)
            try:
                self._record(folder, source, finished, _entries_of(_read_distributed(folder)))
            except (OSError, sys.modules[DISTRIBUTED].CheckpointException):
                self._trace.note_unchecked(os.path.basename(folder), "it could not be read back", False)

    def finish(self) -> None:
        """A checkpoint that is saved in the background must be whole before the process is ended."""
        for running in self._running:
            with contextlib.suppress(Exception):
                running.result()
        self.record_written()

    def _record(self, path: str, source: str, finished: int, entries: dict[str, Tensor]) -> None:
        if not self._trace.settings.to_end or not entries:
            return
        self._count += 1
        file = SavedFile(self._count, path, source, finished)
        for name, tensor in entries.items():
            if type(tensor).__name__ == "ShardedTensor":
                self._trace.note_unchecked(os.path.basename(path), "a ShardedTensor in it cannot be read", False)
            elif (data := local_data(tensor)) is not None:
                with unobserved():
                    self._trace.record_saved(file, name, LocalTensor(data, placement_of(tensor, data)))
