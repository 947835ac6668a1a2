"""The test device has streams that lag, a thread for backward passes, and a backend that returns at once."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from driver import assert_as_labelled, load_cases, rankwise

HERE = Path(__file__).parent
CASES = [case for case in load_cases(HERE.parent / "accelerator" / "programs") if case["script"] == "streams.py"]
QUICK = ("streams-branch", "streams-branch-not-recorded")


@pytest.fixture(autouse=True)
def toy_is_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE))


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case["id"], marks=() if case["id"] in QUICK else pytest.mark.slow) for case in CASES]
)
def test_a_missing_wait_is_a_race(case):
    Path(case["script"]).write_text("import toy\n" + (case["folder"] / case["script"]).read_text())
    assert_as_labelled(case, rankwise("check", "-n", 2, case["script"], *case["args"]))


ON_THE_ACCELERATOR = """
import sys, toy, torch, torch.distributed as dist
device = torch.accelerator.current_accelerator()
dist.init_process_group(dist.get_default_backend_for_device(device))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).to(device)
if device.type == "toy" and "--bug" in sys.argv:
    model[1].forward = lambda x: x.tanh() * 1.01
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
for batch in torch.randn(4, 8, 8):
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize("sketches_all", ["0", "1"], ids=["whole", "sketched"])
@pytest.mark.parametrize("bug", [[], ["--bug"]], ids=["sound", "wrong_kernel"])
def test_an_accelerator_is_held_against_the_cpu(bug, sketches_all, monkeypatch):
    monkeypatch.setenv("RANKWISE_SKETCH_ALL", sketches_all)
    Path("job.py").write_text(ON_THE_ACCELERATOR)
    outcome = rankwise("check", "-n", 1, "--reference-device", "cpu", "job.py", *bug)
    assert outcome.status == len(bug) and outcome.report["basis"] == "reference", outcome.text
    assert "reference ran on cpu" in outcome.text
    assert not bug or (outcome.first["phase"], outcome.first["name"]) == ("forward", "1"), outcome.text


@pytest.mark.slow
def test_a_devices_sketches_have_the_digests_of_the_cpus(monkeypatch):
    monkeypatch.setenv("RANKWISE_SKETCH_ALL", "1")
    Path("job.py").write_text(ON_THE_ACCELERATOR)
    outcome = rankwise("check", "-n", 1, "--reference-device", "cpu", "--exact", "--out", "out", "job.py")
    assert outcome.verdict == "identical", outcome.text
    assert '"whole":false' in Path("out/actual/rank-0-of-1.jsonl").read_text()


def test_assert_close_decides_on_the_device_and_explains_on_the_host():
    program = """
import toy, torch
from agreement import assert_agrees
from rankwise import assert_close
expected = torch.arange(1000.0).to("toy")
with torch.profiler.profile() as profile:
    assert_close(expected * (1 + 2e-7), expected)
assert any(event.name == "aten::isclose" for event in profile.events())
assert assert_agrees(expected * 2, expected).cause == "scale"
assert assert_agrees(expected.cpu(), expected).cause == "attributes"
"""
    environment = os.environ | {"PYTHONPATH": f"{HERE}:{HERE.parent}"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


START = """
import time, toy, torch, torch.distributed as dist
dist.init_process_group("queued")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to("toy"))
"""


def outcome_of(body, *words):
    Path("job.py").write_text(START + body)
    outcome = rankwise(*words, "-n", 2, "job.py")
    outcome.text = " ".join(outcome.text.split())
    return outcome


def test_watch_reads_the_data_and_the_line_of_a_call_in_the_backward_pass():
    body = "model(torch.full((2, 4), torch.nan if rank else 1.0).to('toy')).sum().backward()"
    outcome = outcome_of(body, "run", "--watch")
    assert re.search(r"NaN was put into all_reduce .* by rank 1, at job.py:6", outcome.text), outcome.text


USE_OF_A_RESULT = """
total = torch.ones(4).to("toy")
work = dist.all_reduce(total, async_op=True)
{}
{}
work.wait()
torch.accelerator.synchronize()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wait", "use", "cause"),
    [
        ("time.sleep(0.5)", "total.sum()", "race"),
        ("torch.accelerator.synchronize()", "total.sum()", None),
        ("", "x = model.module.bias * 1; x.register_hook(lambda g: g * total); x.sum().backward()", "race"),
    ],
    ids=["after_a_pause", "after_waiting_for_the_device", "in_backward"],
)
def test_a_result_may_be_used_only_after_a_wait(wait, use, cause):
    outcome = outcome_of(USE_OF_A_RESULT.format(wait, use), "run", "--watch")
    assert (outcome.first or {}).get("cause") == cause and outcome.status == bool(cause), outcome.text


@pytest.mark.parametrize("command", ["run", pytest.param("check", marks=pytest.mark.slow)])
def test_a_rank_that_never_joins_a_queued_call_is_blamed(command):
    body = "if rank: time.sleep(1000)\ntotal = torch.ones(4).to('toy')\ndist.all_reduce(total)\ntotal.sum().item()"
    outcome = outcome_of(body, command, "--hang-timeout", 3)
    assert (outcome.first["cause"], outcome.first["ranks"]) == ("hang", [1]), outcome.text
    assert re.search(r"rank 0 in all_reduce .* for rank 1", outcome.text), outcome.text


@pytest.mark.slow
def test_watch_finds_a_flipped_bit_on_the_device():
    body = """
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
for step in range(6):
    if (step, rank) == (3, 1):
        model.module.weight.data.view(torch.int32)[1, 2] ^= 16
    model(torch.randn(2, 4).to("toy")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    outcome = outcome_of(body, "run", "--watch")
    assert [outcome.first[key] for key in ("step", "name", "cause")] == [3, "weight", "replicas"], outcome.text


FAULTY_BACKWARD = """
library = torch.library.Library("aten", "IMPL")
library.impl("tanh_backward", lambda gradient, y: gradient * (1 - y), "PrivateUse1")
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["", FAULTY_BACKWARD], ids=["sound", "wrong_kernel"])
def test_an_accelerators_operators_are_judged_on_its_backward_thread_too(fault):
    Path("job.py").write_text("import toy, torch\n" + fault + ON_THE_ACCELERATOR)
    outcome = rankwise("ops", "--strict", "-n", 1, "--out", "out", "job.py")
    assert outcome.status == bool(fault) and outcome.report["compared"] > 20, outcome.text
    if fault:
        assert (outcome.first["operator"], outcome.first["name"]) == ("aten::tanh_backward", "1"), outcome.text
        assert 'DEVICE = "toy"' in Path("out/reproducer/reproduce.py").read_text()
