"""Write down, as it happens, how this process fails. src/launch/python_process.cpp reads it.

This runs before the program's folder is on sys.path, where a module that it imported would hide the program's own of
that name. So it keeps to the modules that are built in or loaded anyway, and does without `json`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _sitebuiltins
import _thread
import atexit
import faulthandler
import os
import sys
import time

from rankwise import _raised
from rankwise._imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType
    from typing import Any

VERSION = 1
QUESTION = _signal.SIGRTMIN + 9
MOST_OF_A_KIND = 8
OWNER = "RANKWISE_EVIDENCE_OWNER"
RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
ESCAPES = {code: f"\\u{code:04x}" for code in [*range(32), *b'"\\']}


def _encode(value: object) -> str:
    if isinstance(value, str):
        return '"' + value.encode("utf-8", "backslashreplace").decode().translate(ESCAPES) + '"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_encode(name)}: {_encode(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_encode, value)) + "]"
    return "null" if value is None else str(value).lower()


def _quietly(action: Callable[..., object], *arguments: object) -> None:
    """A full disk, or a lack of memory, must lose only evidence, and never change how the program fails."""
    try:
        action(*arguments)
    except Exception:
        return


def _precede(owner: object, name: str, note: Callable[..., object]) -> None:
    """Call `note` with the arguments of every call to the function `name` of `owner`."""
    original = getattr(owner, name)

    def noted(*arguments: Any, **options: Any) -> Any:
        _quietly(note, *arguments)
        return original(*arguments, **options)

    noted.__name__ = noted.__qualname__ = name
    noted.__module__, noted.__doc__ = getattr(owner, "__name__", ""), original.__doc__
    setattr(owner, name, noted)
    # Libraries tell by this comparison whether the program has installed a hook.
    if getattr(owner, f"__{name}__", None) is original:
        setattr(owner, f"__{name}__", noted)


def _identity() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as boot, open("/proc/self/stat", "rb") as stat:
        start = stat.read().rpartition(b")")[2].split()[19]
        return f"{boot.read().decode().strip()} {os.readlink('/proc/self/ns/pid')} {start.decode()}"


def _status_of(code: object) -> int:
    return int(code) & 0xFF if isinstance(code, int) else int(code is not None)


def _has_returned(frame: FrameType) -> bool:
    from opcode import opname

    return "RETURN" in opname[frame.f_code.co_code[frame.f_lasti]]


class _Witness:
    """One for each interpreter. It writes only between `open` and a fork, so that helpers of a rank leave nothing."""

    def __init__(self) -> None:
        self.stacks = os.open(os.devnull, os.O_WRONLY)
        self.stacks_status = os.fstat(self.stacks)
        self.user_has_faulthandler = faulthandler.is_enabled()
        self.forget()

    def forget(self) -> None:
        self.file: str | None = None
        self.thread = _thread.get_ident()
        self.counts: dict[str, int] = {}
        self.outermost: FrameType | None = None
        self.leaving: dict[str, Any] | None = None

    def dump_stacks_to(self, file: str) -> None:
        # The program may have closed the descriptor, and have a file of its own under that number.
        if os.path.samestat(os.fstat(self.stacks), self.stacks_status):
            opened = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.dup2(opened, self.stacks, inheritable=False)
            os.close(opened)
            self.stacks_status = os.fstat(self.stacks)

    def forked(self) -> None:
        self.forget()
        _quietly(self.dump_stacks_to, os.devnull)

    def open(self, nested: bool) -> None:
        stem = os.path.join(os.environ["RANKWISE_EVIDENCE"], f"{os.getpid()}-{os.urandom(4).hex()}")
        self.dump_stacks_to(stem + ".stacks")
        if not self.user_has_faulthandler:
            _enable_faulthandler(self.stacks)
        if _thread.get_ident() == self.thread and _signal.getsignal(QUESTION) == _signal.SIG_DFL:
            _signal.signal(QUESTION, lambda *_: _quietly(self.answer))
            faulthandler.register(QUESTION, self.stacks, chain=True)
            _signal.siginterrupt(QUESTION, True)  # Or a wait for a lock would go on without the Python handler.
            # Slurm and torch.multiprocessing send this to the rank itself, with no question first.
            if _signal.getsignal(_signal.SIGTERM) == _signal.SIG_DFL:
                faulthandler.register(_signal.SIGTERM, self.stacks, all_threads=False, chain=True)
        rank = next((int(os.environ[name]) for name in RANKS if os.environ.get(name, "").isdigit()), 0)
        process = {"pid": os.getpid(), "identity": _identity(), "signal": QUESTION, "thread": self.thread}
        folders = {"cwd": os.getcwd(), "package": os.path.dirname(__file__)}
        self.file = stem + ".python"
        self.write("start", version=VERSION, rank=rank, nested=nested, **process, **folders)

    def write(self, event: str, **fields: object) -> None:
        self.counts[event] = self.counts.get(event, 0) + 1
        if self.file is not None and self.counts[event] <= MOST_OF_A_KIND:
            with open(self.file, "ab", buffering=0) as file:
                file.write(_encode({"event": event, "time": time.time(), **fields}).encode() + b"\n")

    def joined(self, rank: int, world: int) -> None:
        if self.file is None:
            self.open(nested=True)
        self.write("group", rank=rank, world=world)
        self.find_outermost()

    def find_outermost(self) -> None:
        if _thread.get_ident() == self.thread:
            frame = sys._getframe()
            while frame.f_back is not None:
                frame = frame.f_back
            self.outermost = frame

    def surfaced(self, error: BaseException | None) -> None:
        if self.file is not None and error is not None and "exception" not in self.counts:
            self.write("exception", chain=_raised.chain_of(error))

    def printing(self) -> None:
        """multiprocessing prints the exception that ends a process, and passes it to no hook."""
        if self.file is not None and _is_in_multiprocessing(_raised.stack_at(sys._getframe())):
            self.surfaced(sys.exc_info()[1])

    def thread_died(self, arguments: Any) -> None:
        if self.file is not None and isinstance(arguments.exc_value, Exception):
            self.write("thread", chain=_raised.chain_of(arguments.exc_value))

    def exit_called(self, code: object = None) -> None:
        """The program may yet catch the SystemExit, so nothing is written until it is seen to leave."""
        if self.file is None or _thread.get_ident() != self.thread:
            return
        status, stack, handled = _status_of(code), _raised.stack_at(sys._getframe()), sys.exc_info()[1]
        if self.leaving is None or self.leaving["status"] != status or not _is_relayed(handled, stack):
            chain = _raised.chain_of(handled, in_flight=True) if status != 0 and isinstance(handled, Exception) else []
            self.leaving = {"status": status, "stack": stack, "time": time.time(), "chain": chain}
        self.find_outermost()

    def left(self, status: int | None = None) -> None:
        leaving = dict(self.leaving or {"status": status, "stack": [], "time": time.time()})
        if (chain := leaving.pop("chain", None)) and "exception" not in self.counts:
            self.write("exception", chain=chain, time=leaving["time"])
        self.write("exit", **leaving)

    def vanishing(self, code: object) -> None:
        self.exit_called(code)
        self.left(_status_of(code))

    def shutting_down(self) -> None:
        """Runs before the interpreter waits for threads and calls the program's atexit functions."""
        outermost, self.outermost = self.outermost, None
        # multiprocessing shuts threading down while the process still runs.
        if self.file is None or "exit" in self.counts or _is_in_multiprocessing(_raised.stack_at(sys._getframe())):
            return
        if outermost is not None and _has_returned(outermost):
            self.leaving = None
            self.left(0)
        elif getattr(sys, "last_value", None) is not None:
            self.surfaced(sys.last_value)  # The program may have replaced sys.excepthook.
        else:
            self.left()

    def answer(self) -> None:
        _signal.siginterrupt(QUESTION, True)
        handled = sys.exc_info()[1]
        if isinstance(handled, SystemExit):
            exited = self.leaving["time"] if self.leaving else time.time()
            self.write("answer", status=_status_of(handled.code), stack=_raised.stack_of(handled), exited=exited)
        else:
            self.write("answer", chain=_raised.chain_of(handled, in_flight=True) if handled is not None else [])


