"""Where a run has no sandbox: set aside each file before the program changes it.

The launcher puts them back after the run. This sees what Python, torch.save and safetensors write, and nothing that
other native code or other programs do.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import threading
from typing import Any

from rankwise._imports import after_import

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
CACHES = ("/__pycache__", "/huggingface/hub", "/torch/hub", "/torchinductor_")
# For each audit event, the positions of the paths that it changes and of their folders' descriptors.
CHANGES = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}


class Journal:
    """`NAME.json` says what a path was before the run, and `NAME.file` is its content. The first rank to ask wins."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._exempt = (os.path.join(os.path.dirname(folder), ""), "/dev/", "/proc/", "/sys/")
        self._busy = threading.local()

    def keep(self, target: Any, folder_fd: int | None = None, follow: bool = True) -> None:
        if not isinstance(target, str | bytes | os.PathLike) or getattr(self._busy, "now", False):
            return
        path = os.fsdecode(target)
        if folder_fd is not None and folder_fd >= 0:
            path = os.path.join(f"/proc/self/fd/{folder_fd}", path)
        head, tail = os.path.split(path.rstrip("/"))
        path = os.path.realpath(path) if follow else os.path.join(os.path.realpath(head), tail)
        if path.startswith(self._exempt) or any(cache in path for cache in CACHES):
            return
        self._busy.now = True
        try:
            self._keep(path)
        finally:
            self._busy.now = False

    def _keep(self, path: str) -> None:
        stem = os.path.join(self._folder, hashlib.sha256(os.fsencode(path)).hexdigest())
        with open(f"{stem}.json", "a", encoding="utf-8") as entry:
            fcntl.flock(entry, fcntl.LOCK_EX)
            if os.fstat(entry.fileno()).st_size:
                return
            if os.path.isdir(path) and not os.path.islink(path):
                was = "folder"
            elif os.path.isfile(path) or os.path.islink(path):
                was = "file"
                shutil.copy2(path, f"{stem}.file", follow_symlinks=False)
            else:
                was = "other" if os.path.lexists(path) else "nothing"
            mode = os.stat(path).st_mode & 0o7777 if was == "folder" else 0
            json.dump({"path": path, "was": was, "mode": mode}, entry)

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" and args[2] & WRITING) or event == "os.truncate":
            self.keep(args[0])
        for path, folder_fd in CHANGES.get(event, ()):
            self.keep(args[path], args[folder_fd], follow=False)
        if event == "os.rename" and os.path.isdir(args[0]):
            for folder, folders, files in os.walk(os.fsdecode(args[0])):
                for name in (*folders, *files):
                    self.keep(os.path.join(folder, name), follow=False)


def install(folder: str) -> None:
    journal = Journal(folder)
    sys.addaudithook(journal.audit)

    def keep_before(owner: Any, name: str) -> None:
        write = getattr(owner, name)

        def kept(first: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            journal.keep(filename)
            return write(first, filename, *args, **kwargs)

        setattr(owner, name, kept)

    after_import("torch.serialization", lambda module: keep_before(module._open_zipfile_writer_file, "__init__"))
    after_import("safetensors.torch", lambda module: keep_before(module, "serialize_file"))
