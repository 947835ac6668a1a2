"""Runs the `rankwise` command as a user does, and compares its reports with the cases' labels."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

RANKWISE = str(Path(sys.executable).with_name("rankwise"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
PROGRAMS = Path(__file__).parent / "programs"
VERDICTS = {
    "match": (0, {"identical", "rounding"}),
    "consistent": (0, {"consistent"}),
    "mismatch": (1, {"mismatch"}),
    "failed": (1, {"failed"}),
    "inconclusive": (3, {"inconclusive"}),
}


@dataclass
class Outcome:
    status: int
    text: str
    report: dict

    @property
    def verdict(self):
        return self.report.get("verdict")

    @property
    def first(self):
        return self.report["first"]


def rankwise(command, *words, **options):
    done = subprocess.run(
        [RANKWISE, command, "--json", "-", *map(str, words)], capture_output=True, text=True, timeout=600, **options
    )
    return Outcome(done.returncode, done.stderr, json.loads(done.stdout) if done.stdout else {})


def write_script(*parts, name="program.py"):
    path = Path(name).absolute()
    path.write_text("".join(textwrap.dedent(part) for part in parts))
    return path


def add_to_python_path(monkeypatch, folder):
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def place_of(finding):
    return finding["step"], finding["phase"], finding["name"], finding["cause"], finding["ranks"]


def run_with_tools(*command):
    """With this environment's programs on PATH."""
    path = f"{Path(RANKWISE).parent}:{os.environ['PATH']}:/usr/sbin"
    environment = os.environ | {"PATH": path}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=600)


def eventually(condition):
    """The first true result of `condition`, or its last within two minutes."""
    deadline = time.monotonic() + 120
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


def on_two_hosts(launcher, ranks_per_host, *words):
    namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # Slurm's daemons call setgroups, which only the real root may.
    namespaces += [] if launcher == "slurm" else ["--map-root-user"]
    script = Path(__file__).with_name("two_hosts.sh")
    done = run_with_tools("unshare", *namespaces, "bash", script, launcher, ranks_per_host, *words)
    print(done.stdout, done.stderr)
    return done


def load_cases(suite):
    return [case | {"folder": PROGRAMS / suite} for case in json.loads((PROGRAMS / suite / "cases.json").read_text())]


def arguments_of(case):
    folder = case["folder"]
    ranks = ["-n", case["ranks"]] if case["ranks"] else []
    program = ["-m", case["module"]] if "module" in case else [folder / case["script"]]
    return [*ranks, *(word.replace("{dir}", str(folder)) for word in case.get("options", [])), *program, *case["args"]]


def assert_as_labelled(case, outcome):
    status, verdicts = VERDICTS[case["expect"]]
    assert outcome.verdict in verdicts and outcome.status == status, outcome.text
    assert re.search(case.get("says", ""), outcome.text), outcome.text
    assert outcome.report["unchecked"] or not outcome.report["not_compared"], outcome.text
    if case["expect"] in ("match", "consistent"):
        causes = [warning["cause"] for warning in outcome.report["warnings"]]
        assert causes == ([case["warning"]] if "warning" in case else []), outcome.text
        assert outcome.report["compared"] > 0 and outcome.first is None, outcome.text
    if case["expect"] in ("mismatch", "failed"):
        first = outcome.first
        assert (first["phase"], first["cause"]) == (case.get("phase"), case["cause"]), outcome.text
        assert re.search(case.get("name", "^$"), first["name"] or ""), f"name\n{outcome.text}"
        assert first["step"] == case.get("step", first["step"]), f"step\n{outcome.text}"
        assert first["ranks"] == case["culprits"], f"ranks\n{outcome.text}"
