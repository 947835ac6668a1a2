"""One rank of a test: join the group, run the test's three phases, and report them."""

import atexit
import collections
import faulthandler
import io
import itertools
import os
import pickle
import select
import sys
import threading
import time
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed.device_mesh
from _pytest.runner import runtestprotocol
from torch._C._distributed_c10d import FileStore

from rankwise._failure import call_context, collectives, hooks  # noqa: F401  Loaded once, before the fork.
from rankwise._pytest import devices
from rankwise._pytest.fixtures import RANK_AND_JOB
from rankwise._pytest.marker import Job

SKIPPED_STATUS = 77
EXIT_BARRIER_SECONDS = 1
# The listeners of these hooks write to the terminal, to files or to xdist's controller, which a rank must not do.
SILENCED = ("runtest_logreport", "warning_recorded", "exception_interact", "runtest_logstart", "runtest_logfinish")


def _portable(value: object) -> object:
    return value if type(value) in (str, int, float, bool, type(None)) else str(value)


class Reporter:
    """A plugin in each rank, which writes every report at once, so that a later crash loses none."""

    def __init__(self) -> None:
        self.fd = -1
        self.status = 0

    def write(self, kind: str, value: object) -> None:
        with open(self.fd, "ab", closefd=False) as file:
            pickle.dump((kind, value), file)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        runtestprotocol(item, nextitem=None)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        report.raised = ""
        if call.excinfo and call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception)):
            report.raised = "skip"
        elif call.excinfo:
            report.raised, self.status = "failure", 1
            hooks.note_failure(call.excinfo.value)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        raised = getattr(report, "raised", "")
        if hasattr(report, "context") and raised != "failure":  # A subtest's report, which does not decide the test.
            return
        fields = pytest.TestReport._to_json(report)
        kept = ("nodeid", "location", "outcome", "longrepr", "when", "sections", "wasxfail")
        properties = [(str(name), _portable(value)) for name, value in report.user_properties]
        fields = {name: fields[name] for name in kept if name in fields}
        self.write("report", {**fields, "keywords": {}, "user_properties": properties, "raised": raised})
        if raised == "skip" and self.status == 0:
            self.status = SKIPPED_STATUS
            hooks.note_leaving(self.status)  # The rank's teardown may block on ranks that wait for it.

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if self.fd >= 0:  # Registering the plugin replays the warnings of collection.
            where = warning_message.filename, warning_message.lineno
            category = f"{warning_message.category.__module__}:{warning_message.category.__name__}"
            self.write("warning", (str(warning_message.message), category, *where))


def detach(config: pytest.Config) -> Reporter:
    """In the fork server: detach from the pytest process's terminal, capture and exit handlers."""
    for name in SILENCED:
        getattr(config.hook, f"pytest_{name}")._hookimpls.clear()
    config.pluginmanager.register(reporter := Reporter())
    atexit._clear()
    faulthandler.disable()
    return reporter


def _release_output(config: pytest.Config) -> None:
    """Leave capturing to the launcher, so that a crashing rank's output survives. capsys and capfd still work."""
    if (manager := config.pluginmanager.getplugin("capturemanager")) and (shared := manager._global_capturing):
        # Log handlers that were made during collection write to these files.
        for fd, capture in ((1, shared.out), (2, shared.err)):
            if hasattr(capture, "targetfd_save") and hasattr(capture, "tmpfile"):
                os.dup2(fd, capture.tmpfile.fileno(), inheritable=False)
        config.add_cleanup(lambda: shared)  # Keeps `shared` alive, since collecting it would close the files.
        manager._global_capturing, manager._method = None, "no"
        manager.start_global_capturing()
    for name, fd in (("stdout", 1), ("stderr", 2)):
        stream = io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)


