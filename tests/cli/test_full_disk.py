"""A recording that does not fit is the command's error (status 2), never the program's failure or a verdict."""

import json
import os
import re
import resource
import subprocess

from driver import RANKWISE, Outcome, rankwise, write_script
from scripts import assert_refused, leftovers, live_processes

# A program whose weight takes 4.2 MB, and is stored whole because it is a vector.
LARGE = """
import torch

torch.nn.PReLU(1 << 20)(torch.ones(1, 1 << 20))
"""
# A program with a tiny weight, whose calls have 4 MB of input and output, perhaps but for the first.
LONG_BATCHES = """
import torch

model = torch.nn.Linear(4, 4)
for rows in ({first}, 131072, 131072):
    model(torch.randn(rows, 4))
"""
# The tmpfs disappears with the namespace, so its remaining files are listed from inside.
ON_SMALL_DISK = """
mount -t tmpfs -o size="$0" tmpfs "$TMPDIR" || exit
"$@"
status=$?
ls -A "$TMPDIR" > left.txt
exit $status
"""


def check_on_disk_of(size, source):
    command = [RANKWISE, "check", "--json", "-", "-n", "2", write_script(source)]
    done = subprocess.run(
        ["unshare", "-Urm", "sh", "-c", ON_SMALL_DISK, size, *command], capture_output=True, text=True, timeout=600
    )
    assert os.path.exists("left.txt"), f"cannot mount a tmpfs in a user namespace: {done.stderr}"
    assert os.path.getsize("left.txt") == 0 and live_processes() == []
    return Outcome(done.returncode, done.stderr, json.loads(done.stdout) if done.stdout else {})


def test_too_little_disk_is_refused_early_with_the_size_needed():
    outcome = check_on_disk_of("2m", LARGE)
    assert_refused(outcome, "too little disk space", "--out")
    needed, free = map(float, re.search(r"needs about ([\d.]+) MB and ([\d.]+) MB is free", outcome.text).groups())
    assert free <= 2.1 and 4.2 <= needed < 50


def test_the_estimate_counts_activations():
    assert_refused(check_on_disk_of("9m", LONG_BATCHES.format(first=131072)), "too little disk space")


def test_a_disk_that_fills_up_midway_is_named():
    outcome = check_on_disk_of("5m", LONG_BATCHES.format(first=1))
    assert_refused(outcome, os.environ["TMPDIR"], "No space left")


def test_a_file_size_limit_is_named():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert_refused(rankwise("check", "-n", 2, write_script(LARGE), preexec_fn=limit), "File too large")
    assert leftovers() == []


def test_a_report_that_cannot_be_written_is_an_error():
    outcome = rankwise("check", "-n", 2, "--html", "/dev/full", write_script("pass\n"))
    assert outcome.status == 2 and "cannot write /dev/full: No space left" in outcome.text, outcome.text
