"""Programs that die, hang or do nothing, and commands that are ended midway."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
from driver import RANKWISE, eventually, rankwise, write_script
from scripts import INFER, leftovers, live_processes

COLLECTIVES = """
import os, time
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
for step in range(3):
    model(torch.ones(2, 4))
    if step == 1 and dist.get_rank() == 1:
        {fault}
    dist.all_reduce(torch.ones(1))
"""
# On two ranks, each starts a child in a session of its own, and all four processes ignore SIGINT and SIGTERM.
IGNORES_SIGNALS = """
import os, signal, subprocess, time

if os.environ["WORLD_SIZE"] == "2":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "300"], start_new_session=True)
    print("under way")
    time.sleep(300)
"""


def assert_failed(outcome, run, cause, ranks):
    assert (outcome.status, outcome.verdict) == (1, "failed"), outcome.text
    assert (outcome.first["run"], outcome.first["cause"], outcome.first["ranks"]) == (run, cause, ranks), outcome.text
    assert leftovers() == []


def test_the_rank_that_raises_is_named_and_its_victims_are_not():
    script = write_script(COLLECTIVES.format(fault="raise ValueError('bad shard')"))
    outcome = rankwise("check", "-n", 3, script)
    assert_failed(outcome, "actual", "exception", [1])
    assert "ValueError: bad shard" in outcome.first["summary"]
    assert "program.py:12" in outcome.text


def test_the_rank_that_segfaults_is_named():
    script = write_script(COLLECTIVES.format(fault="import ctypes; ctypes.string_at(0)"))
    outcome = rankwise("check", "-n", 2, script)
    assert_failed(outcome, "actual", "signal", [1])
    assert "SIGSEGV" in outcome.text


def test_a_hang_is_ended_at_the_timeout_and_the_waiting_rank_is_not_blamed():
    script = write_script(COLLECTIVES.format(fault="time.sleep(3000)"))
    outcome = rankwise("check", "-n", 2, "--hang-timeout", 2, script)
    assert_failed(outcome, "actual", "hang", [1])


@pytest.mark.parametrize(
    ("source", "cause", "phrase"),
    [
        ("import os\nassert os.environ['WORLD_SIZE'] != '1', 'needs two ranks'\n", "exception", "needs two ranks"),
        ("def broken(:\n", "exception", "SyntaxError"),
        ("raise SystemExit(7)\n", "exit", "7"),
    ],
    ids=["assertion", "syntax error", "exit status"],
)
def test_a_failure_on_one_rank_is_attributed_to_the_reference(source, cause, phrase):
    outcome = rankwise("check", "-n", 2, write_script(source))
    assert_failed(outcome, "reference", cause, [0])
    assert phrase in outcome.first["summary"] and "reference" in outcome.text


@pytest.mark.parametrize("source", ["print('hello')\n", "import torch\ntorch.ones(3).sum()\n"], ids=["plain", "torch"])
def test_a_script_that_calls_no_module_is_inconclusive(source):
    outcome = rankwise("check", "-n", 2, write_script(source))
    assert (outcome.status, outcome.verdict, outcome.first) == (3, "inconclusive", None), outcome.text
    assert outcome.report["compared"] == 0 and "module" in outcome.report["reason"].lower()


@pytest.mark.parametrize("ending", ["print('no GPU was found')", "raise SystemExit('no GPU was found')"])
def test_a_script_that_leaves_for_want_of_a_gpu_is_offered_the_cpu(ending):
    text = " ".join(rankwise("check", "-n", 2, write_script(ending)).text.split())
    assert "no GPU was found" in text and "--device cpu" in text, text


def test_a_type_error_that_names_a_gpu_is_not_offered_the_cpu():
    text = " ".join(rankwise("check", "-n", 2, write_script("raise TypeError('no GPU was found')")).text.split())
    assert "no GPU was found" in text and "--device cpu" not in text, text


def test_a_device_must_be_a_type():
    outcome = rankwise("check", "--device", "cuda:0", write_script("pass"))
    assert outcome.status == 2 and "device type" in outcome.text, outcome.text


def test_a_script_that_calls_a_module_only_in_the_reference_does_not_pass():
    early_exit = "import os\nif os.environ['WORLD_SIZE'] != '1':\n    raise SystemExit(0)\n"
    outcome = rankwise("check", "-n", 2, write_script(early_exit, INFER.format(width=4)))
    assert (outcome.status, outcome.verdict) == (3, "inconclusive"), outcome.text


@pytest.fixture
def running_check(request):
    """A check in a process group of its own, as a shell starts one, once both ranks are under way."""
    # SIGHUP is set explicitly, because the tests may run under nohup and the command would inherit that.
    hangups = getattr(request, "param", signal.SIG_DFL)

    def ranks_under_way():
        logs = Path(os.environ["TMPDIR"]).glob("rankwise-*/actual/logs/*")
        return sum("under way" in log.read_text() for log in logs) == 2

    command = [RANKWISE, "check", "-n", "2", write_script(IGNORES_SIGNALS)]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, hangups),
    ) as process:
        try:
            assert eventually(ranks_under_way)
            assert len(live_processes()) >= 5
            yield process
        finally:
            for pid in live_processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_an_interrupt_leaves_no_process_and_no_temporary_file(running_check, number):
    os.killpg(running_check.pid, number)
    _, text = running_check.communicate(timeout=60)
    assert running_check.returncode == 128 + number
    assert text.startswith("rankwise: interrupted") and text.count("\n") == 1, text
    assert leftovers() == []


@pytest.mark.parametrize("running_check", [signal.SIG_IGN], indirect=True, ids=["nohup"])
def test_a_check_under_nohup_outlives_a_hangup(running_check):
    os.killpg(running_check.pid, signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        running_check.wait(timeout=2)
    running_check.terminate()
    assert running_check.wait(timeout=60) == 128 + signal.SIGTERM
    assert leftovers() == []


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["command", "process group"])
def test_sigkill_leaves_no_process(running_check, kill):
    kill(running_check.pid, signal.SIGKILL)
    assert running_check.wait() == -signal.SIGKILL
    assert eventually(lambda: not live_processes())
