"""A launcher's command as the program, runs that are only repeated, and ranks that do not work together."""

import sys
from pathlib import Path

import pytest
from driver import MPIRUN, rankwise, write_script
from scripts import INFER, TRAIN, assert_passed, leftovers

TOOLS = Path(sys.executable).parent
# Programs for mpirun set up what torchrun would have.
UNDER_MPI = """
import os, runpy, sys

os.environ.update(RANK=os.environ["OMPI_COMM_WORLD_RANK"], WORLD_SIZE=os.environ["OMPI_COMM_WORLD_SIZE"])
import torch.distributed as dist

start = dist.init_process_group
dist.init_process_group = lambda backend: start(
    backend, "file://" + os.path.abspath("store"), rank=int(os.environ["RANK"]), world_size=2
)
runpy.run_path({train!r})
"""
INDEPENDENT = """
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def command_of(launcher):
    if launcher == "mpirun":
        return [*MPIRUN, "-np", 2, sys.executable, write_script(UNDER_MPI.format(train=str(TRAIN)))]
    if launcher == "accelerate":
        return [TOOLS / "accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", 0, TRAIN]
    return [TOOLS / "torchrun", "--standalone", "--nproc_per_node=2", TRAIN]


@pytest.mark.parametrize(
    "launcher", ["torchrun", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mpirun", "accelerate"))]
)
def test_the_reference_is_the_same_command_on_one_rank(launcher):
    outcome = rankwise("check", *command_of(launcher), "--summed", "head.bias")
    assert (outcome.verdict, outcome.report["basis"]) == ("mismatch", "reference"), outcome.text
    assert (outcome.first["name"], outcome.first["cause"], outcome.first["ranks"]) == ("head.bias", "scale", [0, 1])
    assert outcome.report["subject"].startswith("2 ranks against 1 rank")
    assert leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun", "accelerate"])
def test_a_correct_program_passes_under_its_launcher(launcher):
    outcome = rankwise("check", *command_of(launcher))
    assert_passed(outcome)
    assert (outcome.report["basis"], outcome.report["warnings"]) == ("reference", [])


@pytest.mark.slow
def test_a_launcher_hidden_in_a_shell_script_is_only_repeated_and_the_headline_says_so():
    script = write_script(
        f"{TOOLS}/torchrun --standalone --nproc_per_node=2 {TRAIN} --summed head.bias\n", name="go.sh"
    )
    outcome = rankwise("check", "sh", script)
    assert (outcome.verdict, outcome.report["basis"]) == ("identical", "repeat"), outcome.text
    assert "2 ranks were not compared with one" in " ".join(outcome.text.split("\n  subject")[0].split())


def test_equal_numbers_of_ranks_are_a_repeat():
    outcome = rankwise("check", "-n", 2, "--reference-ranks", 2, TRAIN, "--summed", "head.bias")
    assert (outcome.verdict, outcome.report["basis"]) == ("identical", "repeat"), outcome.text
    assert "2 ranks were not compared with one" in " ".join(outcome.text.split("\n  subject")[0].split())


@pytest.mark.parametrize("start", ["", "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()\n"])
def test_ranks_that_share_no_work_get_a_warning(start):
    script = write_script(start, INDEPENDENT)
    outcome = rankwise("check", "-n", 2, script)
    assert outcome.status == 0 and [warning["cause"] for warning in outcome.report["warnings"]] == ["independent"]
    assert outcome.report["warnings"][0]["ranks"] == [0, 1] and "independent" in outcome.text


def test_strict_fails_on_a_warning_and_on_nothing_else():
    assert rankwise("check", "-n", 2, "--strict", write_script(INFER.format(width=4))).status == 1
    assert_passed(rankwise("check", "-n", 2, "--strict", TRAIN))
