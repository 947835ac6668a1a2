"""The program runs many times, and the user's files are afterwards what they were before."""

import ctypes
import os
import platform
import signal
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from driver import PROGRAMS, RANKWISE, eventually, rankwise, write_script
from scripts import (
    INFER,
    assert_passed,
    assert_refused,
    free_port,
    live_processes,
    logs_of,
    snapshot,
    temporary_files,
    torchrun,
)


@pytest.fixture(params=["sandbox", "no sandbox"])
def sandboxed(request, monkeypatch):
    if request.param == "no sandbox":
        monkeypatch.setenv("RANKWISE_NO_SANDBOX", "1")
    return request.param == "sandbox"


def create_user_files(folder):
    for name in ("stale.txt", "notes.txt", "draft.txt", "final.txt", "history.log", "scratch/a/b.txt", "runs/1/c.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}\n")
    (folder / "stale.txt").chmod(0o600)
    torch.save(torch.nn.Linear(16, 4).state_dict(), folder / "last.pt")
    return snapshot(folder)


def test_saving_resuming_deleting_and_renaming_change_no_file(sandboxed, tmp_path):
    here, elsewhere, out = Path.cwd(), tmp_path / "elsewhere", tmp_path / "evidence"
    before = [create_user_files(here), create_user_files(elsewhere)]
    outcome = rankwise("check", "-n", 2, "--out", out, PROGRAMS / "small" / "checkpointing.py", elsewhere)
    assert_passed(outcome)
    for run in ("reference", "actual"):
        assert f"saved {elsewhere} 1" in logs_of(out / run)[0]
    assert (out / "actual/private/removed").exists() != sandboxed
    assert (out / "actual/private/files" / here.relative_to("/") / "saved/steps/1.pt").exists()
    assert [snapshot(here), snapshot(elsewhere)] == before


def test_a_private_folder_that_the_program_deletes_is_still_private(sandboxed):
    script = write_script("import shutil\nimport torch\nshutil.rmtree('scratch')\n")
    create_user_files(Path.cwd())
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
    before = create_user_files(Path.cwd())
    outcome = rankwise("check", "-n", 2, script)
    assert (outcome.status, outcome.verdict) == (1, "failed"), outcome.text
    assert snapshot(Path.cwd()) == before and temporary_files() == []


def test_what_other_programs_write_changes_no_file(sandboxed):
    before = create_user_files(Path.cwd())
    outcome = rankwise("check", "-n", 1, "sh", "-ec", "rm -r scratch; echo overwritten > notes.txt; mv runs runs.old")
    assert outcome.verdict == "inconclusive", outcome.text
    assert snapshot(Path.cwd()) == before


@pytest.mark.parametrize(
    ("ranks", "options"), [(1, []), (1, ["--noise", 0]), (2, [])], ids=["alone", "noise", "torchrun"]
)
def test_record_keeps_a_checkpoint_that_the_program_overwrites(ranks, options, tmp_path):
    saving = """
        torch.save(model.state_dict(), "last.pt")
        print("overwritten")
    """
    script = write_script(INFER.format(width=4), saving)
    before = create_user_files(Path.cwd())
    command = [RANKWISE, "record", "--out", tmp_path / "recording", *options, script]
    if ranks > 1:
        command = [*torchrun(free_port(), "--nproc-per-node", ranks), *command]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout.count("overwritten")) == (0, ranks), done.stdout + done.stderr
    assert snapshot(Path.cwd()) == before


def test_safetensors_loader_workers_and_a_library_built_at_run_time_work_when_redirected(monkeypatch):
    monkeypatch.setenv("RANKWISE_NO_SANDBOX", "1")
    native = """
        import ctypes, shutil, _ctypes
        from safetensors.torch import load_file, save_file

        save_file(model.state_dict(), "notes.txt")
        assert load_file("notes.txt")["bias"].equal(model.bias)
        assert sum(torch.utils.data.DataLoader(torch.ones(4), num_workers=2)) == 4
        ctypes.CDLL(shutil.copy(_ctypes.__file__, "./scratch/built.so"))
    """
    script = write_script(INFER.format(width=4), native)
    before = create_user_files(Path.cwd())
    assert_passed(rankwise("check", "-n", 1, script))
    assert snapshot(Path.cwd()) == before and temporary_files() == []


