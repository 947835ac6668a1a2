"""--rankwise-repeat and the list of disabled tests."""

from pathlib import Path

import pytest
from suites import run_pytest

SUITE = '''
import itertools, unittest
import pytest

flaky_runs, unit_runs, lives = itertools.count(), itertools.count(), []

@pytest.fixture
def fresh():
    assert not lives
    lives.append([])
    yield lives[0]
    lives.clear()

def test_flaky():
    run = next(flaky_runs)
    print("in run", run)
    if run == 4:
        raise KeyError("gone")
    assert run not in (1, 2)

class TestPlain:
    def test_steady(self, fresh):
        assert not fresh and not vars(self)
        fresh.append(1)
        self.used = True

class TestUnit(unittest.TestCase):
    def test_parts(self):
        with self.subTest():
            self.assertNotEqual(next(unit_runs), 3)

@pytest.mark.parametrize("text", ["a b", "c # [d]"])
def test_broken(text):
    assert text == "a b"

@pytest.mark.skip(reason="not here")
def test_skipped():
    """
    >>> len(lives)
    0
    """
'''

LIST = """# Known faults
test_it.py::test_flaky  # loses a key
test_it.py::test_broken  # all of them
test_it.py::test_broken[c # [d]]  # wrong text, see #12
test_it.py::test_renamed  # stale
test_other.py::test_other  # in a file that is not collected
"""


@pytest.fixture(autouse=True)
def suite(isolated):
    Path("test_it.py").write_text(SUITE)
    Path("test_other.py").write_text("def test_other(): pass")
    Path("disabled.txt").write_text(LIST)


@pytest.mark.parametrize("words", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_repeats_give_each_test_one_result_with_its_rate_by_cause(words):
    status, text, cases = run_pytest("test_it.py", "--doctest-modules", "--rankwise-repeat", "5", *words)
    assert status == 1
    assert "FLAKY test_it.py::test_flaky: failed 3 of 5 runs (60%)\n  2 x exception at test_it.py:19: assert 1" in text
    assert "FLAKY test_it.py::TestUnit::test_parts: failed 1 of 5" in text
    assert "FAILING test_it.py::test_broken[c # [d]]: failed 5 of 5" in text
    assert "1 failing, 2 flaky, 3 steady, 1 untried" in text
    assert text.count("\nin run") == 1 and "\nin run 1" in text
    flaky = cases["test_flaky"]
    assert flaky.outcome == "failure" and flaky.properties["rankwise_flaky"] == "true"
    assert ("rankwise_failed_with", "1 x exception at test_it.py:18: KeyError: 'gone'") in flaky.pairs
    assert cases["test_steady"].pairs == [
        ("rankwise_runs", "5"),
        ("rankwise_failures", "0"),
        ("rankwise_flaky", "false"),
    ]


def test_disabled_tests_are_skipped_with_their_reasons_and_stale_entries_are_named():
    Path("pytest.ini").write_text("[pytest]\nrankwise_disabled = disabled.txt")
    status, text, cases = run_pytest("test_it.py", "-k", "not flaky", "-n", "1")
    assert status == 0, text
    assert "disabled: all of them" in cases["test_broken[a b]"].text
    assert "disabled: wrong text, see #12" in cases["test_broken[c # [d]]"].text
    assert cases["test_steady"].outcome == "passed"
    assert "disabled.txt:5: test_it.py::test_renamed" in text and text.count("disabled.txt:") == 1


def test_a_rerun_says_which_disabled_tests_have_recovered_and_passes():
    words = ["--rankwise-disabled", "disabled.txt", "--rankwise-rerun-disabled", "--rankwise-repeat", "2"]
    status, text, cases = run_pytest("test_it.py", *words)
    assert status == 0, text
    assert "RECOVERED test_it.py::test_broken[a b]: passed 2 runs; disabled: all of them" in text
    assert "STILL FAILING test_it.py::test_broken[c # [d]]" in text and "FLAKY test_it.py::test_flaky" in text
    assert {name: case.properties["rankwise_recovered"] for name, case in cases.items()} == {
        "test_flaky": "false",
        "test_broken[a b]": "true",
        "test_broken[c # [d]]": "false",
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rankwise-disabled", "disabled.txt"], "disabled.txt:7: test_it.py::test_steady is disabled with no reason"),
        (["--rankwise-rerun-disabled"], "needs a list"),
        (["--rankwise-repeat", "0"], "at least 1, not '0'"),
    ],
)
def test_bad_usage_names_its_cause(words, message):
    Path("disabled.txt").write_text(LIST + "test_it.py::test_steady\n")
    status, text, _ = run_pytest(*words)
    assert status == pytest.ExitCode.USAGE_ERROR and message in text, text


def test_a_test_on_several_ranks_runs_once_a_repeat_and_its_failures_are_grouped_by_cause():
    Path("test_ranks.py").write_text("""
import os, pytest

@pytest.mark.ranks(2)
def test_flaky(rank):
    with open(f"runs-{rank}", "a") as runs:
        run = runs.tell()
        runs.write("x")
    if run == 3 and rank == 0:
        os._exit(5)
    assert run not in (0, 1) or rank != run
""")
    _, text, cases = run_pytest("test_ranks.py", "--rankwise-repeat", "5")
    assert Path("runs-0").read_text() == "xxxxx"
    assert "FLAKY test_ranks.py::test_flaky: failed 3 of 5 runs (60%)\n  2 x exception on ranks 0, 1: " in text, text
    assert ("rankwise_failed_with", "1 x exit on rank 0: exited with status 5") in cases["test_flaky"].pairs
