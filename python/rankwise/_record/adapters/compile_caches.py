"""Let the runs of one check share what they compile: C++ extensions, and the kernels of Inductor and Triton.

Each run's writes are private, so each would compile all anew. A cache is moved into the check's own folder when it is
first needed, and begins with what the user's cache holds.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankwise._launch.imports import after_import
from rankwise._record.patching import replaces

if TYPE_CHECKING:
    from rankwise._linked._recorder import Settings


def shared_copy(cache: Path, original: str, copy: Callable[[str, str], object]) -> str:
    """The folder in `cache` that stands for `original`. The first rank to ask fills it, calling `copy` on each file."""
    source = Path(original).absolute()
    if source.is_relative_to(cache):  # Inherited from the process that started this one.
        return original
    folder = cache / hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir()
            ignored = shutil.ignore_patterns("lock", "locks", "*.lock")
            with contextlib.suppress(OSError):  # Whatever is absent or unreadable is compiled again.
                shutil.copytree(source, folder, copy_function=copy, ignore=ignored, dirs_exist_ok=True)
    return str(folder)


def _linked(cache: Path, original: str) -> str:
    """A cache of kernels may be huge. A write through one of these links is redirected like any to the user's files."""
    return shared_copy(cache, original, os.symlink)


def _share_extensions(cache: Path, module: Any) -> None:
    build_folder = module._get_build_directory

    @replaces(module, "_get_build_directory")
    def shared(*args: Any, **kwargs: Any) -> str:
        # Copies with their times, because Ninja decides by those, and rebuilds in place.
        return shared_copy(cache, build_folder(*args, **kwargs), shutil.copy2)


def _share_inductor(cache: Path, module: Any) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _linked(cache, module.cache_dir())
    if hasattr(module, "_HEADER_DIR"):  # Precompiled headers do not follow the variable.
        module._HEADER_DIR = _linked(cache, module._HEADER_DIR)
        module._HEADER_LOCK_DIR = os.path.join(module._HEADER_DIR, "locks")


def _share_triton(cache: Path, _: Any) -> None:
    if "TRITON_CACHE_DIR" in os.environ:
        os.environ["TRITON_CACHE_DIR"] = _linked(cache, os.environ["TRITON_CACHE_DIR"])
        return
    # Inductor has a folder of its own for Triton unless TRITON_CACHE_DIR is set, so that variable stays unset.
    home = Path(os.environ.get("TRITON_HOME") or Path.home())
    if not home.is_relative_to(cache):
        shared = _linked(cache, str(home / ".triton"))
        new_home = Path(f"{shared}-home")
        new_home.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (new_home / ".triton").symlink_to(shared)
        os.environ["TRITON_HOME"] = str(new_home)


def begin(settings: "Settings") -> None:
    if not settings.cache:
        return
    cache = Path(settings.cache).absolute()
    after_import("torch.utils.cpp_extension", functools.partial(_share_extensions, cache))
    after_import("torch._inductor.codecache", functools.partial(_share_inductor, cache))
    after_import("triton", functools.partial(_share_triton, cache))
