"""--json and --html replace an earlier report, and no other file."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from driver import RANKWISE
from scripts import run_command, snapshot


@pytest.fixture(autouse=True)
def files(isolated):
    Path("rank0.log").write_text("Segmentation fault\n")
    Path("rank1.log").touch()
    Path("config.json").write_text('{"schema": 1, "verdict": "mine"}')
    Path("index.html").write_text("<!doctype html><title>Mine</title>")
    os.symlink("rank0.log", "latest")
    np.save("a.npy", np.ones(2))


@pytest.mark.parametrize(
    "command",
    [
        "triage --json rank0.log rank1.log",
        "triage --json latest rank1.log",
        "triage --json rank1.log ./rank1.log",
        "diff --json a.npy a.npy a.npy",
        "diff --json config.json a.npy a.npy",
        "diff --html index.html a.npy a.npy",
        "diff --json new --html ./new a.npy a.npy",
        "check --json config.json -n 1 true",
        "run --json new true --results=new",
        "record --out trace --json config.json true",
    ],
)
def test_an_input_or_a_file_that_is_no_report_is_refused(command):
    before = snapshot(".")
    done = run_command(*command.split())
    report = command.split("--json " if "--json" in command else "--html ")[1].split()[0]
    assert done.returncode == 2 and report in done.stderr
    assert snapshot(".") == before


def test_an_earlier_report_or_an_empty_file_is_replaced_unless_it_is_read():
    Path("report").touch()
    for _ in range(2):
        assert run_command("diff", "--json", "report", "--html", "page", "a.npy", "a.npy").returncode == 0
    assert json.loads(Path("report").read_text())["verdict"] == "identical"
    assert Path("page").read_text().count("<!doctype") == 1
    assert run_command("triage", "--json", "report", "report").returncode == 2
    with open("report") as report:
        assert run_command("triage", "--json", "report", stdin=report).returncode == 2


def test_a_file_that_the_job_makes_under_the_reports_name_is_kept():
    done = run_command("run", "--json", "results.json", "sh", "-c", "echo 0.93 > results.json")
    assert (done.returncode, Path("results.json").read_text()) == (2, "0.93\n")
    assert done.stdout.startswith("OK")


def test_a_log_that_standard_output_is_redirected_to_is_appended_to():
    with open("rank0.log", "a") as log:
        subprocess.run([RANKWISE, "diff", "--json", "/dev/stdout", "a.npy", "a.npy"], stdout=log, check=True)
    assert Path("rank0.log").read_text().startswith("Segmentation fault\n")
