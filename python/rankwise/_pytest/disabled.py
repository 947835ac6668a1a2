"""A list of disabled tests: skip them with their reasons, or select them alone. repeats.py judges that second run."""

import os
from pathlib import Path
from typing import Any

import pytest

REASON = pytest.StashKey[str]()
MAX_UNMATCHED = 20


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise")
    meaning = "skip the tests that this file lists, one 'ID  # REASON' a line"
    group.addoption("--rankwise-disabled", metavar="FILE", help=meaning)
    parser.addini("rankwise_disabled", meaning)
    group.addoption(
        "--rankwise-rerun-disabled",
        action="store_true",
        help="run only the disabled tests and say which have recovered; the others do not fail the run",
    )


def pytest_configure(config: pytest.Config) -> None:
    given = config.getoption("rankwise_disabled")
    if given is None and (setting := config.getini("rankwise_disabled")):
        file = (config.inipath.parent if config.inipath else config.rootpath) / setting
    elif given:
        file = config.invocation_params.dir / given
    elif config.getoption("rankwise_rerun_disabled"):
        raise pytest.UsageError("--rankwise-rerun-disabled needs a list; give --rankwise-disabled FILE")
    else:
        return
    config.pluginmanager.register(_DisabledTests(config, file))


def _id_of(item: pytest.Item) -> bytes:
    return item.nodeid.encode("utf-8", "backslashreplace")


class _DisabledTests:
    def __init__(self, config: pytest.Config, file: Path) -> None:
        from rankwise._suite import DisabledList

        try:
            self.entries = DisabledList(os.fsencode(file))
        except RuntimeError as error:
            raise pytest.UsageError(str(error)) from None
        self.config, self.file = config, file
        self.is_rerun = config.getoption("rankwise_rerun_disabled")
        self.unmatched: list[tuple[int, str]] = []

    # Before -k and -m, so that an entry for a test which they leave out is not taken for a stale one.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self.find_unmatched(items)
        for item in items:
            if (reason := self.entries.reason(_id_of(item))) is not None:
                item.stash[REASON] = reason
                if not self.is_rerun:
                    item.add_marker(pytest.mark.skip(reason=f"disabled: {reason}"))
        if self.is_rerun:
            self.config.hook.pytest_deselected(items=[item for item in items if REASON not in item.stash])
            items[:] = [item for item in items if REASON in item.stash]

    def find_unmatched(self, items: list[pytest.Item]) -> None:
        """Find stale entries. Those for a file that exists but was not collected whole cannot be judged."""
        here = self.config.invocation_params.dir
        in_part = {(here / word.partition("::")[0]).resolve() for word in self.config.args if "::" in word}
        whole = {path.resolve() for path in {item.path for item in items}} - in_part
        for line, entry in self.entries.unmatched([_id_of(item) for item in items]):
            path = os.path.join(self.config.rootpath, entry.partition("::")[0])
            if not os.path.exists(path) or Path(path).resolve() in whole:
                self.unmatched.append((line, entry))
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["rankwise_unmatched"] = self.unmatched

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.unmatched = getattr(node, "workeroutput", {}).get("rankwise_unmatched", self.unmatched)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.is_rerun and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.unmatched:
            terminalreporter.section("disabled entries that match no test")
        for line, entry in self.unmatched[:MAX_UNMATCHED]:
            terminalreporter.line(f"{os.path.relpath(self.file, self.config.invocation_params.dir)}:{line}: {entry}")
        if len(self.unmatched) > MAX_UNMATCHED:
            terminalreporter.line(f"and {len(self.unmatched) - MAX_UNMATCHED} more")
