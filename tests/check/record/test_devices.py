"""Programs that name CUDA run on the CPU. The assertions are in tests/programs/devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[2] / "programs" / "devices"
RUNNER = """
import runpy, sys, torch
from rankwise._record import devices

exec(sys.argv[3])
devices.begin(sys.argv[1])
for case in runpy.run_path(sys.argv[2])["CASES"]:
    case()
print("passed")
"""


def start(program, target="cpu", preloaded="", **environment):
    command = [sys.executable, "-c", RUNNER, target, PROGRAMS / program, preloaded]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def outputs(*processes):
    try:
        return [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


# Dynamo takes PyTorch's functions by identity when it is imported, which the fork server may have done already.
@pytest.mark.parametrize("preloaded", ["", "import torch._dynamo"])
def test_one_process_that_names_cuda_runs_on_the_cpu(preloaded):
    [output] = outputs(start("one_process.py", preloaded=preloaded))
    assert output.endswith("passed\n"), output


def test_two_ranks_that_name_nccl_compute_what_one_process_does():
    found = outputs(*(start("two_ranks.py", RANK=str(rank), WORLD_SIZE="2") for rank in range(2)))
    assert all(output.endswith("passed\n") for output in found), "\n".join(found)


def test_a_target_that_the_machine_lacks_is_refused_in_one_line():
    [output] = outputs(start("one_process.py", target="mtia"))
    assert (
        output.strip()
        == "rankwise: --device mtia: PyTorch finds no such device on this machine; --device cpu needs none"
    )
