"""--rankwise-explain: run each failed test again under `rankwise ops --watch`, and name the root cause."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from rankwise._testing import failed_comparisons
from rankwise._testing.failed_comparisons import NOTES, RERUN

KIND, HEADLINE, TEXT = "rankwise_explained_as", "rankwise_explanation", "rankwise_explanation_text"
TEST = "RANKWISE_EXPLAIN_TEST"
# Options that name a file which pytest would replace, by their names in `config.option`.
OUTPUTS = {
    "xmlpath": "--junitxml",
    "basetemp": "--basetemp",
    "log_file": "--log-file",
    "htmlpath": "--html",
    "report_log": "--report-log",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rankwise").addoption(
        "--rankwise-explain",
        action="store_true",
        help="diagnose failed comparisons, and run each failed test again to find its operator, collective or race",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # A pytest that the test itself starts must not find the variable.
    if test := os.environ.pop(TEST, None):
        config.args = [str(config.rootpath / test)]
        config.option.usepdb = False
        config.option.rankwise_watch = True
        config.pluginmanager.register(_Rerun())
    elif config.getoption("rankwise_explain"):
        config.pluginmanager.register(_Explainer(config))


def _find_command() -> str:
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    if (found := shutil.which("rankwise", path=os.pathsep.join(folders))) is None:
        raise pytest.UsageError("--rankwise-explain needs the command rankwise, which is not on PATH")
    return found


def _note_named_failure(report: pytest.TestReport) -> None:
    """A test with the marker `ranks` has its own launcher, which has named the failure already."""
    properties = dict(report.user_properties)
    if "rankwise_cause" in properties:
        cause, summary, ranks = (properties[f"rankwise_{name}"] for name in ("cause", "summary", "ranks"))
        failed_comparisons.note("failure", str(cause), str(summary), [], ranks if isinstance(ranks, list) else [])


class _Rerun:
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        _note_named_failure(report)


class _Explainer:
    def __init__(self, config: pytest.Config) -> None:
        from rankwise._launch.program import BOOT

        self.config, self.command, self.process = config, _find_command(), os.getpid()
        self.folder = Path(tempfile.mkdtemp(prefix="rankwise-"))
        self.notes = self.folder / "notes.jsonl"
        self.explained: list[tuple[str, str]] = []
        self.environment = pytest.MonkeyPatch()
        self.environment.setenv(NOTES, str(self.notes))
        self.environment.setenv("PYTHONPATH", BOOT, prepend=os.pathsep)
        failed_comparisons.arm()

    def pytest_unconfigure(self) -> None:
        self.environment.undo()
        shutil.rmtree(self.folder, ignore_errors=True)

    def pytest_runtest_logstart(self) -> None:
        if os.getpid() == self.process:
            self.notes.unlink(missing_ok=True)

    def rerun(self, test: str, report: Path) -> None:
        """With the user's own options, since they may choose the device."""
        has = self.config.pluginmanager.has_plugin
        known = vars(self.config.option)
        options = [f"{option}={self.folder / name}" for name, option in OUTPUTS.items() if name in known]
        options += [f"--debug={self.folder / 'debug'}"] * bool(known.get("debug"))
        options += ["-o", f"cache_dir={self.folder / 'cache'}"] * has("cacheprovider") + ["-n0"] * has("xdist")
        given = self.config.invocation_params
        words = getattr(self.config, "workerinput", {}).get("mainargv", [None, *given.args])[1:]
        words = words[: words.index("--")] if "--" in words else words
        command = [self.command, "ops", "--watch", "--hang-timeout", "60", "--json", str(report), "-m", "pytest"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
        report.unlink(missing_ok=True)
        subprocess.run(
            [*command, *map(str, words), *options],
            cwd=given.dir,
            env=environment | {RERUN: "1", TEST: test},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        from rankwise._suite import explain

        report = yield
        # A rank is a fork that goes through these hooks too.
        if report.failed and report.when == "call" and os.getpid() == self.process:
            self.rerun(item.nodeid, rerun := self.folder / "report.json")
            _note_named_failure(report)
            again = ["rankwise", "ops", "--watch", "--out", "fault", "-m", "pytest"]
            again.append(self.config.cwd_relative_nodeid(item.nodeid))
            kind, headline, text = explain(os.fsencode(self.notes), os.fsencode(rerun), list(map(os.fsencode, again)))
            properties = [(KIND, kind), (HEADLINE, headline)]
            item.user_properties += properties
            report.user_properties += properties
            vars(report)[TEXT] = text  # pytest-xdist passes such attributes on.
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, TEXT):
            self.explained.append((report.nodeid, getattr(report, TEXT)))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.explained:
            terminalreporter.section("rankwise: root causes")
        for test, text in self.explained:
            terminalreporter.write_line(f"{test}\n{text}")
