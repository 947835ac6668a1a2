"""The example, and the cases of rpc_tests again with MPI as the engine."""

import re
from pathlib import Path

import pytest
from driver import MPIRUN, RANKWISE, on_two_hosts, run_with_tools

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "build/examples/remote"
ON_MPI = [*MPIRUN, "-x", "RANKWISE_ENGINE=mpi"]


def cases():
    """The cases with several ranks. The one-rank cases fork their peers, which MPI cannot follow."""
    for source in sorted(Path(__file__).parent.glob("*_test.cpp")):
        for suite, name, ranks in re.findall(r"^RANKWISE_TEST\((\w+), (\w+),.* (\d+)\)", source.read_text(), re.M):
            if int(ranks) > 1:
                yield f"{suite}.{name}/cpu_{ranks}"


@pytest.mark.parametrize("launcher", [[RANKWISE, "run"], ON_MPI], ids=["shm", "mpi"])
def test_the_example_sums_every_update_and_prints_no_error(launcher):
    done = run_with_tools(*launcher, "-n", 3, EXAMPLE)
    assert done.returncode == 0 and re.search(r"sum 6$", done.stdout, re.M), done.stderr
    assert not re.search("error|lost|warn", done.stdout + done.stderr, re.I)


def test_the_example_runs_on_two_hosts():
    done = on_two_hosts("mpirun", 2, EXAMPLE)
    assert done.returncode == 0 and "sum 8\n" in done.stdout


def test_the_manual_shows_the_example():
    (shown,) = re.findall(r"```cpp\n(#include.*?)```", (ROOT / "docs/reference/remote-calls.md").read_text(), re.S)
    assert (ROOT / "examples/remote.cpp").read_text().endswith(shown)


@pytest.mark.parametrize("case", list(cases()))
def test_a_case_passes_on_mpi(case):
    # With these variables the program takes itself for a rank that RANKWISE_TEST has started.
    variables = ["env", f"RANKWISE_TEST_FOLDER={Path.cwd()}", f"RANKWISE_TEST_NAME={case}"]
    as_rank = ["sh", "-c", 'RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=$OMPI_COMM_WORLD_SIZE exec "$@"', "sh"]
    ranks = int(case.rpartition("_")[2])
    program = [ROOT / "build/rpc_tests", f"--gtest_filter={case}"]
    done = run_with_tools(*ON_MPI, "--timeout", 120, "-n", ranks, *variables, *as_rank, *program)
    events = [path.read_text() for path in Path().glob("rank-*.jsonl")]
    assert (done.returncode, len(events)) == (0, ranks), done.stderr + "".join(events)
