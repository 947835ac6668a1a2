import json
from pathlib import Path

import pytest
from driver import on_two_hosts, rankwise

JOB = Path(__file__).with_name("large_job.py")
TORCHRUN = ["torchrun", "--nnodes", 2, "--nproc-per-node", 1]
NUMBERED = [*TORCHRUN, "--node-rank", "{number}", "--master-addr", "host0", "--master-port", 29500]
UNNUMBERED = [*TORCHRUN, "--rdzv-backend", "c10d", "--rdzv-endpoint", "host0:29500", "--rdzv-id", "job"]
BUG = ["--layout", "fsdp", "--bug", "element"]


def assert_answer(done, report, has_bug):
    report = json.loads(Path(report).read_text())
    assert (done.returncode, report["verdict"]) == ((1, "mismatch") if has_bug else (0, "rounding"))
    assert not has_bug or (report["first"]["name"], report["first"]["ranks"]) == ("2.weight", [1])


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "bug"), [(NUMBERED, BUG), (UNNUMBERED, [])], ids=["numbered", "unnumbered"])
def test_a_check_on_each_host_of_torchrun_gives_one_answer(launcher, bug):
    done = on_two_hosts("each", 1, "rankwise", "check", "--out", "out", "--json", "{host}.json", *launcher, JOB, *bug)
    for host in ("host0", "host1"):
        assert_answer(done, f"{host}.json", bool(bug))


def test_several_hosts_need_a_shared_folder():
    outcome = rankwise("check", *UNNUMBERED, JOB)
    assert outcome.status == 2 and "--out DIR that all share" in outcome.text


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("allocation", "launcher", "bug"),
    [([], ["python"], BUG), (["salloc", "-N", 2], UNNUMBERED, [])],
    ids=["srun", "torchrun_in_an_allocation"],
)
def test_a_check_works_through_slurm(allocation, launcher, bug):
    check = ["rankwise", "check", "--out", "out", "--json", "report.json"]
    done = on_two_hosts("slurm", 1, *allocation, *check, "srun", "-N", 2, "-n", 2, *launcher, JOB, *bug)
    assert_answer(done, "report.json", bool(bug))
