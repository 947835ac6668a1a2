"""Count a test's runs by cause, and show the counts. They travel in reports' properties, to xdist and JUnit alike."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import pytest

Run = list[pytest.TestReport]

MAX_CHARACTERS = 160


def _one_line(text: object) -> str:
    line = next(iter(str(text).strip().splitlines()), "")
    line = line if len(line) <= MAX_CHARACTERS else line[: MAX_CHARACTERS - 4] + " ..."
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)


@dataclass
class _Cause:
    """Failures that differ only in their numbers, or in their ranks."""

    name: str
    summary: str
    count: int = 0
    ranks: set[int] = field(default_factory=set)

    def __str__(self) -> str:
        ranks = f" on rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, sorted(self.ranks)))}" if self.ranks else ""
        return f"{self.count} x {self.name}{ranks}: {self.summary}"


def _cause_of(report: pytest.TestReport) -> _Cause:
    fields = dict(report.user_properties)
    if "rankwise_cause" in fields:
        ranks = set(map(int, re.findall(r"\d+", str(fields.get("rankwise_ranks", "")))))
        return _Cause(str(fields["rankwise_cause"]), _one_line(fields.get("rankwise_summary", "")), ranks=ranks)
    name = "exception" if report.when == "call" else f"exception in {report.when}"
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is None:
        return _Cause(name, _one_line(report.longreprtext.strip().rpartition("\n")[2]))
    return _Cause(f"{name} at {_one_line(os.path.basename(crash.path))}:{crash.lineno}", _one_line(crash.message))


class RunCounts:
    """The passes and failures of one test. A run that is skipped, or fails as expected, counts as neither."""

    def __init__(self) -> None:
        self.passes = 0
        self.causes: dict[tuple[str, str], _Cause] = {}
        self.shown: Run = []  # The first run that failed, or else the first that passed.

    def add(self, run: Run) -> None:
        failure = next((report for report in run if report.failed), None)
        calls = [report for report in run if report.when == "call"]
        has_passed = failure is None and bool(calls) and calls[-1].passed
        if not self.causes and (failure is not None or self.passes == 0):
            self.shown = run
        self.passes += has_passed
        if failure is not None:
            cause = _cause_of(failure)
            without_numbers = re.sub(r"0x[0-9a-f]+|-?\d[\d.]*(e[-+]?\d+)?", "", cause.summary)
            alike = self.causes.setdefault((cause.name, without_numbers), cause)
            alike.count += 1
            alike.ranks |= cause.ranks

    def properties(self, disabled_for: str | None) -> list[tuple[str, object]]:
        causes = sorted(self.causes.values(), key=lambda cause: -cause.count)
        failures = sum(cause.count for cause in causes)
        found: list[tuple[str, object]] = [
            ("rankwise_runs", self.passes + failures),
            ("rankwise_failures", failures),
            ("rankwise_flaky", str(self.passes > 0 and failures > 0).lower()),
            *(("rankwise_failed_with", str(cause)) for cause in causes),
        ]
        if disabled_for is not None:
            has_recovered = self.passes > 0 and failures == 0
            found += [("rankwise_disabled", disabled_for), ("rankwise_recovered", str(has_recovered).lower())]
        return found


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_rerun = config.getoption("rankwise_rerun_disabled")
        self.tests: dict[str, list[tuple[str, Any]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "rankwise_runs" in dict(report.user_properties):
            self.tests[report.nodeid] = report.user_properties

    def verdict_on(self, fields: dict[str, Any]) -> tuple[str, str]:
        runs, failures = fields["rankwise_runs"], fields["rankwise_failures"]
        counted = f"{runs} run{'s' * (runs != 1)}"
        if failures:
            word = "FLAKY" if fields["rankwise_flaky"] == "true" else "STILL FAILING" if self.is_rerun else "FAILING"
            return word, f"failed {failures} of {counted} ({100 * failures / runs:.3g}%)"
        if runs == 0:
            return "UNTRIED", "skipped, or expected to fail"
        return "RECOVERED" if self.is_rerun else "STEADY", f"passed {counted}"

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("disabled tests" if self.is_rerun else "failure rates")
        counts: dict[str, int] = {}
        for test, properties in sorted(self.tests.items()):
            fields = dict(properties)
            word, rate = self.verdict_on(fields)
            counts[word.lower()] = counts.get(word.lower(), 0) + 1
            if self.is_rerun or fields["rankwise_failures"]:
                disabled = fields.get("rankwise_disabled")
                reason = "" if disabled is None else f"; disabled: {_one_line(disabled)}"
                terminalreporter.line(f"{word} {self.config.cwd_relative_nodeid(test)}: {rate}{reason}")
            for name, cause in properties:
                if name == "rankwise_failed_with":
                    terminalreporter.line(f"  {cause}")
        terminalreporter.line(", ".join(f"{count} {word}" for word, count in sorted(counts.items())) or "no test ran")
