"""The functions that save and load tensors: those of PyTorch, its distributed checkpoints, safetensors and NumPy."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from rankwise._launch.imports import after_import
from rankwise._record import current, sources
from rankwise._record.patching import replaces


def name_of(file: Any) -> Any:
    """The path or descriptor of what was given as a file. None for a buffer in memory."""
    return file if isinstance(file, str | os.PathLike) else getattr(file, "name", None) or getattr(file, "path", None)


def _after_saving(file: Any, read: Callable[[], object], may_be_checkpoint: bool = True) -> None:
    if (session := current.live()) is not None:
        with session.paused():
            session.saves.note_file(file, read, may_be_checkpoint)


def _note_load(file: Any) -> None:
    if (session := current.live()) is not None and (began := session.trace.settings.check_began):
        with contextlib.suppress(OSError, TypeError):
            if os.stat(name_of(file)).st_mtime >= began:
                session.trace.note_fact("loaded")


def _hook_torch() -> None:
    save, load = torch.save, torch.load

    @replaces(torch, "save")
    def saved(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        save(obj, f, *args, **kwargs)
        # PyTorch saves to memory in order to send, as ZeroRedundancyOptimizer does with its state.
        if not sys._getframe(1).f_code.co_filename.startswith(sources.TORCH + os.sep):
            _after_saving(f, lambda: obj)

    @replaces(torch, "load")
    def loaded(f: Any, *args: Any, **kwargs: Any) -> Any:
        _note_load(f)
        return load(f, *args, **kwargs)


def _hook_distributed_save(module: Any, name: str) -> None:
    save = getattr(module, name)

    @replaces(module, name)
    def saved(*args: Any, **kwargs: Any) -> Any:
        if (session := current.live()) is None:
            return save(*args, **kwargs)
        with session.paused():
            session.saves.begin_distributed()
            result = save(*args, **kwargs)
            if name == "async_save":
                session.saves.note_running(result)
            else:
                session.saves.record_written()
        return result


def _hook_distributed_saves(module: Any) -> None:
    for name in ("save", "async_save", "save_state_dict"):
        if hasattr(module, name):
            _hook_distributed_save(module, name)


def _hook_file_system(module: Any) -> None:
    finish, read = module._FileSystemWriter.finish, module.FileSystemReader.read_metadata

    @replaces(module._FileSystemWriter, "finish")
    def finished(self: Any, *args: Any, **kwargs: Any) -> None:
        finish(self, *args, **kwargs)
        if current.session is not None:
            current.session.saves.note_written(self.path)

    @replaces(module.FileSystemReader, "read_metadata")
    def loaded(self: Any, *args: Any, **kwargs: Any) -> Any:
        _note_load(os.path.join(self.path, ".metadata"))
        return read(self, *args, **kwargs)


def _hook_safetensors(module: Any) -> None:
    save, load = module.save_file, module.load_file

    @replaces(module, "save_file")
    def saved(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        save(tensors, filename, *args, **kwargs)
        _after_saving(filename, lambda: tensors)

    @replaces(module, "load_file")
    def loaded(filename: Any, *args: Any, **kwargs: Any) -> Any:
        _note_load(filename)
        return load(filename, *args, **kwargs)


def _hook_numpy(numpy: Any, name: str) -> None:
    save = getattr(numpy, name)

    def floats_in(values: dict[str, Any]) -> dict[str, torch.Tensor]:
        arrays = {key: numpy.asarray(each) for key, each in values.items() if hasattr(each, "__array__")}
        floats = {key: each for key, each in arrays.items() if each.dtype in ("float16", "float32", "float64")}
        return {key: torch.from_numpy(each.copy()) for key, each in floats.items()}

    @replaces(numpy, name)
    def saved(file: Any, *args: Any, **kwargs: Any) -> None:
        save(file, *args, **kwargs)
        if name == "save":
            values = {"array": args[0] if args else kwargs["arr"]}
        else:
            values = {f"arr_{number}": each for number, each in enumerate(args)} | kwargs
        _after_saving(file, lambda: floats_in(values), False)


def _hook_arrays(numpy: Any) -> None:
    for name in ("save", "savez", "savez_compressed"):
        _hook_numpy(numpy, name)


def install() -> None:
    _hook_torch()
    after_import("torch.distributed.checkpoint.state_dict_saver", _hook_distributed_saves)
    after_import("torch.distributed.checkpoint.filesystem", _hook_file_system)
    after_import("safetensors.torch", _hook_safetensors)
    after_import("numpy", _hook_arrays)
