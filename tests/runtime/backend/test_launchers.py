"""Joining a job from C++ under each launcher, MPI as the engine, and jobs of two hosts."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
from conformance import tree
from driver import MPIRUN, RANKWISE, TORCHRUN, on_two_hosts, run_with_tools
from engines import BUILD

RANK = [sys.executable, Path(__file__).with_name("launched_rank.py")]
SUM = BUILD / "examples/sum"


@pytest.fixture(autouse=True)
def helpers_are_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def passes():
    return [path.read_text() for path in sorted(Path().glob("passed-*"))]


def assert_prints_the_sum(done):
    assert done.returncode == 0, done.stderr
    expected = tree([torch.randn(4, generator=torch.Generator().manual_seed(leaf)) for leaf in range(12)])
    printed = [float.fromhex(word) for word in done.stdout.split() if "0x" in word]
    assert printed == expected.tolist()


def like_srun(ranks, nodes=1):
    step = f"SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS={ranks} SLURM_STEP_NUM_NODES={nodes}"
    tasks = "".join(f"{step} SLURM_PROCID={rank} {shlex.quote(str(SUM))} & " for rank in range(ranks))
    return ["bash", "-c", tasks + "wait"]


@pytest.mark.parametrize(
    "command",
    [
        pytest.param([SUM], id="alone"),
        pytest.param([RANKWISE, "run", "-n", 3, SUM], id="rankwise"),
        pytest.param([*TORCHRUN, "--standalone", "--nproc-per-node", 2, "--no-python", SUM], id="torchrun"),
        pytest.param([*MPIRUN, "-n", 4, SUM], id="mpirun"),
        pytest.param([*MPIRUN, "-x", "RANKWISE_ENGINE=mpi", "-n", 3, SUM], id="mpi"),
        pytest.param(like_srun(6), id="srun"),
    ],
)
def test_the_example_has_the_same_bits_under_every_launcher(command):
    assert_prints_the_sum(run_with_tools(*command))


def test_the_example_has_the_same_bits_on_two_hosts():
    assert_prints_the_sum(on_two_hosts("mpirun", 2, SUM))


@pytest.mark.parametrize(
    ("variables", "says"),
    [
        ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_PORT=1", "only 2 ranks are on this host"),
        ("RANK=0 WORLD_SIZE=2", "not MASTER_PORT"),
        ("RANK=2 WORLD_SIZE=2", "rank 2 of 2"),
        ("RANKWISE_ENGINE=gloo", "can use shm or mpi"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(variables, says):
    done = run_with_tools("env", *variables.split(), SUM)
    assert done.returncode != 0 and says in done.stderr


def test_a_small_dev_shm_is_not_even_used():
    inside = 'mount -t tmpfs -o size=4k,ro none /dev/shm && exec "$@"'
    command = [RANKWISE, "run", "-n", 4, SUM]
    assert_prints_the_sum(run_with_tools("unshare", "--map-root-user", "--mount", "sh", "-c", inside, "sh", *command))


@pytest.mark.parametrize("ranks", [slow(1), slow(2), 3, slow(4), slow(7)])
def test_every_case_passes_on_mpi(ranks):
    done = run_with_tools(*MPIRUN, "-n", ranks, *RANK, "mpi", Path.cwd())
    assert (done.returncode, passes()) == (0, ["0 0"] * ranks), done.stderr


@pytest.mark.parametrize("ranks", [2, slow(3), slow(4), slow(7)])
@pytest.mark.parametrize(("fault", "options"), [("frozen", []), slow("killed", ["--with-ft", "ulfm"])])
def test_all_ranks_on_mpi_name_a_lost_one(fault, options, ranks):
    done = run_with_tools(*MPIRUN, *options, "-n", ranks, *RANK, "mpi", Path.cwd(), fault)
    assert len(passes()) == ranks - 1, done.stderr


@pytest.mark.parametrize(("launcher", "engine"), [("torchrun", "automatic"), slow("mpirun", "cpp")])
def test_every_case_passes_on_two_hosts_and_a_subgroup_of_one_host_shares_memory(launcher, engine):
    program = RANK[1:] if launcher == "torchrun" else RANK
    assert (on_two_hosts(launcher, 2, *program, engine, Path.cwd()).returncode, passes()) == (0, ["0 1"] * 4)