def test_a_killed_check_leaves_no_trace_no_shared_memory_and_every_file(sandboxed, tmp_path):
    name = f"/dev/shm/rankwise-test-{os.getpid()}"
    script = write_script(f"""
        import os, time, torch

        torch.ones(1 << 20).sum()
        os.open("{name}", os.O_RDWR | os.O_CREAT)
        torch.save(0, "last.pt")
        print("ready")
        time.sleep(600)
    """)
    before = create_user_files(Path.cwd())
    # Process numbers are reused, so an earlier process may have left a file under the number of one of these.
    earlier = set(Path("/dev/shm").iterdir())
    with subprocess.Popen([RANKWISE, "check", "-n", "1", script], start_new_session=True) as check:
        logs = Path(os.environ["TMPDIR"]).glob
        assert eventually(lambda: any("ready" in log.read_text() for log in logs("*/reference/logs/*")))
        processes = live_processes()
        os.killpg(check.pid, signal.SIGKILL)
    assert eventually(lambda: live_processes() == [])
    assert snapshot(Path.cwd()) == before and temporary_files() == [] and not os.path.exists(name)
    of_openmp = {Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}") for pid in processes} - earlier
    assert eventually(lambda: not any(file.exists() for file in of_openmp))


def test_a_folder_of_results_that_holds_the_error_file_is_protected(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "runs/1/error.json")
    script = write_script("open('runs/1/c.txt', 'w').write('overwritten')")
    before = create_user_files(Path.cwd())
    assert rankwise("check", "-n", 1, script).verdict == "inconclusive"
    assert snapshot(Path.cwd()) == before


def test_a_cache_folder_that_also_holds_the_users_files_is_still_protected(sandboxed, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "scratch"))
    before = create_user_files(tmp_path / "scratch")
    rankwise("check", "-n", 1, "sh", "-c", 'rm -r "$HF_HUB_CACHE/runs"')
    assert snapshot(tmp_path / "scratch") == before


def without_calls(*numbers):
    """For `preexec_fn`: a seccomp filter under which these system calls fail, as in a strict container."""

    def install():
        code = [(0x20, 0, 0, 0)]
        for number in numbers:
            code += [(0x15, 0, 1, number), (6, 0, 0, 0x50001)]
        code = ctypes.create_string_buffer(
            b"".join(struct.pack("HBBI", *line) for line in [*code, (6, 0, 0, 0x7FFF0000)])
        )
        libc = ctypes.CDLL(None)
        assert libc.prctl(38, 1, 0, 0, 0) == 0
        assert libc.prctl(22, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(code)), 0, 0) == 0

    return install


UNSHARE, PTRACE = {"x86_64": (272, 101), "aarch64": (97, 117)}[platform.machine()]
LANDLOCK = 444


def test_where_writes_can_only_be_forbidden_the_report_says_so_and_blames_no_one():
    script = write_script("open('notes.txt', 'w')\n")
    before = create_user_files(Path.cwd())
    outcome = rankwise("check", "-n", 1, script, preexec_fn=without_calls(UNSHARE, PTRACE))
    assert outcome.verdict == "inconclusive" and "forbidden" in outcome.report["reason"], outcome.text
    assert "neither" in outcome.text and snapshot(Path.cwd()) == before


@pytest.mark.parametrize("command", ["check", "record"])
def test_with_no_protection_available_the_program_starts_only_on_request(command, monkeypatch, tmp_path):
    script = write_script("open('made.txt', 'w')\n", INFER.format(width=4))
    strict = {"preexec_fn": without_calls(UNSHARE, PTRACE, LANDLOCK)}
    outcome = rankwise(command, "--out", tmp_path / "out", script, **strict)
    assert outcome.verdict == "inconclusive" and "RANKWISE_REAL_WRITES=1" in outcome.report["reason"], outcome.text
    assert not Path("made.txt").exists()
    monkeypatch.setenv("RANKWISE_REAL_WRITES", "1")
    outcome = rankwise(command, "--out", tmp_path / "out", script, **strict)
    assert outcome.status == 0 and "real files" in outcome.report["notes"][0] and Path("made.txt").exists()


@pytest.mark.parametrize("name", ["actual/notes.txt", "actual/logs/kept.log", "actual/tensors/mine.safetensors"])
def test_a_file_added_deep_in_an_earlier_checks_folder_is_kept(name):
    rankwise("check", "-n", 1, "--out", "out", "true")
    Path("out", name).write_text("mine")
    assert_refused(rankwise("check", "-n", 1, "--out", "out", "true"), name)
    assert Path("out", name).read_text() == "mine"


def test_originals_that_an_earlier_release_set_aside_are_kept():
    Path("out/journal").mkdir(parents=True)
    Path("out/.rankwise-check").write_text("journal\n")
    Path("out/journal/0a.file").write_text("the only copy")
    assert_refused(rankwise("check", "-n", 1, "--out", "out", "true"), "originals")
    assert Path("out/journal/0a.file").exists()
