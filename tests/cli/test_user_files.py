"""The program runs many times, and the user's files are afterwards what they were before."""

import socket
import subprocess
from pathlib import Path

import pytest
import torch
from driver import PROGRAMS, RANKWISE, TORCHRUN, rankwise
from scripts import INFER, assert_passed, logs_of, snapshot, temporary_files, write_script


@pytest.fixture(params=["sandbox", "no sandbox"])
def sandboxed(request, monkeypatch):
    if request.param == "no sandbox":
        monkeypatch.setenv("RANKWISE_NO_SANDBOX", "1")
    return request.param == "sandbox"


def furnish(folder):
    for name in ("stale.txt", "notes.txt", "draft.txt", "final.txt", "history.log", "scratch/a/b.txt", "runs/1/c.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}\n")
    (folder / "stale.txt").chmod(0o600)
    torch.save(torch.nn.Linear(16, 4).state_dict(), folder / "last.pt")
    return snapshot(folder)


def test_saving_resuming_deleting_and_renaming_change_no_file(sandboxed, tmp_path):
    here, elsewhere, out = Path.cwd(), tmp_path / "elsewhere", tmp_path / "evidence"
    before = [furnish(here), furnish(elsewhere)]
    outcome = rankwise("check", "-n", 2, "--out", out, PROGRAMS / "small" / "checkpointing.py", elsewhere)
    assert_passed(outcome)
    for run in ("reference", "actual"):
        assert f"saved {elsewhere} 1" in logs_of(out / run)[0]
    warning = outcome.text.splitlines()[0]
    assert ("private view of your files (RANKWISE_NO_SANDBOX is set)" in warning) != sandboxed, outcome.text
    assert [snapshot(here), snapshot(elsewhere)] == before


def test_a_private_folder_that_the_program_deletes_is_still_private(sandboxed):
    script = write_script("import shutil\nimport torch\nshutil.rmtree('scratch')\n")
    furnish(Path.cwd())
    Path("scratch").chmod(0o700)
    before = snapshot(Path.cwd())
    assert rankwise("check", "-n", 1, script).verdict == "inconclusive"
    assert snapshot(Path.cwd()) == before


def test_a_program_that_writes_and_dies_before_importing_torch_changes_no_file(sandboxed):
    script = write_script("""
        import os, signal

        with open("notes.txt", "w") as notes:
            notes.write("overwritten")
        os.remove("stale.txt")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    before = furnish(Path.cwd())
    outcome = rankwise("check", "-n", 2, script)
    assert (outcome.status, outcome.verdict) == (1, "failed"), outcome.text
    assert snapshot(Path.cwd()) == before and temporary_files() == []


def test_the_sandbox_also_holds_what_other_programs_write():
    before = furnish(Path.cwd())
    outcome = rankwise("check", "-n", 1, "sh", "-ec", "rm -r scratch; echo overwritten > notes.txt; mv runs runs.old")
    assert outcome.verdict == "inconclusive", outcome.text
    assert snapshot(Path.cwd()) == before


@pytest.mark.parametrize(
    ("ranks", "options"), [(1, []), (1, ["--noise", 0]), (2, [])], ids=["alone", "noise", "torchrun"]
)
def test_record_puts_back_a_checkpoint_that_the_program_overwrites(ranks, options, tmp_path):
    saving = """
        torch.save(model.state_dict(), "last.pt")
        print("overwritten")
    """
    script = write_script(INFER.format(width=4), saving)
    before = furnish(Path.cwd())
    command = [RANKWISE, "record", "--out", tmp_path / "recording", *options, script]
    if ranks > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [*TORCHRUN, "--master-port", port, "--nproc-per-node", ranks, "--no-python", *command]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout.count("overwritten")) == (0, ranks), done.stdout + done.stderr
    assert snapshot(Path.cwd()) == before
