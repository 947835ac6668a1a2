"""Run a test several times, or a disabled one again, and report it once. failure_rates.py counts the runs."""

import argparse
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from rankwise._pytest import failure_rates
from rankwise._pytest.disabled import REASON

_IS_REPEATING = pytest.StashKey[bool]()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of at least 1, not {text!r}")
    return int(text)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rankwise").addoption(
        "--rankwise-repeat",
        metavar="N",
        type=_count,
        help="run each test N times, give its failure rate by cause, and mark it flaky if it both passed and failed",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("rankwise_repeat") or config.getoption("rankwise_rerun_disabled"):
        config.pluginmanager.register(_Repeater())
        config.pluginmanager.register(failure_rates.Summary(config))


class _CollectingHooks:
    """A test's hooks, except that reports are collected and the start and end of a run are not announced."""

    def __init__(self, hooks: Any, reports: failure_rates.Run) -> None:
        self._hooks, self._reports = hooks, reports

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_logstart(self, **_: object) -> None:
        pass

    pytest_runtest_logfinish = pytest_runtest_logstart


@contextmanager
def _one_run(item: pytest.Item) -> Iterator[failure_rates.Run]:
    """Hold back the reports, whichever plugin runs the test, and then put the item back as it was."""
    reports: failure_rates.Run = []
    hooks_for, process = item.session.gethookproxy, os.getpid()
    properties, markers = list(item.user_properties), list(item.own_markers)

    def collecting_hooks_for(path: Any) -> Any:
        return _CollectingHooks(hooks_for(path), reports) if os.getpid() == process else hooks_for(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item.session, "gethookproxy", collecting_hooks_for)
        patch.setattr(item, "_report_sections", [])
        if isinstance(item, pytest.DoctestItem):
            patch.setattr(item.dtest, "globs", dict(item.dtest.globs))
        yield reports
    item.user_properties[:], item.own_markers[:] = properties, markers
    if vars(item).pop("_instance", None) is not None:
        vars(item)["_obj"] = None


class _Repeater:
    def __init__(self) -> None:
        self.process = os.getpid()  # A rank is a fork that goes through these hooks too, and must run the test once.

    # The outermost wrapper, so that other plugins' timeouts and warning filters apply to each run anew.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if item.stash.get(_IS_REPEATING, False) or os.getpid() != self.process:
            return (yield)
        hooks, runs = item.ihook, failure_rates.RunCounts()
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        item.stash[_IS_REPEATING] = True
        try:
            for _ in range((item.config.getoption("rankwise_repeat") or 1) - 1):
                with _one_run(item) as reports:
                    # With the parent as next item, the test's own fixtures end and those of wider scope stay.
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=item.parent)
                runs.add(reports)
            with _one_run(item) as reports:
                result = yield
            runs.add(reports)
        finally:
            # Report the runs so far, even after an interrupt.
            item.stash[_IS_REPEATING] = False
            reason = item.stash.get(REASON, None) if item.config.getoption("rankwise_rerun_disabled") else None
            properties = runs.properties(reason)
            for report in runs.shown:
                if reason is not None and report.failed:
                    report.outcome, report.wasxfail = "skipped", f"disabled: {reason}"
                report.user_properties = [*report.user_properties, *properties]
                hooks.pytest_runtest_logreport(report=report)
        hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return result
