"""In the pytest process, a marked test sets nothing up and runs nothing: each phase reports what its ranks did.

The item still goes through the ordinary hooks, so that other plugins see a test like any other.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest
from _pytest.skipping import evaluate_xfail_marks, xfailed_key

from rankwise._pytest.marker import BadMarker, jobs_of

if TYPE_CHECKING:
    from rankwise._pytest.outcome import Outcome
    from rankwise._pytest.rank_server import RankServer

OUTCOME: pytest.StashKey[Outcome] = pytest.StashKey()


class FailedOnRanks(Exception):
    """Gives plugins the exception that they expect beside a failed report."""


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    items = [item for item in session.items if item.get_closest_marker("ranks")]
    if not items or session.config.getoption("collectonly") or session.config.getoption("setupplan", False):
        return (yield)
    from rankwise._pytest.rank_server import RankServer

    # Fork the server now, before any test has started a thread or a device that a fork would lose.
    with contextlib.closing(RankServer(session.config, items)) as server:
        for number, item in enumerate(items):
            vars(item).update(
                setup=functools.partial(_run, item, server, number),
                runtest=functools.partial(_replay, item, "call"),
                teardown=functools.partial(_replay, item, "teardown"),
            )
        return (yield)


def _run(item: pytest.Item, server: RankServer, number: int) -> None:
    item.stash[xfailed_key] = None  # An xfail mark must not hide that the test could not be started.
    try:
        jobs = jobs_of(item)
    except BadMarker as error:
        raise pytest.fail.Exception(f"@pytest.mark.ranks: {error}", pytrace=False) from None
    for job in jobs:
        outcome = server.run(number, job)
        if OUTCOME not in item.stash or not outcome.is_skip:
            item.stash[OUTCOME] = outcome
        for message in itertools.starmap(_warning, outcome.warnings):
            item.ihook.pytest_warning_recorded.call_historic(
                kwargs={"warning_message": message, "nodeid": item.nodeid, "when": "runtest", "location": None}
            )
        if outcome.failure:
            break
    _replay(item, "setup")


def _warning(text: str, category: str, file: str, line: int) -> warnings.WarningMessage:
    module, _, name = category.partition(":")
    if kind := getattr(sys.modules.get(module), name, None):
        return warnings.WarningMessage(text, kind, file, line)
    return warnings.WarningMessage(f"{name}: {text}", Warning, file, line)  # Only the ranks have its module.


def _replay(item: pytest.Item, when: str) -> None:
    if (outcome := item.stash.get(OUTCOME, None)) is None:
        return
    if when == "call" and outcome.failure_text:
        pytest.fail(outcome.failure_text, pytrace=False)
    if when in outcome.reports and outcome.reports[when]["outcome"] == "failed":
        raise FailedOnRanks(outcome.failure.summary if outcome.failure else "")


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
    if (outcome := item.stash.get(OUTCOME, None)) is None:
        return None
    if call.when == "teardown":
        del item.stash[OUTCOME]
    report = pytest.TestReport.from_item_and_call(item, call)
    # A rank that wrote a report has applied the xfail mark itself. Apply it here only to a crash or a hang.
    item.stash[xfailed_key] = evaluate_xfail_marks(item) if outcome.failure_text and call.when == "call" else None
    # Any other exception is this process's own, such as that of an unmarked test's fixture whose scope ends here.
    if call.when in outcome.reports and (call.excinfo is None or call.excinfo.errisinstance(FailedOnRanks)):
        from_rank = pytest.TestReport._from_json(dict(outcome.reports[call.when]))
        report.outcome, report.longrepr = from_rank.outcome, from_rank.longrepr
        if hasattr(from_rank, "wasxfail"):
            report.wasxfail = from_rank.wasxfail
    outcome.complete(report)
    return report
