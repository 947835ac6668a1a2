"""Which statements keep a library from being imported before the ranks are forked."""

import subprocess
import sys
from pathlib import Path

import pytest
from driver import rankwise

PROBE = (
    "import sys; from rankwise._launch.preload import preload; preload(['program.py']); print('numpy' in sys.modules)"
)
LOOKUPS = [
    "rank = int(os.environ['RANK'])",
    "rank = environ.get('RANK', '0')",
    "if 'RANK' in os.environ and 'DEBUG' not in os.environ: print(os.getenv('RANK'))",
    "os.environ['MASTER_PORT'] = '29500'",
    "os.environ.setdefault('DS_ACCELERATOR', 'cpu')",
]
CHANGES = [
    "os.environ['A'] = '1'",
    "os.environ['A'] = os.environ['RANK']",
    "os.environ['MASTER_PORT'] = os.environ['A'] = '1'",
    "environ['A'] += '1'",
    "del os.environ['A']",
    "os.environ.setdefault('A', os.environ.get('B'))",
    "value = os.environ.pop('A')",
    "os.environ |= {'A': '1'}",
    "alias = os.environ",
    "configure(os.environ)",
    "sys.path.insert(0, os.environ['A'])",
    "sys.modules['A'].flag = True",
]


@pytest.mark.parametrize("statement", LOOKUPS + CHANGES)
def test_what_may_change_an_import_stops_preloading_and_looking_up_a_variable_does_not(statement):
    Path("program.py").write_text(f"import os, sys\nfrom os import environ\n{statement}\nimport numpy\n")
    assert subprocess.check_output([sys.executable, "-c", PROBE], text=True) == f"{statement in LOOKUPS}\n"


def test_a_library_that_is_not_safe_to_fork_is_replaced_by_its_safe_dependencies():
    Path("program.py").write_text("import accelerate\n")
    probe = f"{PROBE}; print('torch' in sys.modules, 'accelerate' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).splitlines()[-1] == "True False"


# Stands in for a build of PyTorch for CUDA, in which a library starts the driver when it is imported.
DRIVER = """
import os, torch
starter = os.getpid()
if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK"):
    torch._C._accelerator_getAccelerator = lambda: torch.device("cuda")
torch.cuda._is_in_bad_fork = is_in_bad_fork = lambda: os.getpid() != starter
"""


def test_the_server_starts_again_if_an_import_has_started_a_driver(monkeypatch):
    Path("library").mkdir()
    Path("library/transformers.py").write_text(DRIVER)
    Path("program.py").write_text(
        "import torch, transformers\nassert not transformers.is_in_bad_fork()\ntorch.manual_seed(0)\n"
        "torch.nn.Linear(2, 2)(torch.ones(2))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("library").absolute()))
    outcome = rankwise("check", "-n", 2, "program.py")
    assert outcome.verdict == "identical", outcome.text
