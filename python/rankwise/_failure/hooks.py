"""Hook the interpreter and PyTorch, so that a Witness hears how this process fails. Imports are as few as there."""

from __future__ import annotations

import _sitebuiltins
import _thread
import atexit
import faulthandler
import os
import sys

from rankwise._failure.failure_log import OWNER, Witness, quietly
from rankwise._launch.imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


_witness: Witness | None = None


def _precede(owner: object, name: str, note: Callable[..., object]) -> None:
    """Call `note` with the arguments of every call to the function `name` of `owner`."""
    original = getattr(owner, name)

    def noted(*arguments: Any, **options: Any) -> Any:
        quietly(note, *arguments)
        return original(*arguments, **options)

    noted.__name__ = noted.__qualname__ = name
    noted.__module__, noted.__doc__ = getattr(owner, "__name__", ""), original.__doc__
    setattr(owner, name, noted)
    # Libraries tell by this comparison whether the program has installed a hook.
    if getattr(owner, f"__{name}__", None) is original:
        setattr(owner, f"__{name}__", noted)


def _share_faulthandler(witness: Witness) -> None:
    """A program that enables faulthandler takes it over, and one that asks first is told that it is free."""
    is_enabled = faulthandler.is_enabled
    _precede(faulthandler, "enable", lambda *_: setattr(witness, "user_has_faulthandler", True))
    faulthandler.is_enabled = lambda: witness.user_has_faulthandler and is_enabled()


def _hook_interpreter(witness: Witness) -> None:
    def hook_threading(threading: ModuleType) -> None:
        _precede(threading, "excepthook", witness.thread_died)
        threading._register_atexit(quietly, witness.shutting_down)

    _share_faulthandler(witness)
    _precede(sys, "excepthook", lambda _, error, __: witness.surfaced(error))
    _precede(sys, "exit", witness.exit_called)
    _precede(_sitebuiltins.Quitter, "__call__", lambda _, code=None: witness.exit_called(code))
    _precede(os, "_exit", witness.vanishing)
    after_import("threading", lambda threading: quietly(hook_threading, threading))
    atexit.register(quietly, witness.shutting_down)
    # That runs after the program's own atexit functions. Only threading's hook runs before them.
    _precede(atexit, "register", lambda *_: _thread.get_ident() == witness.thread and __import__("threading"))
    after_import(
        "traceback", lambda traceback: quietly(_precede, traceback, "print_exc", lambda *_: witness.printing())
    )
    os.register_at_fork(after_in_child=witness.forked)


def _hook_torch(witness: Witness) -> None:
    def group_joined(group: Any) -> None:
        if group is not None:
            witness.joined(group.rank(), group.size())

    def rpc_joined(agent: Any) -> None:
        witness.joined(agent.get_worker_info().id, len(agent.get_worker_infos()))

    def watch(_: ModuleType) -> None:
        from rankwise import _build

        try:
            from rankwise._failure import collectives
        except _build.WrongTorch as error:
            if not watches_data and os.environ.get("RANK") == "0":
                print(f"rankwise: the report will not name collectives. {error}", file=sys.stderr)
            raise
        collectives.install(os.environ["RANKWISE_EVIDENCE"], watches_data)

    watches_data = os.environ.get("RANKWISE_WATCH_DATA") == "1"
    after_import("torch", lambda _: witness.find_outermost())
    after_import(
        "torch.distributed.distributed_c10d", lambda c10d: quietly(_precede, c10d, "_update_default_pg", group_joined)
    )
    after_import("torch.distributed.rpc.api", lambda api: quietly(_precede, api, "_init_rpc_states", rpc_joined))
    # A job that was to be checked must not pass unchecked. Any other runs as well without its log of calls.
    after_import("torch", watch if watches_data else lambda torch: quietly(watch, torch))


def note_failure(error: BaseException) -> None:
    """This rank has failed with `error`, although a test runner has caught it and goes on to clean up."""
    if _witness is not None:
        quietly(_witness.surfaced, error)


def note_leaving(status: int) -> None:
    """This rank has only its cleaning up left, and will then exit with `status`."""
    if _witness is not None and "exit" not in _witness.counts:
        _witness.leaving = None
        quietly(_witness.left, status)


def arm() -> None:
    """Keep evidence in the folder that RANKWISE_EVIDENCE names, if any. Further calls in a process do nothing.

    The first Python process below the launcher is the rank. One that it starts counts once it joins a process group.
    """
    global _witness
    if not os.environ.get("RANKWISE_EVIDENCE"):
        return
    if _witness is None:
        _witness = Witness()
        _hook_interpreter(_witness)
        _hook_torch(_witness)
    if _witness.file is None and os.environ.get(OWNER, "") in ("", str(os.getpid())):
        os.environ[OWNER] = str(os.getpid())
        quietly(_witness.open, False)
