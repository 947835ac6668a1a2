"""`rankwise run` as a launcher: options, environment, output, signals and clean-up. No rank here imports torch."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from driver import RANKWISE, eventually, is_alive, rankwise

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def start(script, *options, ranks=2, **more):
    return subprocess.Popen([RANKWISE, "run", "-n", str(ranks), *options, "sh", "-c", script], **PIPES | more)


@pytest.mark.parametrize(
    "words", [["--nproc_per_node=2", "--standalone", "show.py"], ["-n2", "--nnodes", 1, "-m", "show"]]
)
def test_a_python_rank_gets_torchruns_environment_and_its_own_arguments(words, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    Path("show.py").write_text("import json, os, sys\nprint(json.dumps([dict(os.environ), sys.orig_argv]))")
    outcome = rankwise("run", "--master-port", 29777, *words, "--watch", "-n", "a b")
    variables, command = json.loads(re.search(r"\[rank1\]: (.*)", outcome.text)[1])
    expected = dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_WORLD_SIZE", "OMP_NUM_THREADS"], "1")
    expected |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "2")
    expected |= {"GROUP_RANK": "0", "MASTER_PORT": "29777", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    assert {name: variables[name] for name in expected} == expected
    assert command[1] == "-u" and command[-3:] == ["--watch", "-n", "a b"]
    assert outcome.status == 0 and len(outcome.report["peak_memory"]) == 2


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["-n", 0, "true"], "not in range"),
        (["-n", 2], "no program"),
        (["-n", 2, "absent.py"], "absent.py: No such file"),
        (["-n", 2, "./orphan"], "interpreter"),
        (["--nnodes=2", "true"], "record --watch"),
        (["--max-restarts", 3, "true"], "must be 0"),
    ],
)
def test_what_cannot_be_started_is_bad_usage(words, says):
    Path("orphan").write_text("#!/no/such/shell\n")
    Path("orphan").chmod(0o755)
    outcome = rankwise("run", *words)
    assert outcome.status == 2 and says in outcome.text


def test_lines_are_whole_and_the_streams_stay_apart():
    script = 'for i in $(seq 300); do printf "out $RANK "; printf "err " >&2; echo $i; echo $RANK >&2; done; printf end'
    out, err = start(script, "--out", "kept", ranks=4).communicate()
    for rank in range(4):
        lines = [*(f"out {rank} {i}" for i in range(1, 301)), "end"]
        assert re.findall(rf"^\[rank{rank}\]: (.*)", out, re.M) == lines
        assert Path(f"kept/logs/rank-{rank}.out").read_text() == "\n".join(lines)
    assert sorted(err.splitlines()) == [f"[rank{rank}]: err {rank}" for rank in range(4) for _ in range(300)]


def test_a_reader_that_leaves_changes_neither_the_job_nor_its_status():
    with start("seq 300000; exit 3", "--json", "report.json") as job:
        job.stdout.readline()
        job.stdout.close()
    assert job.returncode == 1
    assert json.loads(Path("report.json").read_text())["first"]["summary"] == "exited with status 3"


def test_a_slow_reader_loses_nothing_and_is_no_hang():
    job = start("seq 400000", "--hang-timeout", "1", ranks=1)
    time.sleep(2.5)
    out, _ = job.communicate()
    assert job.returncode == 0 and out.count("[rank0]: ") == 400000


def test_a_failed_job_is_ended_while_nobody_reads():
    job = start("if [ $RANK = 0 ]; then echo $$ > new; mv new pid; exec yes; fi; sleep 0.1; exit 3")
    assert eventually(lambda: Path("pid").exists() and not is_alive(int(Path("pid").read_text())))
    assert "exited with status 3" in job.communicate()[0][-1000:]


@pytest.mark.parametrize("ending", ["success", "failure", "SIGINT", "SIGKILL", "group", "supervisor"])
def test_no_process_and_no_file_is_left(ending):
    script = """(setsid sh -c 'trap "" INT TERM; echo $$; exec sleep 600' &); echo $$; read _; exit """
    with start(script + ("3" if ending == "failure" else "0"), stdin=subprocess.PIPE, start_new_session=True) as job:
        pids = [int(job.stdout.readline().split()[1]) for _ in range(4)]
        assert all(map(is_alive, pids))
        if ending in ("success", "failure"):
            job.stdin.close()
        elif ending == "group":
            os.killpg(job.pid, signal.SIGKILL)
        elif ending == "supervisor":
            parents = {int(Path(f"/proc/{pid}/stat").read_text().split()[3]) for pid in pids}
            (supervisor,) = (pid for pid in parents if Path(f"/proc/{pid}/comm").read_text() == "rank-supervisor\n")
            os.kill(supervisor, signal.SIGKILL)
        else:
            job.send_signal(signal.Signals[ending])
        assert job.wait() == {"success": 0, "failure": 1, "supervisor": 2, "SIGINT": 130}.get(ending, -9)
        assert eventually(lambda: not any(map(is_alive, pids)) and not os.listdir(os.environ["TMPDIR"]))


def test_a_signal_reaches_a_rank_behind_a_shell_in_time_for_a_checkpoint():
    Path("train.sh").write_text("trap 'sleep 0.4; echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done")
    job = start("sh train.sh; true", ranks=1)
    job.stdout.readline()
    job.terminate()
    assert "[rank0]: saved" in job.communicate()[0] and job.returncode == 128 + signal.SIGTERM


def test_a_second_signal_kills_at_once():
    job = start(
        "trap 'sleep 0.1; echo saving; sleep 20; echo saved' INT; echo ready; while :; do sleep 0.05; done", ranks=1
    )
    for _ in range(2):
        job.stdout.readline()
        job.send_signal(signal.SIGINT)
    assert "saved" not in job.communicate()[0] and job.returncode == 128 + signal.SIGINT


@pytest.mark.parametrize(("leave", "cause"), [("raise ValueError('bad')", "exception"), ("sys.exit(3)", "exit")])
def test_a_rank_that_lingers_after_its_failure_ends_the_job(leave, cause):
    Path("linger.py").write_text(
        "import os, sys, threading, time\nthreading.Thread(target=time.sleep, args=[600]).start()\n"
        f"if os.environ['RANK'] == '1':\n    {leave}\ntime.sleep(600)"
    )
    first = rankwise("run", "-n", 2, "--hang-timeout", 0, "linger.py").first
    assert (first["cause"], first["ranks"]) == (cause, [1])


def test_a_crash_under_a_debugger_is_reported_with_a_note():
    Path("traced.py").write_text(
        "import ctypes, os, sys, time\n"
        "ready, tell = os.pipe()\n"
        "libc, rank = ctypes.CDLL(None), os.getpid()\n"
        "libc.prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # Where Yama rules, anybody may trace it.\n"
        "if os.fork() == 0:\n"
        "    os.write(tell, b'%d' % libc.ptrace(0x4206, rank, None, None))  # PTRACE_SEIZE\n"
        "    while os.WIFSTOPPED(status := os.waitpid(rank, 0)[1]):\n"
        "        libc.ptrace(7, rank, None, ctypes.c_long(os.WSTOPSIG(status)))  # PTRACE_CONT\n"
        "    os._exit(0)\n"
        "assert os.read(ready, 9) == b'0'\n"
        "ctypes.string_at(0)\n"
    )
    outcome = rankwise("run", sys.executable, "traced.py")
    assert outcome.first["summary"] == "killed by SIGSEGV", outcome.text
    assert any("native frames are missing: ptrace" in note for note in outcome.report["notes"])


def test_torchruns_options_for_logs_are_ignored_and_the_user_is_told():
    outcome = rankwise("run", "--tee", 3, "-r", 3, "--log_dir=logs", "--start-method", "spawn", "--run-path", "true")
    assert outcome.status == 0 and "ignoring torchrun's --log-dir, --redirects, --tee;" in outcome.text, outcome.text


@pytest.mark.slow
def test_a_kind_of_device_gives_a_rank_for_each():
    assert len(rankwise("run", "-n", "cpu", "true").report["peak_memory"]) == len(os.sched_getaffinity(0))
    outcome = rankwise("run", "-n", "gpu", "true", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert outcome.status == 2 and "finds no gpu" in outcome.text, outcome.text


@pytest.mark.parametrize(("visible", "own"), [(None, "1"), ("5,7", "7"), ("5", "")])
def test_a_virtual_local_rank_sees_its_own_gpu_alone(visible, own, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    outcome = rankwise("run", "-n", 2, "--virtual-local-rank", "sh", "-c", "echo $LOCAL_RANK/$CUDA_VISIBLE_DEVICES/")
    assert f"[rank1]: 0/{own}/" in outcome.text


def test_the_port_is_none_that_the_kernel_gives_to_other_sockets():
    lowest, highest = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    port = int(re.search(r"port (\d+)", rankwise("run", "sh", "-c", "echo port $MASTER_PORT").text)[1])
    assert not lowest <= port <= highest or lowest < 16000
