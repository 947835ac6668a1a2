"""One test's outcome, from the launcher's findings and what each rank reported."""

from __future__ import annotations

import contextlib
import pickle
import re
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from rankwise._launcher import Finding, Report

PHASES = ("setup", "call", "teardown")
RAISED = ("exception", "mismatch", "memory", "unknown")
CRASHED = ("exception", "mismatch", "memory", "signal")
STACKS = ("stack", "native")
TAG = re.compile(r"\[rank(\d+)\]")
RUNNER_FRAME = re.compile(r"(^|/)(_pytest|pluggy)/|\(_launcher\.")
# PyTorch logs each failed call from this file. Those lines are dropped, because they repeat the victims' errors.
FAILED_CALL_LOG = "c10d_logger.py:"


@dataclass
class RankResult:
    """What one rank reported before it ended. A report is a serialised TestReport with the added field `raised`."""

    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: list[tuple[str, str, str, int]] = field(default_factory=list)
    has_finished: bool = False
    imported: list[str] = field(default_factory=list)  # Modules that the test was the first to import.

    @classmethod
    def read(cls, file: IO[bytes]) -> RankResult:
        """Read what rank.Reporter wrote, up to where a crash may have cut it off."""
        result = cls()
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                kind, value = pickle.load(file)
                if kind == "warning":
                    result.warnings.append(value)
                elif kind == "finished":
                    result.has_finished, result.imported = True, value
                elif not result.reports.get(value["when"], {}).get("raised"):
                    result.reports[value["when"]] = value
        return result

    def has_message(self, summary: str) -> bool:
        crashes = (
            report["longrepr"].get("reprcrash") for report in self.reports.values() if type(report["longrepr"]) is dict
        )
        return any(summary.endswith(crash["message"].partition("\n")[0]) for crash in crashes if crash)

    def raised(self, kind: str) -> bool:
        return any(report["raised"] == kind for report in self.reports.values())


class Failure(NamedTuple):
    cause: str
    ranks: list[int]
    summary: str
    label: str  # "ranks 1 and 2"
    text: str


@dataclass
class Outcome:
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)  # By phase, from the deciding rank.
    failure: Failure | None = None
    failure_text: str = ""  # The whole report of a failure for which no rank has a traceback.
    is_skip: bool = False
    seconds: float = 0
    sections: list[tuple[str, str]] = field(default_factory=list)
    properties: list[tuple[str, object]] = field(default_factory=list)
    warnings: list[tuple[str, str, str, int]] = field(default_factory=list)
    is_shown: bool = False

    def complete(self, report: pytest.TestReport) -> None:
        """Add to the report of each phase, in order, what the ranks have in common."""
        if report.when == "setup" and report.passed:
            report.duration = max(report.duration - self.seconds, 0)
        elif report.when == "call":
            report.duration += self.seconds
        report.sections += self.sections
        report.user_properties += [pair for pair in self.properties if pair not in report.user_properties]
        if (failure := self.failure) is None:
            return
        values = {"cause": failure.cause, "ranks": failure.ranks, "summary": failure.summary}
        report.user_properties += [(f"rankwise_{name}", value) for name, value in values.items()]
        if not report.failed or self.is_shown:
            return
        self.is_shown = True
        if crash := getattr(report.longrepr, "reprcrash", None):
            message = failure.summary if self.failure_text else crash.message
            crash.message = f"{failure.label}: {message}" if failure.ranks else message
        if self.failure_text:
            return
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("first point of failure", failure.text)
        else:
            report.longrepr = f"{report.longrepr}\n\n{failure.text}"


def _by_rank(lines: str) -> str:
    def rank_of(line: str) -> int:
        return int(tag[1]) if (tag := TAG.match(line)) else -1

    return "".join(line + "\n" for line in sorted(lines.split("\n")[:-1], key=rank_of))


def _gather(results: list[RankResult], output: str, errors: str) -> Outcome:
    outcome = Outcome()
    sections = {"Captured stdout call": _by_rank(output), "Captured stderr call": _by_rank(errors)}
    for rank, result in enumerate(results):
        outcome.warnings += [warning for warning in result.warnings if warning not in outcome.warnings]
        if result.reports:
            last = list(result.reports.values())[-1]
            outcome.properties += [pair for pair in last["user_properties"] if pair not in outcome.properties]
            for title, text in last["sections"]:
                lines = "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines() if FAILED_CALL_LOG not in line)
                sections[title] = sections.get(title, "") + lines
    outcome.sections = [(title, text) for title, text in sections.items() if text]
    return outcome


def _own_frames(stack: str) -> str:
    """`stack` without the frames that led from pytest to the test."""
    frames = stack.split("\n")
    is_runner = [bool(RUNNER_FRAME.search(frame)) for frame in frames]
    return "\n".join(frames[: next((i for i in range(1, len(frames)) if is_runner[i] > is_runner[i - 1]), None)])


def _phase_of(result: RankResult) -> str:
    return "its exit" if "teardown" in result.reports else PHASES[len(result.reports)]


def _describe(report: Report, findings: list[Finding], results: list[RankResult], has_traceback: bool) -> Failure:
    first = findings[0]
    if has_traceback:
        first.details = [pair for pair in first.details if pair[0] not in ("stack", "raised at", "log")]
    else:
        details = [(label, _own_frames(text) if label in STACKS else text) for label, text in first.details]
        phases = {_phase_of(results[rank]) for rank in first.ranks if rank < len(results)}
        if len(phases) == 1 and phases != {"call"} and first.cause in ("signal", "hang"):
            details.insert(0, ("during", phases.pop()))
        first.details = details
    report.findings = findings
    return Failure(first.cause, first.ranks, first.summary, first.label, report.text().rstrip("\n"))


def judge(report: Report, results: list[RankResult], output: str, errors: str) -> Outcome:
    from rankwise._launcher import Finding

    outcome = _gather(results, output, errors)
    findings = report.findings
    if skipped := next((result for result in results if result.raised("skip")), None):
        # A rank that skips leaves the job, and the errors which that causes on other ranks are no failures.
        findings = [finding for finding in findings if finding.cause in CRASHED]
        if not findings:
            outcome.reports, outcome.is_skip = skipped.reports, True
            return outcome
    if not findings:
        unfinished = [rank for rank, result in enumerate(results) if not result.has_finished]
        if not unfinished and report.is_ok:
            outcome.reports = results[0].reports
            return outcome
        findings = [
            Finding(True, unfinished, "exited with status 0 before the test was over")
            if report.is_ok
            else Finding(False, unfinished, "the job failed, and no rank left a reason")
        ]

    everyone = range(len(results))
    suspects = [rank for finding in findings if finding.cause in RAISED for rank in finding.ranks or everyone]
    failed = [results[rank] for rank in suspects if rank in everyone and results[rank].raised("failure")]
    has_traceback = findings[0].cause in RAISED and bool(failed)
    outcome.failure = _describe(report, findings, results, has_traceback)
    if has_traceback:
        failed.sort(key=lambda result: not result.has_message(findings[0].summary))
        # An expected failure on one rank must not hide an unexpected one on another.
        unexpected = (result for result in failed if any(r["outcome"] == "failed" for r in result.reports.values()))
        outcome.reports = next(unexpected, failed[0]).reports
    else:
        outcome.failure_text = outcome.failure.text
    return outcome
