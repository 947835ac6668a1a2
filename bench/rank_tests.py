"""Measure what a trivial test on 4 ranks costs under the marker `ranks`, and under PyTorch's two harnesses."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import ENVIRONMENT, run, seconds_of

TARGET = 20
BODY = "total = torch.ones(1); dist.all_reduce(total); assert total.item() == 4"
HEAD = "import pytest, torch, torch.distributed as dist\n"
HARNESS = "from torch.testing._internal import common_distributed as harness\n"

# For each: how many tests to run, what comes before them, and each test's first line.
SUITES = {
    "@pytest.mark.ranks(4)": (20, "@pytest.mark.ranks(4)\nclass TestAll:\n", "pass"),
    "MultiProcessTestCase": (
        3,
        HARNESS + "class TestAll(harness.MultiProcessTestCase):\n"
        "    world_size = 4\n"
        "    def setUp(self): super().setUp(); self._spawn_processes()\n",
        "dist.init_process_group('gloo', store=dist.FileStore(self.file_name, 4), rank=self.rank, world_size=4)",
    ),
    "MultiProcContinuousTest": (
        20,
        HARNESS + "class TestAll(harness.MultiProcContinuousTest):\n"
        "    world_size = 4\n"
        "    backend_str = classmethod(lambda cls: 'gloo')\n",
        "pass",
    ),
}

# A test's time runs from the end of the one before, so that it includes all the harness's work between tests.
CONFTEST = """
import json, time
ends = []
def pytest_runtest_logfinish(): ends.append(time.perf_counter())
def pytest_terminal_summary(terminalreporter):
    passed = len(terminalreporter.stats.get("passed", []))
    open("times.json", "w").write(json.dumps([passed, [b - a for a, b in zip(ends, ends[1:])]]))
"""


def measure(count: int, head: str, first_line: str) -> tuple[float, float]:
    """The median seconds of a test after the first, and those of the whole pytest run."""
    tests = "".join(f"    def test_{number}(self): {first_line}; {BODY}\n" for number in range(count))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_trivial.py").write_text(HEAD + head + tests)
        Path(folder, "conftest.py").write_text(CONFTEST)
        command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={folder}/tmp"]
        environment = ENVIRONMENT | {"OMP_NUM_THREADS": "1", "TMPDIR": folder}
        whole = seconds_of(run, command, cwd=folder, env=environment)
        passed, seconds = json.loads(Path(folder, "times.json").read_text())
    if passed != count:
        sys.exit(f"{passed} of {count} tests passed")
    return statistics.median(seconds), whole


def main() -> None:
    print(f"{'one all_reduce on 4 ranks':28}{'each test':>12}{'whole run':>12}{'tests':>7}")
    each = {}
    for name, suite in SUITES.items():
        each[name], whole = measure(*suite)
        print(f"{name:28}{each[name] * 1000:9.1f} ms{whole:10.1f} s{suite[0]:7}", flush=True)
    ratio = each["MultiProcessTestCase"] / each["@pytest.mark.ranks(4)"]
    print(f"the marker costs {ratio:.0f} times less than MultiProcessTestCase; the target is {TARGET}")


if __name__ == "__main__":
    main()
