"""`rankwise record --watch` under another launcher, and `rankwise triage` on what it keeps."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from driver import PROGRAMS, RANKWISE, TORCHRUN, eventually, on_two_hosts, rankwise

LOST = "echo 'gloo: Connection closed by peer' >&2; exit 1"


def start(rank, world, *program, out="kept", **options):
    environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": str(world)}
    command = [RANKWISE, "record", "--watch", "--out", out, *program]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def record(*scripts, out="kept"):
    for rank, script in enumerate(scripts):
        if script is not None:
            start(rank, len(scripts), "sh", "-c", script, out=out).wait()


def blamed(outcome):
    assert (outcome.status, outcome.verdict) == (1, "failed"), outcome.text
    return outcome.first["cause"], outcome.first["ranks"]


def test_folders_of_several_hosts_are_read_together_or_copied_into_one():
    record(LOST, None, out="a")
    record(None, "kill -SEGV $$", out="b")
    assert blamed(rankwise("triage", "a", "b")) == ("signal", [1])
    shutil.copytree("b", "a", dirs_exist_ok=True)
    for paths in (["a"], ["a", "b"]):
        outcome = rankwise("triage", *paths)
        assert blamed(outcome) == ("signal", [1]) and outcome.report["subject"] is None


def test_a_job_passes_only_with_the_evidence_of_every_rank():
    record("true", None)
    outcome = rankwise("triage", "kept")
    assert outcome.status == 3 and "no evidence of rank 1" in outcome.report["reason"]
    record(None, "true")
    assert rankwise("triage", "kept").verdict == "ok"


def test_a_victim_is_not_blamed_when_the_culprits_evidence_is_missing():
    record(LOST, None, None)
    outcome = rankwise("triage", "kept")
    assert blamed(outcome) == ("unknown", []) and "no evidence of ranks 1 and 2" in outcome.text


def test_restarts_are_kept_apart():
    record(LOST, "exit 3")
    record("true", "true")
    outcome = rankwise("triage", "kept")
    assert outcome.verdict == "ok" and "launch 1 failed on rank 1: exited with status 3" in outcome.text
    assert blamed(rankwise("triage", "--launch", 1, "kept")) == ("exit", [1])
    assert "there is no launch 3" in rankwise("triage", "--launch", 3, "kept").text


def test_an_earlier_launch_does_not_fill_the_gaps_of_a_later_one():
    record("true", "true")
    time.sleep(1)
    record("true", None)
    assert rankwise("triage", "kept").verdict == "inconclusive"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_the_launchers_signal_first_takes_the_exception_in_flight(ending):
    Path("p.py").write_text("import time\ntry: 1 / 0\nfinally: print(flush=True); time.sleep(600)")
    with start(1, 2, "p.py", stdout=subprocess.PIPE) as culprit:
        culprit.stdout.readline()
        record(LOST, None)
        os.killpg(culprit.pid, ending)
        assert culprit.wait() == -ending
    outcome = rankwise("triage", "kept")
    assert blamed(outcome) == ("exception", [1]) and "p.py:2 in <module>" in outcome.text


def test_a_job_that_runs_or_is_cancelled_neither_passes_nor_fails():
    Path("p.py").write_text(
        "import signal, sys, time\nsignal.signal(15, lambda *_: sys.exit(7))\nprint(flush=True); time.sleep(600)"
    )
    with start(0, 1, "p.py", stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        running = rankwise("triage", "kept")
        rank.terminate()
        assert rank.wait() == 7
    assert running.status == 3 and "still running" in running.report["reason"]
    cancelled = rankwise("triage", "kept")
    assert cancelled.status == 3 and "signal from outside" in cancelled.report["reason"]


def test_a_rank_that_loses_a_cancelled_peer_has_not_failed():
    with start(0, 2, "sh", "-c", "echo; sleep 600", stdout=subprocess.PIPE) as cancelled:
        cancelled.stdout.readline()
        cancelled.terminate()
    record(None, LOST)
    assert rankwise("triage", "kept").verdict == "inconclusive"


def test_sigkill_to_the_recorders_group_ends_the_programs_children():
    with start(0, 1, "sh", "-c", "sleep 600 & sleep 0.2; echo; wait", stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        os.killpg(rank.pid, signal.SIGKILL)
        assert rank.communicate(timeout=60)[0] == b""


def test_a_program_that_wrote_errors_to_a_terminal_still_does():
    master, slave = os.openpty()
    assert start(0, 1, "sh", "-c", "test -t 2 && printf seen >&2", stderr=slave).wait() == 0
    assert os.read(master, 100) == b"seen"
    os.close(master)
    os.close(slave)


@pytest.mark.parametrize("pattern", ["manifest.json", "*/rank-0.json", "*/*.python"])
@pytest.mark.parametrize("text", ["{\n", '{"format": "rankwise-evidence", "version": 9}\n'])
def test_a_damaged_file_or_a_later_version_is_refused_by_name(pattern, text):
    record(f"{sys.executable} -c 1/0")
    (file,) = Path("kept").glob(pattern)
    file.write_text(text)
    outcome = rankwise("triage", "kept")
    assert outcome.status == 2 and str(file) in outcome.text


def test_other_folders_are_not_taken_for_evidence():
    Path("mine").mkdir()
    Path("mine/notes").touch()
    assert "mine holds no logs" in rankwise("triage", "mine").text
    assert "holds other files" in rankwise("record", "--watch", "--out", "mine", "true").text
    assert os.listdir("mine") == ["notes"]


def test_the_folder_of_run_gives_the_finding_that_run_gave():
    Path("p.py").write_text("import os, time\ntime.sleep(600) if os.environ['RANK'] == '0' else os.abort()")
    ran = rankwise("run", "-n", 2, "--out", "kept", "p.py")
    assert blamed(ran) == ("signal", [1])
    assert rankwise("triage", "kept").first == ran.first


@pytest.mark.slow
def test_a_job_is_diagnosed_while_it_hangs():
    program = [RANKWISE, "record", "--watch", "--out", "kept", PROGRAMS / "faults/awkward.py", "busy_loop"]

    def failure():
        outcome = rankwise("triage", "--hang-timeout", 3, "kept")
        return outcome.verdict == "failed" and outcome

    with subprocess.Popen([*TORCHRUN, "--standalone", "--nproc-per-node=2", "--no-python", *program]) as job:
        try:
            assert blamed(eventually(failure)) == ("hang", [1])
        finally:
            job.terminate()
    outcome = rankwise("triage", "--hang-timeout", 3, "kept")
    assert blamed(outcome) == ("hang", [1]) and "in spin" in outcome.first["summary"]


@pytest.mark.parametrize(
    ("ranks", "fault", "cause"),
    [
        (1, "slow_teardown", "exception"),
        pytest.param(2, "wrong_dtype", "collective", marks=pytest.mark.slow),
        pytest.param(2, "hang", "hang", marks=pytest.mark.slow),
    ],
)
def test_a_job_of_two_hosts_is_diagnosed(ranks, fault, cause):
    program = [PROGRAMS / "faults/faulty.py", "--fault", fault, "--rank", str(ranks), "--no-ddp"]
    on_two_hosts("torchrun", ranks, "--no-python", "rankwise", "record", "--watch", "--out", "{host}", *program)
    hosts = {json.loads(file.read_text())["host"] for file in Path("host1").glob("*/rank-*.json")}
    assert hosts == {"host1"}
    outcome = rankwise("triage", "host0", "host1")
    assert blamed(outcome) == (cause, [ranks])
    assert {"label": "host", "text": "host1"} in outcome.first["details"]


def record_under(variables, *program):
    command = [RANKWISE, "record", "--watch", "--out", "kept", *program]
    for rank in [subprocess.Popen(command, env=os.environ | each) for each in variables]:
        rank.wait()
    return rankwise("triage", "kept")


@pytest.mark.parametrize("name", ["PALS_RANKID", "PMIX_RANK"])
def test_ranks_whose_launcher_gives_no_size_are_one_job(name):
    assert blamed(record_under([{name: rank} for rank in "012"], "sh", "-c", f"exit $((${name} == 1))")) == (
        "exit",
        [1],
    )


@pytest.mark.slow
def test_without_a_size_only_a_process_group_shows_that_all_ranks_have_finished():
    ranks = [{"PALS_RANKID": rank} for rank in "01"]
    assert "how many ranks" in record_under(ranks, "true").report["reason"]
    Path("p.py").write_text(
        "import os, torch.distributed as dist\n"
        "dist.init_process_group('gloo', f'file://{os.getcwd()}/store', rank=int(os.environ['PALS_RANKID']), "
        "world_size=2)\ndist.barrier()"
    )
    shutil.rmtree("kept")
    assert record_under(ranks, "p.py").verdict == "ok"


def test_a_launchers_own_size_comes_before_one_that_a_script_has_exported():
    ranks = [{"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "16"} for rank in "01"]
    assert record_under(ranks, "true").verdict == "ok"
