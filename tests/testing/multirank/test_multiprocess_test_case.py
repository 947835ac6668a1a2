"""--rankwise-blame on tests that use PyTorch's MultiProcessTestCase."""

import shutil

import pytest
from driver import PROGRAMS
from suites import run_pytest


def run_cases(selection, *words):
    shutil.copy(PROGRAMS / "faults" / "harness_cases.py", "test_cases.py")
    return run_pytest("-k", selection, *words)


def test_a_crash_after_the_last_collective_fails_with_its_rank_and_stack():
    _, text, cases = run_cases("crash", "--rankwise-blame")
    (case,) = cases.values()
    assert case.blame == ("failure", "signal", "[1]"), text
    assert "SIGSEGV" in case.text and " in crash\n" in case.text
    assert "pytest --rankwise-blame test_cases.py::Cases::test_crash_after_the_last_collective" in case.text


@pytest.mark.slow
def test_pytorch_alone_passes_that_crash():
    status, text, cases = run_cases("crash")
    assert status == 0 and len(cases) == 1, text


@pytest.mark.slow
def test_exceptions_and_hangs_name_the_culprit_and_not_its_victim():
    _, text, cases = run_cases("exception or hang", "--rankwise-blame", "--rankwise-repeat", "2")
    assert cases["test_exception"].blame == ("failure", "mismatch", "[1]"), text
    assert cases["test_exception"].text.count("Mismatched elements: 1 / 2") == 1
    assert "test_cases.py:50 in test_exception" in cases["test_exception"].text
    assert "Connection" not in cases["test_exception"].text
    assert cases["test_hang"].blame == ("failure", "hang", "[0]"), text
    assert "rank 1 in barrier" in cases["test_hang"].text
    assert "2 x mismatch on rank 1" in text and "2 x hang on rank 0" in text


@pytest.mark.slow
def test_passes_skips_expected_exit_codes_and_continuous_tests_stay_as_they_are():
    _, text, cases = run_cases("healthy or test_skip or expected or continuous", "--rankwise-blame")
    assert {name: case.outcome for name, case in cases.items()} == {
        "test_healthy": "passed",
        "test_skip": "skipped",
        "test_expected_signal": "passed",
        "test_continuous": "passed",
    }, text