def _share_temporary_folders(config: pytest.Config, serial: int) -> None:
    """Give all ranks the same folder for their first request of a name, another for their second, and so on."""
    if (factory := getattr(config, "_tmp_path_factory", None)) is None:
        return
    requests: collections.Counter[str] = collections.Counter()

    def mktemp(basename: str, numbered: bool = True) -> Path:
        name = factory._ensure_relative_to_basetemp(basename)
        requests[name] += 1
        folder: Path = factory.getbasetemp() / (f"{name}-{serial}-{requests[name]}.ranks" if numbered else name)
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    factory.mktemp = mktemp
    factory._retention_policy = "all"  # The first rank to pass must not remove what the others still use.


def _reseed() -> None:
    """Reseed generators that were never seeded. Forks would draw equal numbers, which hides a missing seed."""
    if torch.initial_seed() >= 2**32:
        torch.default_generator.seed()
    # The first word of NumPy's state is the user's seed, or 2**31 if NumPy chose the seed itself.
    if (random := sys.modules.get("numpy.random")) and random.get_state()[1][0] == 2**31:
        random.seed()


class TestRun:
    """One job of one test. It is made in the fork server, and `run_rank` runs in each rank."""

    def __init__(self, item: pytest.Item, job: Job, serial: int, reporter: Reporter, files: list[str]) -> None:
        self._item, self._job, self._serial, self._reporter, self._files = item, job, serial, reporter, files
        self._arrivals = [os.pipe() for _ in files]

    def close(self) -> None:
        for fd in itertools.chain(*self._arrivals):
            os.close(fd)

    def _barrier(self, rank: int, seconds: float | None = None) -> None:
        """A barrier over pipes, which unlike a collective cannot be matched with one of the test's calls."""
        for _, fd in self._arrivals:
            os.write(fd, b".")
        deadline = time.monotonic() + (seconds or 0)
        poller = select.poll()
        poller.register(self._arrivals[rank][0], select.POLLIN)
        for _ in self._arrivals:
            if not poller.poll(None if seconds is None else max(deadline - time.monotonic(), 0) * 1000):
                return
            os.read(self._arrivals[rank][0], 1)

    def _set_up(self, rank: int) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        config = self._item.config
        _release_output(config)
        hooks.arm()
        _share_temporary_folders(config, self._serial)
        _reseed()
        config.stash[RANK_AND_JOB] = rank, self._job
        self._reporter.fd = os.open(self._files[rank], os.O_WRONLY | os.O_APPEND)
        if os.environ.get("OMP_NUM_THREADS", "").isdigit():  # OpenMP read the variable before the fork.
            torch.set_num_threads(max(int(os.environ["OMP_NUM_THREADS"]), 1))
        devices.select(self._job, rank)

    def _join_group(self, rank: int) -> None:
        # A file needs no port, and outlives a rank 0 that ends first. The launcher removes its folder.
        store = FileStore(os.path.join(os.environ["RANKWISE_EVIDENCE"], os.pardir, "store"), -1)
        dist.init_process_group(devices.backend_of(self._job), store=store, rank=rank, world_size=len(self._files))
        self._barrier(rank)  # A rank that ends at once must not break the connections that others are still making.

    def run_rank(self, rank: int) -> int:
        """Returns the exit status."""
        try:
            known, threads = len(sys.modules), set(threading.enumerate())
            self._set_up(rank)
            if self._job.init:
                self._join_group(rank)
            self._item.ihook.pytest_runtest_protocol(item=self._item, nextitem=None)
            if self._reporter.status != 0:
                self._barrier(rank, 0)
            else:
                # Wait only briefly: a rank that waits for this one in a collective fails only when this one exits.
                self._barrier(rank, EXIT_BARRIER_SECONDS)
                for thread in set(threading.enumerate()) - threads:
                    if not thread.daemon:
                        thread.join()
                if dist.is_initialized():
                    dist.destroy_process_group()
            self._reporter.write("finished", list(sys.modules)[known:])
            hooks.note_leaving(self._reporter.status)
            atexit._run_exitfuncs()
            return self._reporter.status
        except BaseException as error:
            hooks.note_failure(error)
            return 1
