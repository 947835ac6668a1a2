"""Which statements keep a library from being imported before the ranks are forked."""

import subprocess
import sys
from pathlib import Path

import pytest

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
