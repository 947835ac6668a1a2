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
# PyTorch logs each failed call here, so every victim would tell its story after all.
VICTIMS_LOG = "c10d_logger.py:"


@dataclass
class Told:
    """What one rank reported before it ended. A report is a serialised TestReport, and `raised` is added to it."""

    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: list[tuple[str, str, str, int]] = field(default_factory=list)
    has_finished: bool = False
    imported: list[str] = field(default_factory=list)  # Modules that the test was the first to import.

    @classmethod
    def read(cls, file: IO[bytes]) -> Told:
        """Read what rank.Reporter wrote, up to where a crash may have cut it off."""
        told = cls()
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                kind, value = pickle.load(file)
                if kind == "warning":
                    told.warnings.append(value)
                elif kind == "finished":
                    told.has_finished, told.imported = True, value
                elif not told.reports.get(value["when"], {}).get("raised"):
                    told.reports[value["when"]] = value
        return told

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
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)  # By phase, of the rank that decides.
    failure: Failure | None = None
    account: str = ""  # The whole story of a failure for which no rank has a traceback.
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
            message = failure.summary if self.account else crash.message
            crash.message = f"{failure.label}: {message}" if failure.ranks else message
        if self.account:
            return
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("first point of failure", failure.text)
        else:
            report.longrepr = f"{report.longrepr}\n\n{failure.text}"


def _by_rank(lines: str) -> str:
    def rank_of(line: str) -> int:
        return int(tag[1]) if (tag := TAG.match(line)) else -1

    return "".join(line + "\n" for line in sorted(lines.split("\n")[:-1], key=rank_of))


def _gather(told: list[Told], output: str, errors: str) -> Outcome:
    outcome = Outcome()
    sections = {"Captured stdout call": _by_rank(output), "Captured stderr call": _by_rank(errors)}
    for rank, its in enumerate(told):
        outcome.warnings += [warning for warning in its.warnings if warning not in outcome.warnings]
        if its.reports:
            last = list(its.reports.values())[-1]
            outcome.properties += [pair for pair in last["user_properties"] if pair not in outcome.properties]
            for title, text in last["sections"]:
                lines = "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines() if VICTIMS_LOG not in line)
                sections[title] = sections.get(title, "") + lines
    outcome.sections = [(title, text) for title, text in sections.items() if text]
    return outcome


def _own_frames(stack: str) -> str:
    """Without the frames that led from pytest to the test."""
    frames = stack.split("\n")
    is_runner = [bool(RUNNER_FRAME.search(frame)) for frame in frames]
    return "\n".join(frames[: next((i for i in range(1, len(frames)) if is_runner[i] > is_runner[i - 1]), None)])


def _phase_of(its: Told) -> str:
    return "its exit" if "teardown" in its.reports else PHASES[len(its.reports)]


def _describe(report: Report, findings: list[Finding], told: list[Told], has_traceback: bool) -> Failure:
    first = findings[0]
    if has_traceback:
        first.details = [pair for pair in first.details if pair[0] not in ("stack", "raised at", "log")]
    else:
        details = [(label, _own_frames(text) if label in STACKS else text) for label, text in first.details]
        phases = {_phase_of(told[rank]) for rank in first.ranks if rank < len(told)}
        if len(phases) == 1 and phases != {"call"} and first.cause in ("signal", "hang"):
            details.insert(0, ("during", phases.pop()))
        first.details = details
    report.findings = findings
    return Failure(first.cause, first.ranks, first.summary, first.label, report.text().rstrip("\n"))


def judge(report: Report, told: list[Told], output: str, errors: str) -> Outcome:
    from rankwise._launcher import Finding

    outcome = _gather(told, output, errors)
    findings = report.findings
    if skipper := next((its for its in told if its.raised("skip")), None):
        # It leaves the job, and whatever that does to the others is no failure of theirs.
        findings = [finding for finding in findings if finding.cause in CRASHED]
        if not findings:
            outcome.reports, outcome.is_skip = skipper.reports, True
            return outcome
    if not findings:
        if not (gone := [rank for rank, its in enumerate(told) if not its.has_finished]) and report.is_ok:
            outcome.reports = told[0].reports
            return outcome
        findings = [
            Finding(True, gone, "exited with status 0 before the test was over")
            if report.is_ok
            else Finding(False, gone, "the job failed, and no rank left a reason")
        ]

    suspects = [rank for finding in findings if finding.cause in RAISED for rank in finding.ranks or range(len(told))]
    raisers = [told[rank] for rank in suspects if rank < len(told) and told[rank].raised("failure")]
    has_traceback = findings[0].cause in RAISED and bool(raisers)
    outcome.failure = _describe(report, findings, told, has_traceback)
    if has_traceback:
        raisers.sort(key=lambda its: not its.has_message(findings[0].summary))
        # An expected failure on one rank must not hide an unexpected one on another.
        unexpected = (its for its in raisers if any(r["outcome"] == "failed" for r in its.reports.values()))
        outcome.reports = next(unexpected, raisers[0]).reports
    else:
        outcome.account = outcome.failure.text
    return outcome
