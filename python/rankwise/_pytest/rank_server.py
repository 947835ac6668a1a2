"""A fork of pytest, made before any test has run, which imports torch once and launches the ranks of each test."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.metadata
import os
import signal
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

import pytest

from rankwise import _launcher
from rankwise._pytest.marker import Job, given_options
from rankwise._pytest.outcome import Outcome, judge

# Slow to import, safe to fork, and often imported only on first use: the first optimizer imports dynamo.
LATE_IMPORTS = {
    "torch._dynamo": (b".optim", b"torch.compile"),
    "torch.distributed.tensor": (b"distributed.tensor", b"assert_close"),
    "torch.distributed.fsdp": (),
    "torch.distributed.checkpoint": (),
    "torch.distributed.pipelining": (),
}
GRACE_SECONDS = 2
OMP_PAUSE_SOFT = 1


def _end_openmp_threads() -> None:
    """GNU OpenMP would wait for ever, in a fork, for the threads that a tensor made during collection has started."""
    if (native := sys.modules.get("torch._C")) is not None:
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(native.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _list_backends_once() -> None:
    """For each new group PyTorch reads every package's entry points, which takes longer than connecting does."""
    search, group, path = importlib.metadata.entry_points, "torch.distributed.backends", list(sys.path)
    found = search(group=group)

    def entry_points(**given: Any) -> Any:
        return found if given == {"group": group} and sys.path == path else search(**given)

    importlib.metadata.entry_points = entry_points


class Zygote:
    """The pytest process's end. The fork, and all below it, ends when this is left or pytest dies."""

    def __init__(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        if factory := getattr(config, "_tmp_path_factory", None):
            factory.getbasetemp()  # Or each rank would make its own.
        _end_openmp_threads()
        sys.stdout.flush()
        sys.stderr.flush()
        self._connection, theirs = Pipe()
        parent = os.getpid()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About threads such as xdist's, which it never uses.
            self._pid = os.fork()
        if self._pid == 0:
            self._connection.close()
            _live(theirs, parent, config, items)
        theirs.close()

    def __enter__(self) -> Zygote:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(self._pid, signal.SIGHUP)
            os.waitpid(self._pid, 0)
        _launcher.remove_openmp_registration(self._pid)

    def run(self, number: int, job: Job) -> Outcome:
        """Run the item that had this place in `items`."""
        try:
            self._connection.send((number, job))
            self._await_answer()
            answer: Outcome | str = self._connection.recv()
        except (EOFError, OSError):
            answer = "the process that forks them has died"
        if isinstance(answer, str):
            pytest.fail(f"cannot run the test on its ranks: {answer}", pytrace=False)
        return answer

    def _await_answer(self) -> None:
        try:
            self._connection.poll(None)
        except BaseException:  # Ctrl-C, or another plugin's time limit, after which more tests may follow.
            while not self._connection.poll(0.05):
                os.kill(self._pid, signal.SIGTERM)
            with contextlib.suppress(EOFError, OSError):
                self._connection.recv()
            raise


def _live(connection: Connection, parent: int, config: pytest.Config, items: list[pytest.Item]) -> NoReturn:
    try:
        os.setsid()
        # The launcher has handlers of its own while a job runs, and ends the job on either signal.
        handlers = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGTERM, signal.SIGHUP)}
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        _launcher.signal_at_parents_death(signal.SIGHUP)
        launcher = None
        while os.getppid() == parent:
            try:
                launcher = launcher or _Launcher(config, items, handlers)
                trouble = ""
            except Exception:
                trouble = traceback.format_exc()
            number, job = connection.recv()
            try:
                answer = launcher.run(items[number], job) if launcher else trouble
            except _launcher.Interrupted as interruption:
                answer = f"the launcher was {interruption}"
            except _launcher.Error as error:
                answer = str(error)
            except Exception:
                answer = traceback.format_exc()
            connection.send(answer)
    finally:
        os._exit(0)


class _Launcher:
    def __init__(self, config: pytest.Config, items: list[pytest.Item], handlers: dict[Any, Any]) -> None:
        from rankwise._pytest import rank

        self._config, self._handlers = config, handlers
        self._is_captured = config.getoption("capture", "no") != "no"
        self._device_counts: dict[str, int | str] = {}
        self._serial = 0
        _list_backends_once()
        self._reporter = rank.detach(config)
        sources = b"".join(file.read_bytes() for file in {item.path for item in items} if file.is_file())
        self._warm([name for name, words in LATE_IMPORTS.items() if any(word in sources for word in words)])

    def _warm(self, modules: list[str]) -> None:
        for name in modules:
            with contextlib.suppress(Exception), warnings.catch_warnings(record=True):  # The test will meet it again.
                importlib.import_module(name)
        # Otherwise each rank's first collection would touch, and so copy, every page of the imported modules.
        gc.freeze()

    def run(self, item: pytest.Item, job: Job) -> Outcome | str:
        from rankwise._pytest import devices, rank

        if (shortage := devices.shortage(job, self._device_counts)) is not None:
            return _skipped(item, shortage)
        self._serial += 1
        start = time.perf_counter()
        with rank.Ranks(item, job, self._serial, self._reporter, self._handlers) as ranks:
            streams = [ranks.nameless_file(), ranks.nameless_file()] if self._is_captured else [1, 2]
            report = _launcher.run_forks(ranks.live, job.world_size, job.watch, job.timeout, GRACE_SECONDS, *streams)
            report.command = self._command(item)
            printed = [rank.read_all(fd).decode(errors="replace") if self._is_captured else "" for fd in streams]
            told, imported = ranks.read(LATE_IMPORTS)
            outcome = judge(report, told, *printed)
        outcome.seconds = time.perf_counter() - start
        self._warm(imported)
        return outcome

    def _command(self, item: pytest.Item) -> list[bytes]:
        file = os.path.relpath(item.path, self._config.invocation_params.dir)
        arguments = getattr(self._config, "workerinput", {}).get("mainargv", sys.argv)  # Under xdist, the controller's.
        as_module = Path(arguments[0]).name == "__main__.py"
        words = ["python", "-m", "pytest"] if as_module else ["pytest"]
        words += ["::".join([file, *item.nodeid.split("::", 1)[1:]]), *given_options(self._config)]
        return [os.fsencode(word) for word in words]


def _skipped(item: pytest.Item, reason: str) -> Outcome:
    file, line, _ = item.reportinfo()
    place = (os.fspath(file), (line or 0) + 1, f"Skipped: {reason}")
    report = pytest.TestReport(item.nodeid, item.location, {}, "skipped", place, "setup")
    return Outcome({"setup": report._to_json()}, is_skip=True)
