"""Log how this process fails, as it happens. src/failure/evidence reads the log.

This runs before the program's folder is on sys.path, so a module imported here would hide the program's own module of
that name. It therefore imports only modules that are built in or loaded anyway, and does without `json`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import faulthandler
import os
import sys
import time

from rankwise._failure.exception_chain import chain_of, stack_at, stack_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

VERSION = 1
STATUS_SIGNAL = _signal.SIGRTMIN + 9
MOST_EVENTS_OF_A_KIND = 8
OWNER = "RANKWISE_EVIDENCE_OWNER"
LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
    "PALS_RANKID": "WORLD_SIZE",
    "PMIX_RANK": "WORLD_SIZE",
}
OWN_FILES = (__file__, os.path.join(os.path.dirname(__file__), "hooks.py"))
ESCAPES = {code: f"\\u{code:04x}" for code in [*range(32), *b'"\\']}
_enable_faulthandler = faulthandler.enable  # Taken before the hooks wrap it.


def _encode(value: object) -> str:
    if isinstance(value, str):
        return '"' + value.encode("utf-8", "backslashreplace").decode().translate(ESCAPES) + '"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_encode(name)}: {_encode(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_encode, value)) + "]"
    return "null" if value is None else str(value).lower()


def ignore_errors(action: Callable[..., object], *arguments: object) -> None:
    """Call `action`. A full disk or a lack of memory may lose evidence, but must not change how the program fails."""
    try:
        action(*arguments)
    except Exception:
        return


def _identity() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as boot, open("/proc/self/stat", "rb") as stat:
        start = stat.read().rpartition(b")")[2].split()[19]
        return f"{boot.read().decode().strip()} {os.readlink('/proc/self/ns/pid')} {start.decode()}"


def _status_of(code: object) -> int:
    return int(code) & 0xFF if isinstance(code, int) else int(code is not None)


def _has_returned(frame: FrameType) -> bool:
    from opcode import opname

    return "RETURN" in opname[frame.f_code.co_code[frame.f_lasti]]


class FailureLog:
    """One interpreter's log. It writes only between `open` and a fork, so a rank's worker processes write nothing."""

    def __init__(self) -> None:
        self.stacks = os.open(os.devnull, os.O_WRONLY)
        self.stacks_status = os.fstat(self.stacks)
        self.user_has_faulthandler = faulthandler.is_enabled()
        self.reset()

    def reset(self) -> None:
        self.file: str | None = None
        self.thread = _thread.get_ident()
        self.counts: dict[str, int] = {}
        self.outermost: FrameType | None = None
        self.pending_exit: dict[str, Any] | None = None

    def dump_stacks_to(self, file: str) -> None:
        # The program may have closed the descriptor, and have a file of its own under that number.
        if os.path.samestat(os.fstat(self.stacks), self.stacks_status):
            opened = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.dup2(opened, self.stacks, inheritable=False)
            os.close(opened)
            self.stacks_status = os.fstat(self.stacks)

    def on_fork(self) -> None:
        self.reset()
        ignore_errors(self.dump_stacks_to, os.devnull)

    def open(self, nested: bool) -> None:
        stem = os.path.join(os.environ["RANKWISE_EVIDENCE"], f"{os.getpid()}-{os.urandom(4).hex()}")
        self.dump_stacks_to(stem + ".stacks")
        if not self.user_has_faulthandler:
            _enable_faulthandler(self.stacks)
        if _thread.get_ident() == self.thread and _signal.getsignal(STATUS_SIGNAL) == _signal.SIG_DFL:
            _signal.signal(STATUS_SIGNAL, lambda *_: ignore_errors(self.on_status_signal))
            faulthandler.register(STATUS_SIGNAL, self.stacks, chain=True)
            _signal.siginterrupt(STATUS_SIGNAL, True)  # Otherwise a wait for a lock resumes without the handler.
            # Slurm and torch.multiprocessing send SIGTERM straight to the rank, without asking for its status.
            if _signal.getsignal(_signal.SIGTERM) == _signal.SIG_DFL:
                faulthandler.register(_signal.SIGTERM, self.stacks, all_threads=False, chain=True)
        names = sorted(LAUNCHERS, key=lambda name: (LAUNCHERS[name] not in os.environ, name == "SLURM_PROCID"))
        rank = next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 0)
        process = {"pid": os.getpid(), "identity": _identity(), "signal": STATUS_SIGNAL, "thread": self.thread}
        folders = {"cwd": os.getcwd(), "package": os.path.dirname(os.path.dirname(__file__))}
        self.file = stem + ".python"
        self.write("start", version=VERSION, rank=rank, nested=nested, **process, **folders)

    def write(self, event: str, **fields: object) -> None:
        self.counts[event] = self.counts.get(event, 0) + 1
        if self.file is not None and self.counts[event] <= MOST_EVENTS_OF_A_KIND:
            with open(self.file, "ab", buffering=0) as file:
                file.write(_encode({"event": event, "time": time.time(), **fields}).encode() + b"\n")

    def on_group_joined(self, rank: int, world: int) -> None:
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

    def log_uncaught(self, error: BaseException | None) -> None:
        if self.file is not None and error is not None and "exception" not in self.counts:
            self.write("exception", chain=chain_of(error))

    def on_print_exc(self) -> None:
        """multiprocessing prints the exception that ends a process, and passes it to no hook."""
        if self.file is not None and _is_in_multiprocessing(stack_at(sys._getframe())):
            self.log_uncaught(sys.exc_info()[1])

    def on_thread_error(self, arguments: Any) -> None:
        if self.file is not None and isinstance(arguments.exc_value, Exception):
            self.write("thread", chain=chain_of(arguments.exc_value))

    def on_exit_call(self, code: object = None) -> None:
        """The program may yet catch the SystemExit, so nothing is written until the process really exits."""
        if self.file is None or _thread.get_ident() != self.thread:
            return
        status, stack, handled = _status_of(code), stack_at(sys._getframe()), sys.exc_info()[1]
        if self.pending_exit is None or self.pending_exit["status"] != status or not _is_relayed(handled, stack):
            chain = chain_of(handled, in_flight=True) if status != 0 and isinstance(handled, Exception) else []
            self.pending_exit = {"status": status, "stack": stack, "time": time.time(), "chain": chain}
        self.find_outermost()

    def log_exit(self, status: int | None = None) -> None:
        pending_exit = dict(self.pending_exit or {"status": status, "stack": [], "time": time.time()})
        if (chain := pending_exit.pop("chain", None)) and "exception" not in self.counts:
            self.write("exception", chain=chain, time=pending_exit["time"])
        self.write("exit", **pending_exit)

    def on_immediate_exit(self, code: object) -> None:
        self.on_exit_call(code)
        self.log_exit(_status_of(code))

    def on_shutdown(self) -> None:
        """Runs before the interpreter waits for threads and calls the program's atexit functions."""
        outermost, self.outermost = self.outermost, None
        # multiprocessing shuts threading down while the process still runs.
        if self.file is None or "exit" in self.counts or _is_in_multiprocessing(stack_at(sys._getframe())):
            return
        if outermost is not None and _has_returned(outermost):
            self.pending_exit = None
            self.log_exit(0)
        elif getattr(sys, "last_value", None) is not None:
            self.log_uncaught(sys.last_value)  # The program may have replaced sys.excepthook.
        else:
            self.log_exit()

    def on_status_signal(self) -> None:
        """Answer the launcher's signal with the exception or exit that the main thread is handling, if any."""
        _signal.siginterrupt(STATUS_SIGNAL, True)
        handled = sys.exc_info()[1]
        if isinstance(handled, SystemExit):
            exited = self.pending_exit["time"] if self.pending_exit else time.time()
            self.write("answer", status=_status_of(handled.code), stack=stack_of(handled), exited=exited)
        else:
            self.write("answer", chain=chain_of(handled, in_flight=True) if handled is not None else [])


def _is_in_multiprocessing(stack: list[str]) -> bool:
    caller = next((frame for frame in stack if not frame.startswith(OWN_FILES) and "/threading.py:" not in frame), "")
    return "/multiprocessing/" in caller and "/torch/multiprocessing/" not in caller


def _is_relayed(handled: BaseException | None, stack: list[str]) -> bool:
    """Whether a call to exit only passes on the status of an earlier call, whose stack is more informative."""
    return isinstance(handled, SystemExit) or (handled is None and _is_in_multiprocessing(stack))
