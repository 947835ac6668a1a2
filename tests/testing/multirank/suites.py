"""Runs pytest on a small suite in the current folder, as a user does."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree


@dataclass
class Case:
    outcome: str
    text: str
    pairs: list

    @property
    def properties(self):
        return dict(self.pairs)

    @property
    def blame(self):
        return self.outcome, self.properties.get("rankwise_cause"), self.properties.get("rankwise_ranks")


def cases_in(file):
    cases = {}
    for case in ElementTree.parse(file).iter("testcase"):
        ends = [end for end in case if end.tag in ("failure", "error", "skipped")]
        assert case.get("name") not in cases
        cases[case.get("name")] = Case(
            ends[0].tag if ends else "passed",
            "\n".join(end.text or end.get("message") for end in ends),
            [(pair.get("name"), pair.get("value")) for pair in case.iter("property")],
        )
    return cases


def run_pytest(*words):
    plugins = ["-p", "rankwise._pytest.plugin", *(["-p", "xdist.plugin"] if "-n" in words else [])]
    Path("junit.xml").unlink(missing_ok=True)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, "--junitxml=junit.xml", *words],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    return done.returncode, done.stdout, cases_in("junit.xml") if Path("junit.xml").exists() else {}
