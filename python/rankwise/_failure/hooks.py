"""Hook the interpreter and PyTorch to feed this process's FailureLog. Imports are kept few, as in failure_log."""

from __future__ import annotations

import _sitebuiltins
import _thread
import atexit
import faulthandler
import os
import sys

from rankwise._failure.failure_log import OWNER, FailureLog, ignore_errors
from rankwise._launch.imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


_log: FailureLog | None = None


def call_before(owner: object, name: str, note: Callable[..., object]) -> None:
    """Call `note` with the arguments of every call to the function `name` of `owner`."""
    original = getattr(owner, name)

    def noted(*arguments: Any, **options: Any) -> Any:
        ignore_errors(note, *arguments)
        return original(*arguments, **options)

    noted.__name__ = noted.__qualname__ = name
    noted.__module__, noted.__doc__ = getattr(owner, "__name__", ""), original.__doc__
    setattr(owner, name, noted)
    # Libraries tell by this comparison whether the program has installed a hook.
    if getattr(owner, f"__{name}__", None) is original:
        setattr(owner, f"__{name}__", noted)


def _call_before_in(module: str, name: str, note: Callable[..., object]) -> None:
    """As `call_before`, for a function of a module that the program may import later."""
    after_import(module, lambda owner: ignore_errors(call_before, owner, name, note))


def _share_faulthandler(log: FailureLog) -> None:
    """Let the program take over faulthandler: it appears disabled until the program enables it."""
    is_enabled = faulthandler.is_enabled
    call_before(faulthandler, "enable", lambda *_: setattr(log, "user_has_faulthandler", True))
    faulthandler.is_enabled = lambda: log.user_has_faulthandler and is_enabled()


def _hook_interpreter(log: FailureLog) -> None:
    def hook_threading(threading: ModuleType) -> None:
        call_before(threading, "excepthook", log.on_thread_error)
        threading._register_atexit(ignore_errors, log.on_shutdown)

    _share_faulthandler(log)
    call_before(sys, "excepthook", lambda _, error, __: log.log_uncaught(error))
    call_before(sys, "exit", log.on_exit_call)
    call_before(_sitebuiltins.Quitter, "__call__", lambda _, code=None: log.on_exit_call(code))
    call_before(os, "_exit", log.on_immediate_exit)
    after_import("threading", lambda threading: ignore_errors(hook_threading, threading))
    atexit.register(ignore_errors, log.on_shutdown)
    # Our atexit function runs after the program's. Only threading's hook runs before them, so import threading then.
    call_before(atexit, "register", lambda *_: _thread.get_ident() == log.thread and __import__("threading"))
    _call_before_in("traceback", "print_exc", lambda *_: log.on_print_exc())
    os.register_at_fork(after_in_child=log.on_fork)


def _hook_torch(log: FailureLog) -> None:
    def group_joined(group: Any) -> None:
        if group is not None:
            log.on_group_joined(group.rank(), group.size())

    def rpc_joined(agent: Any) -> None:
        log.on_group_joined(agent.get_worker_info().id, len(agent.get_worker_infos()))

    def watch(_: ModuleType) -> None:
        from rankwise import _build

        try:
            from rankwise._failure import collectives
        except _build.WrongTorch as error:
            if not watches_data and os.environ.get("RANK") == "0":
                print(f"rankwise: the report will not name collectives. {error}", file=sys.stderr)
            raise
        collectives.install(os.environ["RANKWISE_EVIDENCE"], watches_data)
        if os.environ.get("RANKWISE_WATCH_STEPS") == "1" and "RANKWISE_RECORD" not in os.environ:
            from rankwise._watch.install import install

            install(os.environ["RANKWISE_EVIDENCE"])

    def judge_operators(_: ModuleType) -> None:
        from rankwise._operators.install import install

        install()

    watches_data = os.environ.get("RANKWISE_WATCH_DATA") == "1"
    after_import("torch", lambda _: log.find_outermost())
    _call_before_in("torch.distributed.distributed_c10d", "_update_default_pg", group_joined)
    _call_before_in("torch.distributed.rpc.api", "_init_rpc_states", rpc_joined)
    # A job that was to be checked must not pass unchecked. Any other job can run without its call log.
    after_import("torch", watch if watches_data else lambda torch: ignore_errors(watch, torch))
    if "RANKWISE_OPS" in os.environ:
        after_import("torch", judge_operators)


def note_failure(error: BaseException) -> None:
    """Log that this rank has failed with `error`, although a test runner has caught it and goes on to clean up."""
    if _log is not None:
        ignore_errors(_log.log_uncaught, error)


def note_leaving(status: int) -> None:
    """Log that this rank has only its clean-up left, and will then exit with `status`."""
    if _log is not None and "exit" not in _log.counts:
        _log.pending_exit = None
        ignore_errors(_log.log_exit, status)


def arm() -> None:
    """Keep evidence in the folder that RANKWISE_EVIDENCE names, if any. Further calls in a process do nothing.

    The first Python process below the launcher is the rank. One that it starts counts once it joins a process group.
    """
    global _log
    if not os.environ.get("RANKWISE_EVIDENCE"):
        return
    if _log is None:
        _log = FailureLog()
        _hook_interpreter(_log)
        _hook_torch(_log)
    if _log.file is None and os.environ.get(OWNER, "") in ("", str(os.getpid())):
        os.environ[OWNER] = str(os.getpid())
        ignore_errors(_log.open, False)