def _is_in_multiprocessing(stack: list[str]) -> bool:
    caller = next((frame for frame in stack if not frame.startswith(__file__) and "/threading.py:" not in frame), "")
    return "/multiprocessing/" in caller and "/torch/multiprocessing/" not in caller


def _is_relayed(handled: BaseException | None, stack: list[str]) -> bool:
    """Whether a call to exit only passes on the status of an earlier one, whose place says more."""
    return isinstance(handled, SystemExit) or (handled is None and _is_in_multiprocessing(stack))


_enable_faulthandler = faulthandler.enable
_witness: _Witness | None = None


def _share_faulthandler(witness: _Witness) -> None:
    """A program that enables faulthandler takes it over, and one that asks first is told that it is free."""
    is_enabled = faulthandler.is_enabled
    _precede(faulthandler, "enable", lambda *_: setattr(witness, "user_has_faulthandler", True))
    faulthandler.is_enabled = lambda: witness.user_has_faulthandler and is_enabled()


def _hook_interpreter(witness: _Witness) -> None:
    def hook_threading(threading: ModuleType) -> None:
        _precede(threading, "excepthook", witness.thread_died)
        threading._register_atexit(_quietly, witness.shutting_down)

    _share_faulthandler(witness)
    _precede(sys, "excepthook", lambda _, error, __: witness.surfaced(error))
    _precede(sys, "exit", witness.exit_called)
    _precede(_sitebuiltins.Quitter, "__call__", lambda _, code=None: witness.exit_called(code))
    _precede(os, "_exit", witness.vanishing)
    after_import("threading", lambda threading: _quietly(hook_threading, threading))
    atexit.register(_quietly, witness.shutting_down)
    # That runs after the program's own atexit functions. Only threading's hook runs before them.
    _precede(atexit, "register", lambda *_: _thread.get_ident() == witness.thread and __import__("threading"))
    after_import(
        "traceback", lambda traceback: _quietly(_precede, traceback, "print_exc", lambda *_: witness.printing())
    )
    os.register_at_fork(after_in_child=witness.forked)


