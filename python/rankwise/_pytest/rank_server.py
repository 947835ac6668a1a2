"""Run tests on ranks, through a fork server that is a fork of pytest from before any test has run."""

import contextlib
import ctypes
import importlib.metadata
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import IO, Any, NoReturn

import pytest

from rankwise import _launcher
from rankwise._launch import fork_server
from rankwise._pytest.marker import Job, given_options
from rankwise._pytest.outcome import Outcome, RankResult, judge

# Modules that are slow to import and safe to fork, with the words in a test file that predict their use.
LATE_IMPORTS = {
    "torch._dynamo": (b".optim", b"torch.compile"),
    "torch.distributed.tensor": (b"distributed.tensor", b"assert_close"),
    "torch.distributed.fsdp": (),
    "torch.distributed.checkpoint": (),
    "torch.distributed.pipelining": (),
}
GRACE_SECONDS = 2
OMP_PAUSE_SOFT = 1
SKIP = "skip: "  # Begins the server's reason for a refusal that is no error.


def _end_openmp_threads() -> None:
    """GNU OpenMP would wait for ever, in a fork, for the threads that a tensor made during collection has started."""
    if (native := sys.modules.get("torch._C")) is not None:
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(native.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _list_backends_once() -> None:
    """Cache the entry points that PyTorch reads for each new group, which takes longer than connecting does."""
    search, group, path = importlib.metadata.entry_points, "torch.distributed.backends", list(sys.path)
    found = search(group=group)

    def entry_points(**given: Any) -> Any:
        return found if given == {"group": group} and sys.path == path else search(**given)

    importlib.metadata.entry_points = entry_points


def _import_quietly(modules: list[str]) -> None:
    for name in modules:
        with contextlib.suppress(Exception), warnings.catch_warnings(record=True):  # The test reports any error.
            importlib.import_module(name)


def _serve(config: pytest.Config, items: list[pytest.Item], socket_fd: int) -> NoReturn:
    """The server. Each job's command is one pickled request from RankServer.run, in hexadecimal."""
    # A rank patches os._exit, which would log a second exit over the one that run_rank has logged.
    status, exit_unlogged = 1, os._exit
    try:
        from rankwise._pytest import devices, rank

        _list_backends_once()
        reporter = rank.detach(config)
        sources = b"".join(file.read_bytes() for file in {item.path for item in items} if file.is_file())
        _import_quietly([name for name, words in LATE_IMPORTS.items() if any(word in sources for word in words)])
        device_counts: dict[str, int | str] = {}
        runs: list[rank.TestRun] = []

        def prepare(command: list[str]) -> str | None:
            try:
                number, job, serial, files, modules = pickle.loads(bytes.fromhex(command[0]))
                _import_quietly(modules)
                if (reason := devices.skip_reason(job, device_counts)) is not None:
                    return SKIP + reason
                while runs:
                    runs.pop().close()
                runs.append(rank.TestRun(items[number], job, serial, reporter, files))
            except Exception as error:  # It fails this test only.
                return str(error) if isinstance(error, _launcher.Error) else traceback.format_exc()
            return None

        _, own_rank = fork_server.serve(socket_fd, prepare)
        status = runs[0].run_rank(own_rank)
    except Exception:
        os.write(2, traceback.format_exc().encode(errors="backslashreplace"))
    finally:
        ctypes.CDLL(None).fflush(None)
        exit_unlogged(status)


class RankServer:
    """The pytest process's end. The server, and all below it, ends on `close` or when pytest dies."""

    def __init__(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self._config, self._items = config, items
        self._serial = 0
        self._used_modules: set[str] = set()
        if factory := getattr(config, "_tmp_path_factory", None):
            factory.getbasetemp()  # Created before the fork, so that the ranks share it.
        _end_openmp_threads()
        sys.stdout.flush()
        sys.stderr.flush()
        self._server = _launcher.ForkServer("the fork of pytest", lambda fd: _serve(config, items, fd))

    def close(self) -> None:
        self._server.close()

    def run(self, number: int, job: Job) -> Outcome:
        """Run `items[number]` as `job`."""
        try:
            with contextlib.ExitStack() as files:
                count = job.world_size + 2
                return self._run(number, job, [files.enter_context(tempfile.TemporaryFile()) for _ in range(count)])
        except _launcher.Error as error:
            reason = str(error)
        if reason.startswith(SKIP):
            return _skipped(self._items[number], reason.removeprefix(SKIP))
        pytest.fail(f"cannot run the test on its ranks: {reason}", pytrace=False)

    def _run(self, number: int, job: Job, files: list[IO[bytes]]) -> Outcome:
        """`files` take the standard output, the standard error, and each rank's reports."""
        item, start = self._items[number], time.perf_counter()
        self._serial += 1
        paths = [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files[2:]]
        request = pickle.dumps((number, job, self._serial, paths, sorted(self._used_modules))).hex()
        is_captured = self._config.getoption("capture", "no") != "no"
        streams = [file.fileno() for file in files[:2]] if is_captured else [1, 2]
        report = self._server.run(request, job.world_size, job.watch, job.timeout, GRACE_SECONDS, *streams)
        report.command = self._command(item)
        for file in files:
            file.seek(0)
        results = [RankResult.read(file) for file in files[2:]]
        self._used_modules.update(name for result in results for name in result.imported if name in LATE_IMPORTS)
        outcome = judge(report, results, *(file.read().decode(errors="replace") for file in files[:2]))
        outcome.seconds = time.perf_counter() - start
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
