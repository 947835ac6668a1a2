import json
import re
import subprocess
import sys
from pathlib import Path

import pytest


def passed_on(backend):
    subprocess.run([sys.executable, Path(__file__).with_name("stock_suite.py"), backend, "outcomes.json"], check=True)
    return {name for name, outcome in json.loads(Path("outcomes.json").read_text()).items() if outcome == "passed"}


@pytest.mark.slow
def test_pytorchs_own_cases_pass_as_on_gloo_except_those_that_the_manual_lists():
    listed = set(re.findall(r"`(test_\w+)`", (Path(__file__).parents[3] / "docs/reference/backend.md").read_text()))
    on_gloo = passed_on("gloo")
    assert len(on_gloo) >= 90
    assert on_gloo - passed_on("rankwise") == listed
