"""How the program is started and stopped, and where its output and the command's own go."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

from driver import RANKWISE, rankwise, write_script
from scripts import INFER, TRAIN, assert_passed, assert_refused, leftovers, logs_of, run_command, snapshot

PRINTS_TO_BOTH_STREAMS = """
import os, sys

print("to stdout from", os.environ["RANK"])
print("to stderr from", os.environ["RANK"], file=sys.stderr)
"""


def test_endless_training_is_stopped_and_nothing_is_left():
    done = run_command("check", "-n", 2, TRAIN)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("ROUNDING") and len(done.stdout.splitlines()) <= 24, done.stdout
    assert "finished step" not in done.stdout and "\x1b" not in done.stdout
    assert leftovers() == [] and snapshot(".") == {}


def test_the_programs_output_goes_to_one_log_per_rank():
    done = run_command("check", "-n", 2, "--out", "evidence", write_script(PRINTS_TO_BOTH_STREAMS))
    assert (done.stdout + done.stderr).count("to std") == 1 and '"to stderr from 0"' in done.stdout
    assert logs_of("evidence/actual") == [f"to stdout from {rank}\nto stderr from {rank}\n" for rank in (0, 1)]
    assert logs_of("evidence/reference") == ["to stdout from 0\nto stderr from 0\n"]


def test_json_on_standard_output_is_all_there_is_on_it():
    done = run_command("check", "-n", 2, "--json", "-", write_script(PRINTS_TO_BOTH_STREAMS))
    assert json.loads(done.stdout)["verdict"] == "inconclusive"
    assert "INCONCLUSIVE" in done.stderr


def test_json_in_a_file_leaves_the_text_on_standard_output():
    done = run_command("check", "-n", 2, "--json", "report.json", write_script(PRINTS_TO_BOTH_STREAMS))
    assert json.loads(Path("report.json").read_text())["verdict"] == "inconclusive"
    assert done.stdout.startswith("INCONCLUSIVE") and done.stderr == ""


def test_progress_shows_on_a_terminal_and_is_erased_before_the_verdict(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    script = write_script(PRINTS_TO_BOTH_STREAMS, "import time\ntime.sleep(0.5)\n")
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen([RANKWISE, "check", "-n", "2", script], stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # A terminal's end of file is EIO.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    progress, _, report = shown.decode().rpartition("\r\x1b[K")
    assert process.returncode == 3
    assert "running reference on 1 rank" in progress and "running actual on 2 ranks" in progress
    assert "\n" not in progress and "to std" not in progress and b"to stdout" not in shown
    assert "INCONCLUSIVE" in report and "running" not in report


def test_all_that_follows_the_program_is_the_programs():
    words = ["-n", "9", "--steps", "0", "--help", "--out", "other", "--", "two words", "", "$HOME", "*"]
    script = write_script("import json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    assert rankwise("check", "-n", 2, "--out", "evidence", script, *words).verdict == "inconclusive"
    assert [json.loads(log) for log in logs_of("evidence/actual")] == [words, words]
    assert not Path("other").exists()


def test_piped_input_reaches_every_rank_of_every_run():
    text = "".join(f"{number}\n" for number in range(300_000))
    rankwise(
        "check", "-n", 2, "--out", "evidence", write_script("import sys\nprint(sum(map(int, sys.stdin)))\n"), input=text
    )
    assert logs_of("evidence/reference") + logs_of("evidence/actual") == [f"{sum(range(300_000))}\n"] * 3


def test_input_that_never_ends_is_not_waited_for():
    read_end, write_end = os.pipe()
    os.write(write_end, b"first\n")
    rankwise("check", "-n", 2, "--out", "evidence", write_script("print(input())\n"), stdin=read_end)
    os.close(read_end)
    os.close(write_end)
    assert logs_of("evidence/actual") == ["first\n"] * 2


def test_input_that_no_rank_reads_is_left_for_the_next_command():
    read_end, write_end = os.pipe()
    os.write(write_end, b"next.py\n")
    os.close(write_end)
    rankwise("check", "-n", 2, write_script("import time\ntime.sleep(0.3)\n"), stdin=read_end)
    with open(read_end) as rest:
        assert rest.read() == "next.py\n"


def test_torchruns_flags_reach_both_runs():
    flags = ["--standalone", "--nnodes=1", "--nproc_per_node", 2, "--rdzv_id", "job-7", "--role=trainer", "--no-python"]
    rankwise("check", *flags, "--out", "evidence", "printenv", "TORCHELASTIC_RUN_ID", "ROLE_NAME")
    assert logs_of("evidence/reference") + logs_of("evidence/actual") == ["job-7\ntrainer\n"] * 3
    assert_refused(rankwise("check", "--nnodes", 2, "printenv"), "one host", "--out SHARED_DIR")


def test_an_executable_gets_torchruns_environment():
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
    assert rankwise("check", "-n", 2, "--out", "evidence", "printenv", *names).verdict == "inconclusive"
    first, second = (log.split() for log in logs_of("evidence/actual"))
    assert (first[:4], second[:4]) == (["0", "0", "2", "2"], ["1", "1", "2", "2"])
    assert first[4:] == second[4:] and int(first[5]) > 0


def test_python_under_a_shell_script_is_compared():
    script = write_script(INFER.format(width=4))
    wrapper = write_script('#!/bin/sh\necho "wrapping"\n"$@"\n', name="launch.sh")
    assert_refused(rankwise("check", "-n", 2, wrapper), "launch.sh", "Permission denied")
    wrapper.chmod(0o755)
    assert_passed(rankwise("check", "-n", 2, "./launch.sh", sys.executable, script))


def test_variables_set_before_importing_torch_take_effect(monkeypatch):
    monkeypatch.delenv("TORCH_LOGS", raising=False)
    # PyTorch reads this variable once, while it is imported.
    prologue = """
        import logging, os

        os.environ["TORCH_LOGS"] = "+distributed"
        import torch

        assert logging.getLogger("torch.distributed").level == logging.DEBUG
    """
    assert_passed(rankwise("check", "-n", 2, write_script(prologue, INFER.format(width=4))))


def test_an_earlier_checks_folder_is_replaced_until_someone_adds_a_file():
    script = write_script("import sys\nprint(sys.argv[1])\n")
    rankwise("check", "-n", 3, "--out", "evidence", script, "first")
    outcome = rankwise("check", "-n", 2, "--out", "evidence", script, "second")
    assert (outcome.status, outcome.report["out"]) == (3, "evidence"), outcome.text
    assert logs_of("evidence/actual") == ["second\n"] * 2

    Path("evidence/notes.txt").write_text("mine")
    assert_refused(rankwise("check", "-n", 2, "--out", "evidence", script, "third"), "notes.txt")
    assert Path("evidence/notes.txt").read_text() == "mine" and logs_of("evidence/actual") == ["second\n"] * 2
