import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).parent
slow = pytest.mark.slow


def run_pytest(test, *options, **variables):
    """Returns the output, and the properties of each test."""
    Path("pytest.ini").touch()
    Path("test_red.py").write_text((HERE / "red_tests.py").read_text())
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", *options, f"test_red.py::{test}"]
    done = subprocess.run(
        command, env=environment | {"PYTHONPATH": str(HERE)} | variables, capture_output=True, text=True
    )
    properties = {each.get("name"): each.get("value") for each in ElementTree.parse("report.xml").iter("property")}
    return done.returncode, " ".join((done.stdout + done.stderr).split()), properties


@pytest.mark.parametrize(
    ("test", "variables", "kind", "words"),
    [
        pytest.param("OneProcess::test_order_of_sum", {"TROUBLE": "1"}, "rounding", "passes with atol="),
        pytest.param(
            "OneProcess::test_gradients_repeat",
            {"FAULT": "unordered"},
            "operator",
            "aten::mm gives other bits",
            marks=slow,
        ),
        pytest.param("OneProcess::test_late_result", {"TROUBLE": "1"}, "race", "landed late", marks=slow),
        pytest.param(
            "OneProcess::test_own_bug", {"TROUBLE": "1"}, "unexplained", "actual is 2 times expected", marks=slow
        ),
        pytest.param(
            "Ranks::test_no_grad", {"FAULT": "norm_without_grad"}, "operator", "only under no_grad", marks=slow
        ),
        pytest.param("Ranks::test_scatter", {"TROUBLE": "1"}, "collective", "scatter", marks=slow),
    ],
)
def test_a_red_test_ends_with_its_root_cause(test, variables, kind, words):
    status, output, properties = run_pytest(test, "--rankwise-explain", **variables)
    assert (status, properties["rankwise_explained_as"]) == (1, kind), output
    assert words in output.partition("rankwise: root causes")[2], output


@slow
def test_a_crash_in_a_destructor_names_its_library_and_comes_after_the_body():
    Path("device.c").write_text("__attribute__((destructor)) void release(void) { *(volatile int*)0 = 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libdevice.so", "device.c"], check=True)
    _, output, properties = run_pytest(
        "Ranks::test_exit", "--rankwise-explain", TROUBLE=str(Path("libdevice.so").absolute())
    )
    assert properties["rankwise_explained_as"] == "crash", output
    for words in "after the test's body", "in the clean-up of libdevice.so", "release (libdevice.so)":
        assert words in output


@slow
def test_tests_that_pass_are_left_alone():
    status, output, properties = run_pytest("OneProcess", "--rankwise-explain")
    assert (status, properties) == (0, {}) and "root causes" not in output, output


@slow
@pytest.mark.parametrize("trouble", ["", "1"])
def test_the_watch_sees_a_wrong_scatter_in_a_multiprocess_test_case(trouble):
    status, output, properties = run_pytest(
        "Ranks::test_scatter_with_no_assertion", "--rankwise-watch", TROUBLE=trouble
    )
    assert (status, properties.get("rankwise_cause")) == ((1, "transport") if trouble else (0, None)), output


@slow
def test_the_watch_says_that_it_cannot_see_ranks_that_are_threads():
    status, output, _ = run_pytest("Threads", "--rankwise-watch")
    assert status == 0 and "--rankwise-watch cannot watch a MultiThreadedTestCase" in output, output
