"""--rankwise-blame and --rankwise-watch for tests of PyTorch's MultiProcessTestCase."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import pytest

from rankwise._pytest.marker import is_watching
from rankwise._testing.failed_comparisons import RERUN

HARNESS = "torch.testing._internal.common_distributed"
UNWATCHED = ("MultiProcContinuousTest", "MultiThreadedTestCase")
STEP_SECONDS = 0.05
# The time after a failure in which the other ranks may fail in the same way.
GRACE_SECONDS = 2.0
TERMINATION_SECONDS = 1.0
SUMMARY_LINE = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rankwise").addoption(
        "--rankwise-blame",
        action="store_true",
        help="name the first point of failure of MultiProcessTestCase tests, and judge the exit of every rank",
    )


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _run_with_evidence(
    folder: str, watches: bool, rank: int, target: Callable[..., object], *args: Any, **kwargs: Any
) -> None:
    from multiprocessing.connection import Connection

    from rankwise._failure import failure_log, hooks

    # The harness sets no RANK, and the test must not find one.
    earlier_rank = os.environ.get("RANK")
    os.environ.update({"RANKWISE_EVIDENCE": folder, failure_log.OWNER: "", "RANK": str(rank)})
    os.environ["RANKWISE_WATCH_DATA"] = str(int(watches))
    hooks.arm()
    if earlier_rank is None:
        del os.environ["RANK"]
    else:
        os.environ["RANK"] = earlier_rank
    pipe: Any = next((argument for argument in args if isinstance(argument, Connection)), None)

    # The harness catches a test's exception and sends its text from the except clause, where it can still be logged.
    def note_and_send(message: object) -> None:
        if (error := sys.exc_info()[1]) is not None:
            hooks.note_failure(error)
        Connection.send(pipe, message)

    if pipe is not None:
        pipe.send = note_and_send
    target(*args, **kwargs)


class _HarnessMonitor:
    """Replaces the two methods of one test case that start its ranks and wait for them."""

    def __init__(self, item: pytest.Function, folder: str) -> None:
        self.item, self.case, self.folder = item, item.instance, folder
        self.harness = sys.modules[HARNESS]
        self.skip_codes = {skip.exit_code for skip in self.harness.TEST_SKIPS.values()}
        self.start_stock, self.join_stock = self.case._start_processes, self.case._join_processes
        self.evidence = folder
        self.watches = is_watching(item.config)
        self.tracebacks: dict[int, str] = {}
        self.ended: dict[int, float] = {}

    def start(self, make_process: Callable[..., Any]) -> None:
        evidence = self.evidence = tempfile.mkdtemp(dir=self.folder)

        def make_rank(*, target: Callable[..., object], **options: Any) -> Any:
            rank = len(self.case.processes)
            return make_process(target=partial(_run_with_evidence, evidence, self.watches, rank, target), **options)

        self.start_stock(make_rank)

    def allowed_codes(self, test: object, codes: list[int | None]) -> set[int]:
        """The harness judges rank 0 alone, so in a test that expects an exit code the others may have any."""
        has_own_rule = (
            test in getattr(self.case, "skip_return_code_checks", ())
            or test in getattr(self.case, "special_return_code_checks", ())
            or type(self.case)._check_return_codes is not self.harness.MultiProcessTestCase._check_return_codes
        )
        expected = {code for code in codes if code is not None} if has_own_rule else set()
        return {0, *self.skip_codes, *expected} - {self.case.TEST_ERROR_EXIT_CODE}

    def poll_ranks(self) -> list[int | None]:
        codes = [process.exitcode for process in self.case.processes]
        for rank, process in enumerate(self.case.processes):
            pipe = self.case.pid_to_pipe[process.pid]
            try:
                if rank not in self.tracebacks and pipe.poll():
                    self.tracebacks[rank] = str(pipe.recv())
            except (EOFError, OSError):
                pass  # The rank has closed its end, as it does after every test.
            if codes[rank] is not None or rank in self.tracebacks:
                self.ended.setdefault(rank, time.time())
        return codes

    def join(self, test: object) -> None:
        from multiprocessing.connection import wait

        from rankwise._suite import MultiProcessJob, MultiProcessRank

        job = MultiProcessJob(os.fsencode(self.evidence))
        processes = self.case.processes
        timeout = self.harness.get_timeout(self.case.id())
        deadline, has_failed = time.monotonic() + timeout, False
        while True:
            job.poll()
            codes = self.poll_ranks()
            allowed = self.allowed_codes(test, codes)
            if not has_failed and (
                self.tracebacks or set(codes) - allowed - {None} or (self.watches and job.has_fault())
            ):
                deadline, has_failed = time.monotonic() + GRACE_SECONDS, True
            running = [process.sentinel for process, code in zip(processes, codes, strict=True) if code is None]
            if not running or time.monotonic() > deadline:
                break
            wait(running, STEP_SECONDS)
        if not running and not has_failed and not self.watches:
            self.join_stock(test)
            return

        ranks = [
            MultiProcessRank(process.pid, codes[rank], self.ended.get(rank), _bytes(self.tracebacks.get(rank, "")))
            for rank, process in enumerate(processes)
        ]
        options = ["--rankwise-watch" if self.watches else "--rankwise-blame"]
        runner = ["python", "-m", "pytest"] if os.path.basename(sys.argv[0]) == "__main__.py" else ["pytest"]
        command = [*runner, *options, self.item.config.cwd_relative_nodeid(self.item.nodeid)]
        try:
            job.poll()
            text, findings = job.diagnose(ranks, allowed, bool(running) and not has_failed, list(map(_bytes, command)))
            if not running and not has_failed and not findings:
                self.join_stock(test)
                return
        finally:
            self.end_ranks()
        self.fail(text, findings)

    def end_ranks(self) -> None:
        for process in self.case.processes:
            process.terminate()
        deadline = time.monotonic() + TERMINATION_SECONDS
        for process in self.case.processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        for pipe in self.case.pid_to_pipe.values():
            pipe.close()

    def fail(self, text: str, findings: list[tuple[str, list[int], str]]) -> None:
        for cause, ranks, summary in findings[:1]:
            who = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: " if ranks else ""
            self.item.stash[SUMMARY_LINE] = who + summary
            values = {"rankwise_cause": cause, "rankwise_ranks": ranks, "rankwise_summary": summary}
            self.item.user_properties += values.items()
        # The report shows one line of an exception, but a failed comparison has its figures on the other lines.
        for _, ranks, _ in findings:
            if ranks and ranks[0] in self.tracebacks:
                text += f"\nOn rank {ranks[0]}:\n{self.tracebacks[ranks[0]]}"
        pytest.fail(text, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    harness, watches = sys.modules.get(HARNESS), is_watching(item.config)
    # When a test is run again to explain it, the launcher of pytest itself keeps the evidence.
    is_wanted = (watches or item.config.getoption("rankwise_blame")) and RERUN not in os.environ
    if not (is_wanted and harness and isinstance(item, pytest.Function)):
        return (yield)
    for name in UNWATCHED:
        if watches and isinstance(item.instance, getattr(harness, name, ())):
            advice = (
                "run pytest under `rankwise ops --watch`"
                if name != "MultiThreadedTestCase"
                else "its ranks are threads"
            )
            item.warn(pytest.PytestWarning(f"--rankwise-watch cannot watch a {name}: {advice}"))
    if not isinstance(item.instance, harness.MultiProcessTestCase):
        return (yield)
    with tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True) as folder:
        monitor = _HarnessMonitor(item, folder)
        monitor.case._start_processes, monitor.case._join_processes = monitor.start, monitor.join
        try:
            return (yield)
        finally:
            del monitor.case._start_processes, monitor.case._join_processes


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Put the one-line summary in pytest's short summary and in JUnit's message."""
    report = yield
    if SUMMARY_LINE in item.stash:
        if crash := getattr(report.longrepr, "reprcrash", None):
            crash.message = item.stash[SUMMARY_LINE]
        del item.stash[SUMMARY_LINE]
    return report
