"""Tiny programs for the command's tests, and ways to see what a run leaves behind."""

import contextlib
import os
import socket
import stat
import subprocess
from pathlib import Path

from driver import PROGRAMS, RANKWISE, TORCHRUN

TRAIN = PROGRAMS / "small" / "train.py"
# The cheapest program that has something to compare: every rank calls the same layer on the same input.
INFER = """
import torch

torch.manual_seed(0)
model = torch.nn.Linear({width}, {width})
for _ in range(3):
    model(torch.randn(4, {width}))
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, *options):
    return [*TORCHRUN, "--master-port", port, *options, "--no-python"]


def run_command(*words, **options):
    """Runs `rankwise` without the `--json -` that `driver.rankwise` adds."""
    return subprocess.run([RANKWISE, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


def snapshot(folder):
    """The mode of everything below `folder`, and each file's bytes."""
    return {
        str(path.relative_to(folder)): (stat.filemode(path.stat().st_mode), path.is_file() and path.read_bytes())
        for path in Path(folder).rglob("*")
    }


def logs_of(run):
    return [path.read_text() for path in sorted(Path(run, "logs").iterdir())]


def temporary_files():
    return sorted(os.listdir(os.environ["TMPDIR"]))


def live_processes():
    """The running processes that the current test started. Only those inherit its TMPDIR."""
    mark = os.fsencode(f"TMPDIR={os.environ['TMPDIR']}")
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark in environ.read_bytes().split(b"\0"):
                found.append(int(environ.parent.name))
    return found


def leftovers():
    return live_processes() + temporary_files()


def assert_refused(outcome, *phrases):
    """Bad usage or unreadable input: status 2, no report, and one line that says why."""
    assert (outcome.status, outcome.report) == (2, {}), outcome.text
    assert outcome.text.startswith("rankwise: ") and outcome.text.count("\n") == 1, outcome.text
    for phrase in phrases:
        assert phrase in outcome.text, outcome.text


def assert_passed(outcome):
    assert outcome.status == 0 and outcome.verdict in ("identical", "rounding"), outcome.text
    assert outcome.report["compared"] > 0 and outcome.first is None, outcome.text