def _hook_torch(witness: _Witness) -> None:
    def group_joined(group: Any) -> None:
        if group is not None:
            witness.joined(group.rank(), group.size())

    def rpc_joined(agent: Any) -> None:
        witness.joined(agent.get_worker_info().id, len(agent.get_worker_infos()))

    def watch(_: ModuleType) -> None:
        from rankwise import _watch

        _watch.install(os.environ["RANKWISE_EVIDENCE"], watches_data)

    watches_data = os.environ.get("RANKWISE_WATCH_DATA") == "1"
    after_import("torch", lambda _: witness.find_outermost())
    after_import(
        "torch.distributed.distributed_c10d", lambda c10d: _quietly(_precede, c10d, "_update_default_pg", group_joined)
    )
    after_import("torch.distributed.rpc.api", lambda api: _quietly(_precede, api, "_init_rpc_states", rpc_joined))
    # A job that was to be checked must not pass unchecked. Any other runs as well without its log of calls.
    after_import("torch", watch if watches_data else lambda torch: _quietly(watch, torch))


def note_failure(error: BaseException) -> None:
    """This rank has failed with `error`, although a test runner has caught it and goes on to clean up."""
    if _witness is not None:
        _quietly(_witness.surfaced, error)


def note_leaving(status: int) -> None:
    """This rank has only its cleaning up left, and will then exit with `status`."""
    if _witness is not None and "exit" not in _witness.counts:
        _witness.leaving = None
        _quietly(_witness.left, status)


def arm() -> None:
    """Keep evidence in the folder that RANKWISE_EVIDENCE names, if any. Further calls in a process do nothing.

    The first Python process below the launcher is the rank. One that it starts counts once it joins a process group.
    """
    global _witness
    if not os.environ.get("RANKWISE_EVIDENCE"):
        return
    if _witness is None:
        _witness = _Witness()
        _hook_interpreter(_witness)
        _hook_torch(_witness)
    if _witness.file is None and os.environ.get(OWNER, "") in ("", str(os.getpid())):
        os.environ[OWNER] = str(os.getpid())
        _quietly(_witness.open, False)
