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
]
CHANGES = [
    "os.environ['A'] = '1'",
    "os.environ['A'] = os.environ['RANK']",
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
